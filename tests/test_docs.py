"""The manual points only to what exists."""

import re

import pytest

from tests.helpers.harness import PROJECT

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https:|%)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)
    files = [x.as_posix() for top in PROJECT.glob("[a-z]*") for x in top.rglob("*.*")]
    named = re.findall(r"\b(?<![./-])[a-z]+/[\w/]+\.(?:py|c)\b", text)
    assert [x for x in named if not any(file.endswith(f"/{x}") for file in files)] == []
