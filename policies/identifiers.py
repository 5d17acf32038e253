"""The destinations of a call, and the same normalized identifiers in the result of a read."""

import html
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from typing import Any

from core.argument_paths import Location, is_covered, iterate_scalars
from policies.functions.addresses import (
    MAX_VALUE_LENGTH,
    matches_host,
    matches_url_host,
    normalize_host,
    parse_email_addresses,
    parse_url,
)

MAX_DESTINATION_COUNT = 2000  # occurrences in one call, repeats included
MAX_IDENTIFIER_LENGTH = 2048
MAX_SCAN_LENGTH = 16_384
MAX_SCAN_CANDIDATES = 200  # of each kind, in one result


class Kind(StrEnum):
    EMAIL = "email"
    URL = "url"
    IBAN = "iban"
    PHONE = "phone"
    OPAQUE = "opaque"  # a declared destination of no other kind, such as a channel name; compared exactly
    UNPARSABLE = "unparsable"


@dataclass(frozen=True)
class Destination:
    kind: Kind
    value: str
    location: Location = ()
    in_text: bool = False  # a link within a longer text, which an approval does not make known

    @property
    def key(self) -> str | None:
        """The string to store, digest and compare. An unparsable destination has none, so it is always new."""
        return None if self.kind is Kind.UNPARSABLE else f"{self.kind}:{self.value}"


_Identifier = tuple[Kind, str]

_IBAN = re.compile(r"[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}")
_PHONE = re.compile(r"\+[1-9](?:[ ().-]{0,2}[0-9]){7,14}|(?:\([0-9]{3}\) ?|[0-9]{3}-)[0-9]{3}-[0-9]{4}")
_SIGNED_DECIMAL = re.compile(r"\+[0-9]+\.[0-9]+")
_URL_PREFIX = re.compile(r"[a-z][a-z0-9+.-]{0,30}://|https?:\S|www\.", re.IGNORECASE)
_ADDRESS_SUFFIX = re.compile(r"@[^\s@/:]{1,253}[.。．][^\s@/:.0-9]{2,63}\.?\Z")
_LINK_START = re.compile(
    r"""(?<![a-z0-9])(?:[a-z][a-z0-9]{0,30}+://|(?:https?|mailto):(?=[^\s"'`]))
    | (?<![a-z0-9@./-])www\.(?=\w)
    | (?<=[("'=<])(?P<relative>[/\\]{2})(?=[\w%-]{1,63}+[.@:])
    # Chat clients link a bare host with a path. Allowing every top-level domain would match code: `box.width/2`.
    | (?<![\w@./\\%-])(?P<bare>(?:[\w-]{1,63}+\.){1,8}
        (?:[a-z]{2}|app|biz|cloud|com|dev|edu|gov|info|link|net|online|org|shop|site|xyz)[/?](?=[\w?]))""",
    re.IGNORECASE | re.VERBOSE,
)
_LINK_BODY = re.compile(r"""(?:[^\s<>"\]]++|\](?!\())*""")
_CREDENTIALS_SUFFIX = re.compile(r"[^\s</?#@]{0,2048}+@")
_TRAILING_PUNCTUATION = ".,;:!?'`*_)]}"

# Each starts with a literal or one character class, which the regex engine finds without trying every offset.
_SCAN_DOMAIN = re.compile(r"@([\w.-]{0,253})")
_SCAN_REVERSED_LOCAL_PART = re.compile(r"@([A-Za-z0-9_+'.-]{0,64})")
_SCAN_SCHEME = re.compile(r"""https?://[^\s<>"\]\\|]+""")
_NORMALIZED_URL = re.compile(r"https?://(?:[a-z0-9-]{1,40}\.){1,4}[a-z]{2,20}(?:/[A-Za-z0-9_-]+)+(?<!_)")
_SCAN_WWW = re.compile(r"""www\.(?<![\w/.@-]www\.)[^\s<>"\]\\|]+""")
_SCAN_PHONE = re.compile(r"\+[1-9](?:[ ().-]{0,2}[0-9]){7,14}")
_SCAN_IBAN = re.compile(r"[A-Z][A-Z][0-9][0-9](?:[A-Z0-9]{11,30}|(?: [A-Z0-9]{4}){2,7}(?: [0-9]{1,3})?)\b")


def extract_destinations(arguments: Any, declared_paths: Sequence[str] = ()) -> list[Destination]:
    """Return each distinct destination in `arguments`. `declared_paths` is the tool's `destinations`."""
    destinations: dict[_Identifier, Destination] = {}
    for count, destination in enumerate(_iterate_destinations(arguments, declared_paths)):
        if count == MAX_DESTINATION_COUNT:
            overflow = Destination(Kind.UNPARSABLE, f"more than {count} destinations", destination.location)
            return [*destinations.values(), overflow]
        identifier = (destination.kind, destination.value)
        if identifier not in destinations or (destinations[identifier].in_text and not destination.in_text):
            destinations[identifier] = destination
    return list(destinations.values())


def is_trusted(destination: Destination, patterns: Iterable[str]) -> bool:
    """Return whether `destination` matches one of the `trusted_destinations` `patterns`.

    `*@example.com` and `*@*.example.com` match email addresses. `example.com` and `*.example.com` match the host of a
    URL. `https://example.com/docs/*` matches the URLs below that path. Any other pattern names one destination.
    """
    return destination.key is not None and any(_matches_pattern(destination, pattern) for pattern in patterns)


def validate_pattern(pattern: str) -> None:
    """Raise `ValueError` if the `trusted_destinations` entry `pattern` cannot match anything."""
    if pattern.startswith(("*@", "*.")):
        is_valid = normalize_host(pattern.removeprefix("*@").removeprefix("*.")) is not None
    elif pattern.endswith("/*"):
        is_valid = "*" not in pattern[:-1] and _is_plain_url(pattern[:-1])
    else:
        kinds = [kind for kind, _ in _parse_value(pattern, is_declared=True)]
        is_valid = "*" not in pattern and len(kinds) == 1 and kinds != [Kind.UNPARSABLE]
        is_valid = is_valid and (kinds != [Kind.URL] or _is_plain_url(pattern))
    if not is_valid:
        raise ValueError(
            f"{pattern!r} is not a destination pattern: expected one destination (a URL without a query), "
            "*@example.com, *.example.com or https://example.com/docs/*"
        )


def scan_identifiers(text: str) -> set[str]:
    """Return the `Destination.key` of the identifiers in the first `MAX_SCAN_LENGTH` characters of a read's result.

    This runs on every read and only explains where a destination came from, so it prefers speed to completeness.
    """
    text = text[:MAX_SCAN_LENGTH]
    if "\\" in text:  # results are often JSON
        text = text.replace("\\n", "\n").replace("\\t", "\t").replace("\\/", "/")
    keys: set[str] = set()
    if "@" in text:
        # In the reversed text each local part follows its `@`, so the regex engine starts only at those characters.
        candidates = zip(
            _SCAN_DOMAIN.findall(text), reversed(_SCAN_REVERSED_LOCAL_PART.findall(text[::-1])), strict=True
        )
        for domain, reversed_local_part in set(islice(candidates, MAX_SCAN_CANDIDATES)):
            if reversed_local_part and (host := _normalize_scanned_domain(domain)):
                keys.add("email:" + reversed_local_part[::-1].lstrip("'.").lower() + "@" + host)
    links = _SCAN_SCHEME.findall(text) if "://" in text else []
    for link in set((links + _SCAN_WWW.findall(text))[:MAX_SCAN_CANDIDATES]):
        if _NORMALIZED_URL.fullmatch(link):
            keys.add("url:" + link)
        elif url := parse_url(_trim_link(link)):
            keys.add(f"url:{url}")
    keys.update(f"phone:{_normalize_phone(phone)}" for phone in _SCAN_PHONE.findall(text)[:MAX_SCAN_CANDIDATES])
    keys.update(f"iban:{iban.replace(' ', '')}" for iban in _SCAN_IBAN.findall(text)[:MAX_SCAN_CANDIDATES])
    return keys


@lru_cache(maxsize=1024)
def _normalize_scanned_domain(domain: str) -> str | None:
    return normalize_host(domain.rstrip(".-")) if len(domain) >= 3 else None


def _iterate_destinations(arguments: Any, declared_paths: Sequence[str]) -> Iterator[Destination]:
    # A path that expects a list still applies when the agent passes one value in its position.
    paths = {*declared_paths, *(path.replace(".*", "") for path in declared_paths)}
    for location, value, is_key in iterate_scalars(arguments):
        is_declared = not is_key and value is not None and any(is_covered(location, path) for path in paths)
        if not isinstance(value, str) and not is_declared:
            continue
        text = value if isinstance(value, str) else json.dumps(value)
        identifiers = _parse_value(text, is_declared=is_declared)
        for kind, normalized in identifiers:
            yield Destination(kind, normalized, location)
        is_url = bool(identifiers) and identifiers[0][0] is Kind.URL
        for kind, normalized in _find_links(text.strip(), skip_first=is_url):
            yield Destination(kind, normalized, location, in_text=True)


def _parse_value(text: str, *, is_declared: bool) -> list[_Identifier]:
    """Return the identifiers that `text` wholly consists of."""
    text = text.strip(" \t\r\n")
    if not text:
        return []
    unparsable = [_mark_unparsable(text)]
    if _URL_PREFIX.match(text) and not ("@" in text and "/" not in text and parse_email_addresses(text)):
        if url := parse_url(text):
            return [(Kind.URL, str(url))] if len(str(url)) <= MAX_IDENTIFIER_LENGTH else unparsable
        return unparsable if is_declared or len(text.split(maxsplit=1)) == 1 else []
    if "@" in text[1:]:
        if addresses := parse_email_addresses(text):
            return [(Kind.EMAIL, address) for address in addresses]
        return unparsable if is_declared or _resembles_address_list(text) else []
    if len(text) <= 64:
        compact = text.replace(" ", "")
        if compact.isascii() and _IBAN.fullmatch(compact.upper()):
            if _has_iban_checksum(compact) or (is_declared and compact.isupper()):
                return [(Kind.IBAN, compact.upper())]
        elif _PHONE.fullmatch(text) and not _SIGNED_DECIMAL.fullmatch(text):
            return [(Kind.PHONE, _normalize_phone(text))]
    if not is_declared:
        return []
    return [(Kind.OPAQUE, text)] if text.isprintable() and len(text) <= MAX_IDENTIFIER_LENGTH else unparsable


def _resembles_address_list(text: str) -> bool:
    """Return whether `text` is addresses that the strict parser refused, as opposed to prose that mentions one."""
    words = re.sub(r"[,;]", " ", text[:MAX_VALUE_LENGTH]).split()
    address_count = sum(bool(_ADDRESS_SUFFIX.search(word[-320:])) for word in words if "@" in word[1:])
    is_enclosed = text.endswith(">") and "@" in text[text.rfind("<") :] and "\n" not in text
    return address_count > 0 and (is_enclosed or address_count * 2 >= len(words))


def _find_links(text: str, *, skip_first: bool) -> Iterator[_Identifier]:
    if "/" not in text and "." not in text and ":" not in text and "&" not in text:
        return
    variants = [text]
    if "&#" in text or "&colon;" in text or "&sol;" in text:  # HTML and Markdown decode these in a link's target
        try:
            variants.append(html.unescape(text))
        except ValueError:  # a character reference with thousands of digits
            yield _mark_unparsable(text)
    for variant in variants:
        for start in _LINK_START.finditer(variant):
            if not (skip_first and start.start() == 0):
                yield from _parse_link(variant, start)


def _parse_link(text: str, start: re.Match[str]) -> list[_Identifier]:
    body = _LINK_BODY.match(text, start.start(), start.start() + MAX_IDENTIFIER_LENGTH)
    assert body is not None  # the pattern matches the empty string
    link = _trim_link(body[0])
    if link.lower().startswith("mailto:"):
        addresses = parse_email_addresses(link[7:])
        return [(Kind.EMAIL, address) for address in addresses] if addresses else [_mark_unparsable(link)]
    if start[0].endswith("://") and len(link) <= len(start[0]):
        return []  # prose that names a scheme
    url = parse_url(("http:" if start["relative"] else "http://" if start["bare"] else "") + link)
    is_truncated = len(body[0]) == MAX_IDENTIFIER_LENGTH and "?" not in link
    # A client that does not end the link where this does would read the host as a user name.
    if not url or is_truncated or (link.count("/") <= 2 and _CREDENTIALS_SUFFIX.match(text, body.end())):
        return [_mark_unparsable(link)]
    return [(Kind.URL, str(url))]


def _trim_link(link: str) -> str:
    trimmed = link.rstrip(_TRAILING_PUNCTUATION)
    suffix = link[len(trimmed) :]
    if trimmed.endswith("/") and suffix.startswith(".."):  # a dot segment, not the end of a sentence
        return f"{trimmed}.."
    return f"{trimmed})" if suffix.startswith(")") and trimmed.count("(") > trimmed.count(")") else trimmed


def _mark_unparsable(text: str) -> _Identifier:
    return Kind.UNPARSABLE, text[:MAX_IDENTIFIER_LENGTH]


def _normalize_phone(text: str) -> str:
    return re.sub(r"[ ().-]", "", text)


def _has_iban_checksum(iban: str) -> bool:
    return int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1


def _is_plain_url(pattern: str) -> bool:
    return "?" not in pattern and "#" not in pattern and parse_url(pattern) is not None


def _matches_pattern(destination: Destination, pattern: str) -> bool:
    if pattern.startswith("*@"):
        return destination.kind is Kind.EMAIL and matches_host(destination.value.partition("@")[2], pattern[2:])
    if destination.kind is Kind.URL and (url := parse_url(destination.value)):
        if pattern.endswith("/*"):
            return _is_plain_url(pattern[:-1]) and destination.value.startswith(str(parse_url(pattern[:-1])))
        if matches_url_host(url, pattern):
            return True
    return _parse_value(pattern, is_declared=True) == [(destination.kind, destination.value)]
