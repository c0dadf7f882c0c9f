"""Every link of the manual leads somewhere, and the README leads to every page."""

import re

import pytest

from .pages import PAGES, prose


def links(path):
    text = re.sub(r"`[^`\n]*`", "code", prose(path))
    for target in re.findall(r"\]\(([^)\s]+)\)", text):
        file, _, anchor = target.partition("#")
        if "://" not in file:
            yield (path.parent / file).resolve() if file else path, anchor


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert [
        f"{file.name}#{anchor}"
        for file, anchor in links(PAGES[page])
        if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []


def test_the_readme_links_to_every_page():
    readme = PAGES["README.md"]
    assert set(PAGES.values()) - {file for file, _ in links(readme)} == {readme}
