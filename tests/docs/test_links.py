"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re

import pytest

from tests.support.doc_pages import PAGES, ROOT, read_prose


def find_links(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if not re.match(r"\w+:", link)]


def find_anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in find_anchors(target))

    return [link for link in find_links(page) if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in find_links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Why `stop`?\n[a](#why-stop) [`b`](page.md#why) [c](gone.md) [d](https://example.com)")
    assert find_broken_links(page) == ["page.md#why", "gone.md"]
