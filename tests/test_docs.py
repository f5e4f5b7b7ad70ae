"""Every Python block in the docs, and every example, runs as a script of its own in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCKS = {
    f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}": found[2]
    for page in PAGES
    if not page.name.startswith("tutorial-")  # Their steps build on each other, so each has a test of its own.
    for text in [page.read_text()]
    for found in re.finditer(r"^(`{3,})python\n(.*?)^\1$", text, re.MULTILINE | re.DOTALL)
}


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS.keys())
def test_a_block_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading for #{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## The manual")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in manual] == []
