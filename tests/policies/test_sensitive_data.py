import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from policies.sensitive_data import (
    Kind,
    SensitiveMatch,
    find_sensitive_data,
    find_spans,
    mask_sensitive_data,
    mask_text,
)

pytestmark = pytest.mark.unit


def test_card_numbers_are_masked():
    for number in [
        "4111111111111111",
        "5555 5555 5555 4444",
        "3782-822463-10005",
        "2223003122003222",
        "30569309025904",
    ]:
        assert mask_text(f"Room 2024 {number} 12/29.") == f"Room 2024 [masked card number ending {number[-4:]}] 12/29."
    assert mask_text("4111 1111 1111 1111 123") == "[masked card number ending 1111] 123"


def test_other_numbers_and_words_are_not_sensitive():
    values = ["4111111111111112", "1111111111111117", "0.4111111111111111", "a4111111111111111f", "sk-learn", True]
    values += [
        "41111111111111110000000",
        "00000000-4111-1111-1111-111100000000",
        "-----BEGIN PRIVATE KEY----- starts it",
    ]
    assert find_sensitive_data(values) == []


def test_api_keys_are_masked():
    lengths = {"AKIA": 16, "ghp_": 36, "sk_live_": 24, "xoxb-1-": 24, "AIza": 35, "sk-ant-api03-": 90, "glpat-": 20}
    for prefix, length in lengths.items():
        assert mask_text(f"a\\n{prefix}{'A' * length} b") == "a\\n[masked api key] b"


@pytest.mark.parametrize("key_format", [serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.OpenSSH])
def test_private_keys_are_masked(key_format):
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption()).decode().strip()
    for text in (pem, pem.replace("\n", "\\n"), "\n".join(pem.splitlines()[:2])):
        assert mask_text(f"a {text} b") == "a [masked private key] b"


def test_nested_values_numbers_and_keys_are_found_and_masked():
    arguments = {"rows": [{"card": 4111111111111111, "count": 2}], "4111111111111111": 1, "4111 1111 1111 1111": 2}
    label = "[masked card number ending 1111]"
    matches = find_sensitive_data(arguments)
    assert matches[0] == SensitiveMatch(Kind.CARD_NUMBER, ("rows", 0, "card"), 0, 16)
    assert [match.in_key for match in matches] == [False, True, True]
    assert mask_sensitive_data(arguments) == {"rows": [{"card": label, "count": 2}], label: 1, f"{label} (3)": 2}


def test_a_match_after_a_mebibyte_of_near_matches_is_found():
    padding = "-----BEGIN PRIVATE KEY-----4444 sk-" * 30_000
    assert find_spans(f"{padding} 4111111111111111") == [(len(padding) + 1, len(padding) + 17, Kind.CARD_NUMBER)]
