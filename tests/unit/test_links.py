"""Every relative link in the README, the changelog and the manual leads to a file and a heading that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    """The page without its code blocks, in which `#` starts no heading and brackets make no link."""
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the headings. For example, "With `uv pip`" gets "with-uv-pip"."""
    found = set()
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        without_punctuation = re.sub(r"[^\w\- ]", "", heading.lower())
        found.add(without_punctuation.replace(" ", "-"))
    return found


def relative_links(page):
    """Yields the file and the anchor of each link. The anchor is empty if the link has none."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" in target:
            continue
        path, _, anchor = target.partition("#")
        yield (page.parent / (path or page.name)).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for file, anchor in relative_links(page):
        assert file.exists(), f"{page.name} links to {file}, which does not exist"
        if anchor:
            assert anchor in anchors(file), f"{page.name} links to #{anchor}, which {file.name} lacks"


def test_the_readme_lists_every_page():
    listed = {file for file, _ in relative_links(ROOT / "README.md")}
    assert MANUAL
    assert set(MANUAL) <= listed
