"""The manual's links, and the page that is generated."""

import re

import pytest

from devtools import sdk_reference
from devtools.host import CHECKOUT

pytestmark = pytest.mark.any_runtime

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("*/README.md"), *CHECKOUT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    links = [
        (page.name, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert len(links) > 50
    assert [
        (source, target.name, anchor)
        for source, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_leads_to_each_page():
    linked = set(re.findall(r"docs/[\w-]+\.md", (CHECKOUT / "README.md").read_text()))
    assert linked == {f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md")}


def test_the_sdk_reference_is_current():
    fix = "run `./dev fmt`, which writes it again"
    assert sdk_reference.PAGE.read_text() == sdk_reference.render(), fix
