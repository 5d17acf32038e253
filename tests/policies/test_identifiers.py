import json
from email.utils import getaddresses
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.functions.addresses import parse_email_addresses, parse_url
from policies.identifiers import (
    MAX_DESTINATION_COUNT,
    MAX_SCAN_LENGTH,
    extract_destinations,
    is_trusted,
    scan_identifiers,
    validate_pattern,
)

pytestmark = pytest.mark.unit

PATTERNS = ["*@example.com", "example.com", "*.example.com", "https://example.org/docs/*", "#general", "+49 30 1234567"]


def get_keys(value, *, is_declared=False):
    return [destination.key for destination in extract_destinations({"to": value}, ["to"] if is_declared else [])]


def is_value_trusted(value, paths=("to",)):
    return all(is_trusted(destination, PATTERNS) for destination in extract_destinations({"to": value}, paths))


def test_whole_values_are_normalized_without_a_declaration():
    expected = {
        'Jo <Jo@Example.com>, "Doe, A" <a@example.com>': ["email:jo@example.com", "email:a@example.com"],
        "HTTPS://Example.com:443/A?b=1#c": ["url:https://example.com/A"],
        "www.example.com": ["url:http://www.example.com/"],
        "https://münchen.example": ["url:https://xn--mnchen-3ya.example/"],
        "de89 3704 0044 0532 0130 00": ["iban:DE89370400440532013000"],
        "+1 (415) 555-0100": ["phone:+14155550100"],
    }
    assert {value: get_keys(value) for value in expected} == expected


def test_ordinary_values_are_not_destinations():
    values = [
        "README.md",
        "2027-01-08",
        "1234567890",
        "react@18.2.0",
        "Please write to a@example.com today",
        "src/main.py",
        5,
    ]
    values += ["box.width/2", "+52.5200066", "ab12cdef0123456789", "Use https:// here", "/srv/app.git/config", None]
    assert get_keys(values) == []


def test_declared_values_of_no_other_kind_are_opaque():
    arguments = {"messages": [{"to": ["#general", 7, None, ""], "subject": "Hello"}]}
    destinations = extract_destinations(arguments, ["messages.*.to"])
    assert [(each.key, each.location) for each in destinations] == [
        ("opaque:#general", ("messages", 0, "to", 0)),
        ("opaque:7", ("messages", 0, "to", 1)),
    ]
    assert [each.key for each in extract_destinations({"to": "#general"}, ["to.*"])] == ["opaque:#general"]


def test_links_in_text_are_found():
    text = (
        "See www.a.test/x, [https://b.test](https://c.test/y_(z)) and example.net/?q=1. <img src='//e.test/p'> "
        '<a href="https&#58;//f.test/">mailto:g@example.com</a>'
    )
    destinations = extract_destinations({"body": text})
    assert all(destination.in_text for destination in destinations)
    assert {destination.key for destination in destinations} >= {
        "url:http://www.a.test/x",
        "url:https://b.test/",
        "url:https://c.test/y_(z)",
        "url:http://example.net/",
        "url:http://e.test/p",
        "url:https://f.test/",
        "email:g@example.com",
    }


def test_a_whole_value_takes_precedence_over_the_same_link_in_text():
    (destination,) = extract_destinations({"body": "See https://a.test.", "url": "https://a.test"})
    assert (destination.location, destination.in_text) == (("url",), False)


def test_patterns_match_their_destinations():
    values = [
        "Jo <jo@example.com>",
        "https://a.example.com/x",
        "https://example.org/docs/a",
        "#general",
        "+49301234567",
    ]
    assert [value for value in values if not is_value_trusted(value)] == []
    for pattern in PATTERNS:
        validate_pattern(pattern)


@pytest.mark.parametrize("paths", [["to"], []])
def test_disguised_destinations_are_never_trusted(paths):
    values = [
        "a@example.com, b@other.test",
        "a@example.com b@other.test",
        "a@example.com\nBcc: b@other.test",
        '"a@example.com" <b@other.test>',
        '"b@other.test," <a@example.com>',
        "a@example.com <b@other.test>",
        "b%other.test@example.com",
        "b@other.test@example.com",
        "a@ex\N{CYRILLIC SMALL LETTER A}mple.com",
        "a@\N{FULLWIDTH LATIN SMALL LETTER E}xample.com",
        "a@example.com\N{ZERO WIDTH SPACE}",
        "a@example.com.other.test",
        "https://example.com@other.test",
        "https://other.test\\@example.com",
        "https://other.test#@example.com",
        "https://example.com%2eother.test",
        "https://notexample.com",
        "https:other.test",
        "https://example.com/?next=https://other.test",
        "https://example.org/docs/../admin",
        "https://example.org/docs/%2E%2e%2fadmin",
        "https://example.org/docs2",
        "https://example.org:8443/docs/a",
        'Open https://example.com"@other.test now',
        "Open https://example.org/docs/.. now",
        "Open [https://example.com](https://other.test)",
    ]
    assert [value for value in values if is_value_trusted(value, paths)] == []


def test_invalid_patterns_are_refused():
    for pattern in ["", "*", "*@", "*example.com", "a@*.com", "https://*.example.com/*", "https://example.com/?id=1"]:
        with pytest.raises(ValueError, match="not a destination pattern"):
            validate_pattern(pattern)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a@a.test", "<b@b.test>", "Jo", ", ", *' "<>@\\():\n']), max_size=5).map("".join))
def test_parsed_addresses_agree_with_the_standard_library(text):
    if addresses := parse_email_addresses(text):
        assert addresses == [address.lower() for _, address in getaddresses([text.rstrip(", ")]) if address]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a.test", "b.test", ":80", "%2f", *"/\\@?#.;\t"]), max_size=5).map("".join))
def test_parsed_hosts_agree_with_the_standard_library(suffix):
    text = f"https://{suffix}"
    if url := parse_url(text):
        assert url.host == urlsplit(text).hostname == urlsplit(text.replace("\\", "/")).hostname


def test_too_many_destinations_end_in_an_unparsable_one():
    assert get_keys(["a@example.com"] * (MAX_DESTINATION_COUNT + 1)) == ["email:a@example.com", None]


def test_scan_returns_the_keys_of_destinations():
    values = [
        "Jo.Doe@Example.com",
        "https://a.test/x?y=1",
        "www.b.test",
        "DE89 3704 0044 0532 0130 00",
        "+49 30 1234567",
    ]
    values.append("US133000000121212121212")
    result = json.dumps({"body": "".join(f"Use\n{value}. " for value in values)})
    assert scan_identifiers(result) == set(get_keys(values, is_declared=True))
    assert scan_identifiers(" " * MAX_SCAN_LENGTH + result) == set()
