"""Find and mask what a checksum or a fixed format proves to be sensitive. Time is linear in the input's length."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from core.argument_paths import Location, iterate_scalars

MIN_MATCH_LENGTH = 13
MASK_PREFIX = "[masked "


class Kind(StrEnum):
    CARD_NUMBER = "card_number"
    PRIVATE_KEY = "private_key"
    API_KEY = "api_key"


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


@dataclass(frozen=True)
class SensitiveMatch:
    kind: Kind
    location: Location  # as in the arguments, so it contains the sensitive text if an object key does
    start: int  # offsets into the string, or into `str(value)` of a number
    end: int
    in_key: bool = False


# A token may follow an escape such as `\n` or `%20`, when the text is itself JSON or a URL.
_TOKEN_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_API_KEY = re.compile(
    rf"""(?=[AGSdghnprsx]){_TOKEN_START}(?:
        (?:AKIA|ASIA)[A-Z2-7]{{16}}(?![A-Za-z0-9])                     # AWS
      | gh[pousr]_[A-Za-z0-9]{{36,}}+ | github_pat_\w{{60,}}+          # GitHub
      | glpat-[\w-]{{20,}}+                                            # GitLab
      | xox[abeprs]-[0-9]{{1,15}}-[A-Za-z0-9-]{{16,}}+ | xapp-[0-9]-[A-Za-z0-9-]{{20,}}+  # Slack
      | [sr]k_(?:live|test)_[A-Za-z0-9]{{20,}}+                        # Stripe
      | AIza[\w-]{{35}}(?![\w-]) | GOCSPX-[\w-]{{28,}}+                # Google
      | sk-(?:ant-[a-z]{{3,5}}[0-9]{{2}}|proj|svcacct|admin|or-v1)-[\w-]{{40,}}+  # Anthropic, OpenAI, OpenRouter
      | sk-[A-Za-z0-9]{{48}}(?![A-Za-z0-9])                            # OpenAI's earlier format
      | SG\.[\w-]{{22}}\.[\w-]{{43}}                                   # SendGrid
      | npm_[A-Za-z0-9]{{36,}}+ | pypi-AgE[\w-]{{50,}}+ | hf_[A-Za-z]{{34,}}+
      | shp(?:at|ca|pa|ss)_[0-9a-f]{{32}} | do[opr]_v1_[0-9a-f]{{64}}  # Shopify, DigitalOcean
    )""",
    re.ASCII | re.VERBOSE,
)
# Without its footer, a key extends over the text that could be its body.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN (?:[A-Z0-9]{1,12} ){0,2}PRIVATE KEY(?: BLOCK)?-----"
    r"(?P<body>(?>(?:[^-]++|-(?!----))*))(?P<footer>-----END [A-Z0-9 ]{11,50}-----)?"
    r"|AGE-SECRET-KEY-1[A-Z0-9]{58}"
)
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/=]{32,}")
# The lookahead makes candidates overlap, so that digits before a card number do not hide it. The lookarounds exclude
# parts of decimal fractions, hashes and UUIDs.
_CARD_CANDIDATE = re.compile(
    rf"(?=[2-6][0-9]{{3}}){_TOKEN_START}(?<![0-9]\.)(?<![0-9a-f]{{4}}-)(?=("
    r"[0-9]{13,19}+|[0-9]{4}([ \u00a0.-])(?:[0-9]{4}\2[0-9]{4}\2[0-9]{4}|[0-9]{6}\2[0-9]{4,5}+)"
    r")(?![A-Za-z0-9]|\.[0-9]{2}[0-9]|-[0-9a-f]{4})(\2[0-9]{3}(?![0-9]))?)"
)
_ISSUER_RANGE = re.compile(
    r"""4(?:\d{12}|\d{15}|\d{18})                                           # Visa
    | (?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}      # Mastercard
    | 3[47]\d{13}                                                           # American Express
    | (?:6011|64[4-9]\d|65\d\d|62\d\d|352[89]|35[3-8]\d)(?:\d{12}|\d{15})   # Discover, UnionPay, JCB
    | (?:30[0-5]|3[689]\d)(?:\d{11}|\d{13})                                 # Diners Club
    | (?:220[0-4]|5018|5020|5038|5893|6304|6759|676[1-3])\d{12}             # Mir, Maestro
    """,
    re.VERBOSE,
)
_NON_DIGIT = re.compile(r"[^0-9]")
_DOUBLED_DIGITS = str.maketrans("0123456789", "0246813579")


def find_spans(text: str) -> list[Span]:
    """Return the sensitive spans of `text`, in order and without overlaps."""
    if len(text) < MIN_MATCH_LENGTH:
        return []
    api_keys = (Span(*match.span(), Kind.API_KEY) for match in _API_KEY.finditer(text))
    spans: list[Span] = []
    for span in sorted([*_find_private_keys(text), *api_keys, *_find_card_numbers(text)]):
        if spans and span.start < spans[-1].end:
            spans[-1] = spans[-1]._replace(end=max(span.end, spans[-1].end))
        else:
            spans.append(span)
    return spans


def find_sensitive_data(arguments: Any) -> list[SensitiveMatch]:
    """Return every match in the strings, numbers and object keys of `arguments`."""
    return [
        SensitiveMatch(span.kind, location, span.start, span.end, is_key)
        for location, value, is_key in iterate_scalars(arguments)
        for span in find_spans(str(value))
    ]


def mask_text(text: str) -> str:
    """Replace each sensitive span with a label. A card number keeps its last four digits."""
    parts, offset = [], 0
    for start, end, kind in find_spans(text):
        suffix = f" ending {_NON_DIGIT.sub('', text[start:end])[-4:]}" if kind is Kind.CARD_NUMBER else ""
        parts += [text[offset:start], f"{MASK_PREFIX}{kind.replace('_', ' ')}{suffix}]"]
        offset = end
    return "".join([*parts, text[offset:]])


def mask_sensitive_data(value: Any) -> Any:
    """Return a copy of the JSON `value` with `mask_text` applied throughout. A masked number becomes a string."""
    if isinstance(value, list):
        return [mask_sensitive_data(item) for item in value]
    if isinstance(value, dict):
        result: dict[str, Any] = {}
        for index, (key, item) in enumerate(value.items()):
            masked_key = mask_text(key)
            if masked_key != key and (masked_key in result or masked_key in value):
                masked_key = f"{masked_key} ({index + 1})"
            result[masked_key] = mask_sensitive_data(item)
        return result
    text = str(value)
    masked = mask_text(text)
    return value if masked == text else masked


def _find_private_keys(text: str) -> Iterator[Span]:
    for match in _PRIVATE_KEY.finditer(text):
        if match["body"] is None:
            yield Span(*match.span(), Kind.PRIVATE_KEY)
        elif material := list(_KEY_MATERIAL.finditer(text, *match.span("body"))):
            yield Span(match.start(), match.end() if match["footer"] else material[-1].end(), Kind.PRIVATE_KEY)


def _find_card_numbers(text: str) -> Iterator[Span]:
    for match in _CARD_CANDIDATE.finditer(text):
        # A further group of three digits is either the end of a 19-digit number or a security code.
        for end in (match.end(3), match.end(1)):
            if end > 0 and _is_card_number(_NON_DIGIT.sub("", text[match.start() : end])):
                yield Span(match.start(), end, Kind.CARD_NUMBER)
                break


def _is_card_number(digits: str) -> bool:
    if not _ISSUER_RANGE.fullmatch(digits):
        return False
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED_DIGITS))) % 10 == 0  # the Luhn checksum
