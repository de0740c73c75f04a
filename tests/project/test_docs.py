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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not leads_somewhere(link)] == []
