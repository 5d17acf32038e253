"""Behaviour that all file importers share."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from catalog.codes import CodeMatcher
from catalog.models import Server
from core.documents import Document
from core.exceptions import TooLargeError, UserFacingError
from harness.organization import MANIFEST
from provisioning.apply import apply_file
from provisioning.merge import intersect_patterns
from tests.support.errors import raises_error
from tests.support.files import PETS, UNREACHABLE_URL, build_manifest, build_openapi, publish_document, write_file

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "trailing spaces": lambda text: text.replace("\n", " \t \n").encode(),
}
SKILL = """\
---
name: digest
agent: helpdesk.assistant
run_as: briefings
schedule: "30 8 * * MON"
required_tools: [helpdesk/list_tickets]
---
Résumé of the tickets,
in two lines.
"""
STEPS = json.dumps({"steps": [{"server": "helpdesk", "tool": "list_tickets"}]}, indent=1)
PROMPTED = "org: acme\nagents:\n  - code: a\n    tool_codes: []\n    system_prompt: |\n      Grüße,\n      twice.\n"
SAMPLES = {
    "manifest": {"app.yaml": MANIFEST.read_text().replace("Send a reply", "Répondre")},
    "mcp.json": {"mcp.json": json.dumps({"mcpServers": {"crm": {"url": f"{UNREACHABLE_URL}/mcp"}}}, indent=1)},
    "skill": {"SKILL.md": SKILL},
    "skill with steps": {"SKILL.md": SKILL, "actions.json": STEPS},
    "organization": {"org.yaml": PROMPTED.replace("acme", "other")},
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_how_a_file_was_saved_makes_no_difference(acme, tmp_path, sample):
    def get_outcome(save):
        path, *_ = [write_file(tmp_path / "in" / name, save(text)) for name, text in SAMPLES[sample].items()]
        changes = (apply_file if sample == "organization" else publish_document)(path, dry_run=True)
        assert changes.changes
        return changes.digest, changes.notes

    clean = get_outcome(str.encode)

    assert {way: get_outcome(save) for way, save in SAVED_AS.items()} == dict.fromkeys(SAVED_AS, clean)
    assert (
        get_outcome(lambda text: text.replace("é", "e").replace("ü", "u").replace(":9", ":8").replace("30", "31"))
        != clean
    )


def build_nested_aliases(levels, opening="[", closing="]"):
    rows = (f"a{n}: &a{n} {opening}{', '.join([f'*a{n - 1}'] * 9)}{closing}" for n in range(1, levels))
    return "\n".join(["a0: &a0 {text: lol}", *rows])


def build_nested_references(levels):
    schemas = {f"S{n}": {"allOf": [{"$ref": f"#/components/schemas/S{n - 1}"}] * 9} for n in range(1, levels)}
    body = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/S{levels - 1}"}}}}
    return build_openapi({"/a": {"post": {"requestBody": body}}}, components={"schemas": {"S0": {}, **schemas}})


MISTYPED = {"A": {"type": "object", "properties": {"text": {"type": "str"}}}}
REMOTE = build_openapi({"/a": {"get": {"responses": {"default": {"$ref": "common.yaml#/Error"}}}}})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"swagger": "2.0"}, "looks like a Swagger 2 document.*Convert it"),
        ("a.json", {"org": "acme"}, "looks like an organization's file.*Give it to `apply`"),
        ("a.json", {"crm": [{"name": "a", "inputSchema": {}}]}, "looks like a list of an MCP server's tools"),
        (
            "a.json",
            {"name": "x", "scripts": {}},
            "with the keys 'name', 'scripts'.*accepted here is an app's manifest, ",
        ),
        ("a.yaml", "", "looks like an empty file"),
        ("a.yaml", "openapi:\xa03.1.0\npaths: {}\n", "line 1: replace the no-break space"),
        ("a.yaml", "metadata:\n  name:\xa0notes\nspec: {ai: {}}\n", "line 2: replace the no-break space"),
        (
            "a.json",
            build_manifest({"code": "a.b", "input_schema_ref": "app://shop/schemas/A"}, schemas=MISTYPED),
            "'str' is",
        ),
        ("a.csv", "a,b\n1,2\n", "looks like plain text"),
        ("a.png", b"\x89PNG\r\n\x1a\n\xff", "not UTF-8 or UTF-16 text"),
        ("a.md", "# Notes\n", "a skill starts with its settings"),
        ("a.json", PETS | {"openapi": "4.0.0"}, "version 4.0.0 cannot be read"),
        ("a.json", REMOTE, r"line \d+: paths./a.get.responses.default.\$ref: the remote \$ref common.yaml"),
        ("a.yaml", "spec:\n  ai: {}\n  ai: {}\n", "line 3: duplicate key 'ai'"),
        ("a.json", '{"spec": {\n\t"ai": {},\n\t"ai": {}}}', "line 3: duplicate key 'ai'"),
        ("a.json", '{"spec": {\n"ai" {}}}', "line 2: this is not valid JSON"),
        ("a.yaml", "spec: &a {ai: *a}", "an alias refers to a value that holds it"),
        ("a.yaml", "spec: {ai: .nan}", "cannot be read as YAML or JSON"),
        ("a.yaml", "spec: {path: {id}, {a}: b}", "a key has to be text"),
        ("a.json", '{"spec": "\\ud800"}', "cannot be read as YAML or JSON"),
        ("a.yaml", build_nested_aliases(30), "over the limit of 20,971,520 bytes once its aliases are expanded"),
        ("a.yaml", build_nested_aliases(30, "{<<: [", "]}"), "once its aliases are expanded"),
        ("a.json", build_nested_references(30), r"over the limit of 20,971,520 bytes once its \$refs are expanded"),
        ("a.json", "[" * 5000 + "]" * 5000, "deeper than the limit of 100"),
        ("a.json", "[" * 150 + "]" * 150, "deeper than the limit of 100"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_each_kind_of_bad_file_gets_its_own_message(tmp_path, name, content, message):
    with pytest.raises(UserFacingError, match=message):
        publish_document(write_file(tmp_path / name, content), address="" if name == "a.md" else UNREACHABLE_URL)

    assert not Server.objects.exists()


@pytest.mark.unit
def test_apply_says_what_a_file_of_another_kind_is_for():
    with raises_error("wrong_file_kind", match=r"an app's manifest.*`publish`"):
        apply_file(MANIFEST)


@pytest.mark.unit
def test_a_file_past_the_size_limit_is_refused_with_the_number(tmp_path, settings):
    settings.MAX_FILE_BYTES = 1000
    with pytest.raises(TooLargeError, match="limit of 1,000 bytes"):
        publish_document(write_file(tmp_path / "a.yaml", "#" * 1001))


def test_the_limit_on_tools_counts_the_whole_organization(acme, tmp_path, settings):
    settings.MAX_TOOLS = 5
    with raises_error("too_many_tools", match="limit of 5 tools", error_class=TooLargeError):
        publish_document(
            write_file(tmp_path / "a.json", build_manifest({"code": "shop.a"}, {"code": "shop.b"})),
            address=UNREACHABLE_URL,
        )

    assert not Server.objects.filter(code="shop").exists()


@pytest.mark.unit
@given(st.text(alphabet="{}[]:,-&*!|>'\"#%?<a1 \n\t\\/", max_size=30), st.sampled_from(["a.yaml", "a.json"]))
def test_any_text_is_read_as_json_values_or_refused(text, name):
    try:
        data = Document(name, text).data
    except UserFacingError as problem:
        assert name in str(problem)
    else:
        assert json.loads(json.dumps(data)) == data


PATTERNS = st.lists(st.text(alphabet="ab*?", min_size=1, max_size=3), max_size=3)


@pytest.mark.unit
@given(PATTERNS, PATTERNS, st.lists(st.text(alphabet="ab", min_size=1, max_size=4), min_size=10))
def test_what_two_lists_have_in_common_allows_nothing_that_either_refuses(first, second, codes):
    both = CodeMatcher(intersect_patterns(first, second))

    assert all(code in CodeMatcher(first) and code in CodeMatcher(second) for code in codes if code in both)


@pytest.mark.unit
def test_yaml_in_braces_keeps_what_would_be_a_comment_in_json():
    text = "{\n  url: https://crm.example/mcp\n  , tool_codes: [git/*, crm.*/]\n}"

    assert Document("org.yaml", text).data == {"url": "https://crm.example/mcp", "tool_codes": ["git/*", "crm.*/"]}
