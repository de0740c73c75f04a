"""A missing tool skips the tests that need it, with the reason, and fails them in CI."""

import os
import subprocess
import sys

import pytest

from tests.installs import ROOT

TESTS = {
    "test_imports.py": "import emulator\ndef test_it(): pass",
    "test_builds.py": "from packattn.backends.cuda import compiler\n"
    "def test_it(): compiler.require_nvcc()",
    "test_is_wrong.py": "def test_it(): import no_such_module",
}
WITHOUT_TRITON = "import sys, pytest; sys.modules['triton'] = None; pytest.main(sys.argv[1:])"


@pytest.mark.parametrize(
    ("no_skip", "summary"), [("", "1 failed, 2 skipped"), ("1", "2 failed, 1 error")]
)
def test_a_machine_without_triton_and_nvcc(tmp_path, no_skip, summary):
    for name, source in TESTS.items():
        (tmp_path / name).write_text(source)
    options = "-p", "tests.skips", "-rs", "--continue-on-collection-errors"
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON, *options, tmp_path],
        cwd=ROOT,
        env=os.environ | {"CUDA_HOME": os.devnull, "PACKATTN_NO_SKIP": no_skip},
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout.splitlines()[-1], done.stdout + done.stderr
    assert "Triton is not installed" in done.stdout
