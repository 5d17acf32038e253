"""The manual's links resolve, and it names every setting, route and command."""

import re
from pathlib import Path

import pytest
from django.core.management import get_commands

from console.rest import api

pytestmark = pytest.mark.unit

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return {re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_links(page):
    for link in re.findall(r"\]\((?!https?:|mailto:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_resolves():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in iterate_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]

    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in iterate_links(page) if target != page}

    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked] == []


def test_the_manual_names_exactly_the_settings_that_are_read():
    def find_setting_names(files):
        return {name for file in files for name in re.findall(r"COUNTERSIGN_[A-Z_]*[A-Z]\b", file.read_text())}

    settings_names = find_setting_names(ROOT.glob("console/settings/*.py"))
    client_names = find_setting_names(ROOT.glob("client/**/*.py")) - settings_names
    assert find_setting_names(PAGES) - client_names == settings_names


def test_the_manual_names_exactly_the_routes_of_the_api():
    def normalize_path(path):
        return re.sub(r"\{\w+\}", "{}", path.removeprefix("/api/v1/"))

    documented = re.findall(r"`((?:(?:GET|POST|PUT|PATCH|DELETE) )+)([^`?]+)", read_prose(ROOT / "docs/api.md"))
    served = api.get_openapi_schema()["paths"]

    assert {(method, normalize_path(path)) for methods, path in documented for method in methods.lower().split()} == {
        (method, normalize_path(path)) for path, methods in served.items() for method in methods
    }


def test_the_manual_names_exactly_the_commands():
    table = read_prose(ROOT / "docs/settings.md").partition("| Command |")[2]
    documented = {name for cell in re.findall(r"(?m)^\| (.+?) \| ", table) for name in re.findall(r"`([a-z_]+)", cell)}

    assert documented == {name for name, app in get_commands().items() if app == "console"}


def test_the_files_that_the_manual_names_exist():
    documented = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.(?:py|css))`", read_prose(page))}

    assert documented and [name for name in documented if not (ROOT / name).exists()] == []
