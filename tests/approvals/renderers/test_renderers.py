import gzip
import random
import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from approvals.renderers import KINDS, RenderOptions, dispatch, infer_display, render_value
from approvals.renderers.matching import find_changes

pytestmark = pytest.mark.unit

MIB = 1 << 20
FRAGMENTS = [
    *("<script>alert(1)</script>", "<img src=x onerror=alert(1)>", '<a href="javascript:alert(1)">', "</a>", "</div>"),
    *("<div>", "<b>", "<li>", "<td>", "<svg>", "<style>", "<!--", "-->", "<![", '"', "'", "&lt;", "\u202e", "\ud800"),
    *("[a](https://b.test)", "![a](b)", "\n", "\r", "```", "@@ -1 +1 @@\n", "-", "+", "SELECT * FROM ", "&#x202e;"),
]
hostile_text = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


def render_sample(kind, value, **options):
    return render_value(kind, value, RenderOptions(**options))


def get_codes(rendering):
    return {warning.code for warning in rendering.warnings}


def get_text(html):
    return unescape(re.sub("<[^>]*>", "", html))


class InertnessChecker(HTMLParser):
    TAGS = "div span pre code mark ins del ol li p strong details summary table thead tbody tr th td br hr"

    def __init__(self):
        super().__init__()
        self.stack = []

    def handle_starttag(self, tag, attrs):
        assert tag in self.TAGS.split()
        for name, value in attrs:
            assert name in ("class", "scope", "tabindex", "role", "aria-label")
            assert re.fullmatch(r"[\w -]+", value)
        if tag not in ("br", "hr"):
            self.stack.append(tag)

    def handle_endtag(self, tag):
        assert self.stack.pop() == tag


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(text=hostile_text, other=hostile_text, max_bytes=st.sampled_from([30, 60_000]))
def test_hostile_content_is_inert(kind, text, other, max_bytes):
    for value in (text, [{"oldText": text, "newText": other, text: other}]):
        html = render_sample(
            kind, value, old_text=other, currency=other, highlight_spans=[(1, 5)], max_bytes=max_bytes
        ).html
        checker = InertnessChecker()
        checker.feed(html)
        assert (checker.stack, checker.rawdata) == ([], "")
        assert not re.search("<[!?]|[\u202e\ud800\r]", html)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(), alphabet_size=st.sampled_from([3, 100, 500]))
def test_changes_transform_old_into_new(seed, alphabet_size):
    generator = random.Random(seed)
    old, new = ([str(generator.randrange(alphabet_size)) for _ in range(generator.randrange(150))] for _ in range(2))
    result = list(old)
    for old_start, old_end, new_start, new_end in reversed(list(find_changes(old, new))):
        result[old_start:old_end] = new[new_start:new_end]
    assert result == new


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", ["\u200b", "1 ", "<b>x</b>\n", None])
def test_large_value_is_bounded_and_reports_truncation(kind, unit):
    text = unit * (MIB // len(unit)) if unit else random.Random(0).randbytes(MIB).decode("latin-1")
    rendering = render_sample(kind, text.split("\n") if kind == "table" else text, old_text="x")
    assert "truncated" in get_codes(rendering)
    assert len(rendering.html) < 600_000
    assert len(gzip.compress(rendering.html.encode(), 6)) < 75_000


def test_diff_shows_one_changed_number_of_a_long_file():
    old = "".join(f"rate_{number} = 0.02\n" for number in range(1, 501))
    rendering = render_sample("diff", old.replace("rate_250 = 0.02", "rate_250 = 0.20"), old_text=old)
    assert re.findall("<(ins|del)>(.*?)<", rendering.html) == [("del", "0.02"), ("ins", "0.20")]
    assert re.findall(r"(\d+) unchanged lines", rendering.html) == ["246", "247"]
    assert rendering.html.count("<span>250</span>") == 2
    assert rendering.warnings == []


def test_diff_shows_a_change_at_the_end_of_a_long_line():
    rendering = render_sample("diff", "a" * MIB + "X", old_text="a" * MIB + "Y")
    assert "<ins>X</ins>" in rendering.html
    assert rendering.warnings == []


def test_long_removal_leaves_room_for_its_replacement():
    assert "replacement" in render_sample("diff", "replacement", old_text="old line\n" * 50_000).html


@pytest.mark.parametrize(
    ("new", "code", "marker"),
    [("a \n", "whitespace_changed", "·"), ("a\r\n", "line_endings_changed", "CR"), ("a", "line_endings_changed", "↵")],
)
def test_diff_shows_whitespace_changes(new, code, marker):
    rendering = render_sample("diff", new, old_text="a\n")
    assert get_codes(rendering) == {code}
    assert marker in rendering.html


def test_edit_shows_its_other_fields():
    assert "replace_all" in render_sample("diff", [{"oldText": "a", "newText": "b", "replace_all": True}]).html


def test_unified_diff_distinguishes_removed_lines_from_headers():
    html = render_sample("unified_diff", "--- a/q\n+++ b/q\n@@ -7,2 +7,2 @@\n x\n--- one\n+-- two\ntrailer\n").html
    assert re.findall("<(ins|del)>(.*?)<", html) == [("del", "one"), ("ins", "two")]
    assert html.count("<span>8</span>") == 2
    assert "trailer" in html


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT count(*) FROM a;", set()),
        ("UPDATE a SET b = 1 WHERE 1 = 1 AND id = 2", set()),
        ("UPDATE a SET b = (SELECT 1 FROM c WHERE d) -- WHERE id = 1", {"sql_missing_where"}),
        ("WITH d AS (DELETE FROM a RETURNING *) SELECT * FROM d", {"sql_missing_where"}),
        ("DELETE FROM a WHERE id = 1 OR 1 = 1", {"sql_constant_where"}),
        ("TRUNCATE a", {"sql_destructive"}),
        ("SELECT FROM (; DELETE FROM a", {"sql_unparsed", "sql_missing_where"}),
        ("DO $$ BEGIN DELETE FROM a; END $$", {"sql_unparsed"}),
        ("SELECT " + "(" * 5000, {"sql_unparsed"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value)[:30],
)
def test_sql_warnings(sql, expected):
    assert get_codes(render_sample("sql", sql)) == expected


def test_sql_lists_statements_and_tables():
    html = render_sample("sql", "SELECT 1 FROM s.a JOIN b ON x; DELETE FROM c WHERE d").html
    assert [get_text(item) for item in re.findall("<li>.*?</li>", html)] == ["SELECT s.a, b", "DELETE c"]


@pytest.mark.parametrize(
    ("kind", "source", "code"),
    [
        ("html", '<p style="DISPLAY: /**/ none">needle</p>', "hidden_text"),
        ("html", '<p style="color:#FFF">needle</p>', "hidden_text"),
        ("html", '<p style="font-size:0">needle</p>', "hidden_text"),
        ("html", "<!-- needle -->", "hidden_text"),
        ("html", "<p needle", "hidden_text"),
        ("html", '<img src="https://needle.test/p.gif">', "remote_content"),
        ("html", '<a href="https://needle.test" href="https://a.test">a.test</a>', "link_host_differs"),
        ("html", '<a href="https://a.test@needle.test">https://a.test</a>', "link_host_differs"),
        ("html", "needle&#x202e;", "invisible_characters"),
        ("markdown", "[//]: # (needle)", "hidden_text"),
        ("markdown", "|a|\n|-|\n|b|needle|", "hidden_text"),
        ("markdown", "[here](https://needle.test)", "link_label_differs"),
    ],
)
def test_preview_reveals_concealed_content(kind, source, code):
    rendering = render_sample(kind, source)
    assert get_codes(rendering) == {code}
    assert "needle" in rendering.html.partition("<details>")[0]


def test_ordinary_documents_have_no_warnings():
    assert render_sample("markdown", "# Title\n\n- **one** & <https://a.test/x>\n\n```py\nx = 1\n```").warnings == []
    assert render_sample("html", '<!DOCTYPE html><td bgcolor="navy"><b style="color:#fff">Q</b>\r\nAT&T').warnings == []


@pytest.mark.parametrize(
    ("value", "currency", "minor_units", "expected"),
    [
        (123456, "usd", True, "1,234.56 USD"),
        (500, "JPY", True, "500 JPY"),
        (500, "KWD", True, "0.500 KWD"),
        ("0.005", "EUR", False, "0.005 EUR"),
        (-2.5, "EUR", False, "-2.50 EUR"),
    ],
)
def test_amount_is_exact(value, currency, minor_units, expected):
    assert (
        f"<strong>{expected}</strong>"
        in render_sample("amount", value, currency=currency, minor_units=minor_units).html
    )


def test_table_has_the_columns_of_all_rows():
    html = render_sample("table", [{"a": 1}, {"b": None}]).html
    assert [get_text(cell) for cell in re.findall("<t[dh][ >].*?</t[dh]>", html)] == ["a", "b", "1", "", "", "null"]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "amount"])
def test_sensitive_text_is_highlighted(kind):
    value = [["key 4111 1111"]] if kind == "table" else "key 4111 1111"
    options = {"highlight_texts": ["4111 1111"]} if kind == "table" else {"highlight_spans": [(4, 13)]}
    html = render_sample(kind, value, old_text="", **options).html.partition("<details>")[0]
    assert "".join(re.findall('render-sensitive">(.*?)</mark>', html)) == "4111 1111"


def test_code_language_comes_from_the_file_name():
    assert '<span class="token-keyword">def</span>' in render_sample("code", "def f(): ...", file_name="src/a.py").html


def test_failure_falls_back_without_logging_the_value(monkeypatch, caplog):
    monkeypatch.setitem(dispatch.RENDERERS, "sql", lambda value, context: int(value))
    rendering = render_sample("sql", "needle")
    assert (rendering.kind, get_text(rendering.html), get_codes(rendering)) == ("text", "needle", {"render_failed"})
    assert "needle" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "argument_schema", "expected"),
    [
        ("body", "<b>x</b>", {}, "text"),
        ("body", "x", {"contentMediaType": "text/html"}, "html"),
        ("htmlBody", "x", {}, "html"),
        ("query", "select a vendor", {}, "text"),
        ("query", "DELETE FROM a", {}, "sql"),
        ("command", "ls", {}, "shell"),
        ("content", "x", {}, "code"),
        ("new_string", "x", {}, "diff"),
        ("edits", [{"oldText": "a", "newText": "b"}], {}, "diff"),
        ("rows", [{"a": 1}], {}, "table"),
        ("amount", 500, {}, "json"),
    ],
)
def test_infer_display(name, value, argument_schema, expected):
    assert infer_display(name, value, argument_schema, {"path": "a.py", "old_string": "y"})[0] == expected


def test_markdown_table_expansion_is_refused_before_parsing():
    [warning] = render_sample("markdown", "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 7000).warnings
    assert warning.code == "render_failed"
    assert "10,000 cells" in warning.message
