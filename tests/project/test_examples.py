import subprocess
import sys
from pathlib import Path

import pytest

from examples import gpt, text


def test_the_demo_on_a_users_file(tmp_path):
    path = tmp_path / "text"
    path.write_text("One short paragraph.\n\nAnother, which is\nlonger than the first.\n\nÉté.\n")
    command = [sys.executable, "-m", "examples.demo", path, "--steps", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 documents" in done.stdout
    assert "not run" not in done.stdout


def test_the_plain_gpt(capsys):
    gpt.main()
    assert "equal" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"ab\ncd\n", b"ab\r\n \r\ncd", b"\n\nab\n\n\n\ncd\n\n"])
def test_documents_in_a_file(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert text.paragraphs(tmp_path / "text") == [b"ab", b"cd"]
