"""The manual's Python runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.skips import needs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    if "import emulator" in page.read_text():
        needs("triton", "g++")
    script = tmp_path / "page.py"
    script.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n" + "\n".join(samples(page)))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = [link for link in re.findall(r"\]\(([^)#]+)[^)]*\)", prose) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []
