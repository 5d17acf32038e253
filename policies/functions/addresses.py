"""Strict parsers for email addresses and URLs, and `email.inDomains` and `url.inHosts`.

The tool that receives a value has a parser of its own. Lenient parsers disagree on malformed input, so these accept
only the forms that all of them read alike.
"""

import ipaddress
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import idna

MAX_VALUE_LENGTH = 65_536
MAX_HOST_LENGTH = 253

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower maps the Kelvin sign to k
_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")
# No `%` or `!`, which route mail onward, and no quoted local part.
_ADDRESS = r"[A-Za-z0-9_+'=&#$/~-]++(?:\.[A-Za-z0-9_+'=&#$/~-]++)*@[\w.-]++"
_MAILBOX = re.compile(
    rf""" *+(?:(?P<bare>{_ADDRESS})|(?P<name>"[^"\\<>]*+" *+|[^"\\<>()\[\]@,;:]*+)<(?P<enclosed>{_ADDRESS})>)"""
    r" *+(?:[,;] *+|\Z)"
)
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*+)://(?P<host>[\w.-]++|\[[0-9A-Fa-f:.]++\])(?::(?P<port>[0-9]{1,5}))?"
    r"(?P<path>/[^?#\\ ]*+)?(?:[?#][^ ]*+)?"
)
# Servers differ on whether they resolve dot segments before or after decoding.
_DOT_SEGMENT = re.compile(r"(?:/|%2f|%5c)(?:\.|%2e|%252e){1,2}(?:[/;]|%2f|%5c|%25|\Z)", re.IGNORECASE)


class Url(NamedTuple):
    scheme: str
    host: str
    port: int | None  # None for the scheme's default
    path: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{'' if self.port is None else f':{self.port}'}{self.path}"


def normalize_host(host: str) -> str | None:
    """Return `host` in lower-case ASCII, or None if resolvers could read it differently."""
    if len(host) > MAX_HOST_LENGTH:
        return None
    try:
        if host.isascii():
            host = host.lower()
        else:
            host = host.translate(_ASCII_LOWER)
            encoded = idna.encode(host)
            if encoded != host.encode("idna"):  # IDNA 2008 and IDNA 2003 name different hosts
                return None
            host = encoded.decode()
        if _HOST_NAME.fullmatch(host):
            return host
        if host.startswith("[") and host.endswith("]"):
            return f"[{ipaddress.IPv6Address(host[1:-1])}]"
        return str(ipaddress.IPv4Address(host))
    except ValueError:
        return None


def parse_email_addresses(text: str) -> list[str] | None:
    """Return the normalized addresses of a list separated by commas or semicolons, or None if any part is invalid."""
    if len(text) > MAX_VALUE_LENGTH or not text.isprintable():
        return None
    addresses, offset = [], 0
    while offset < len(text):
        match = _MAILBOX.match(text, offset)
        if not match:
            return None
        address, name, offset = match["bare"] or match["enclosed"], match["name"] or "", match.end()
        # A tool that splits on commas, or decodes an encoded word first, would find a second address in the name.
        if ("@" in name and name.strip('" ').lower() != address.lower()) or "=?" in name:
            return None
        local_part, _, domain = address.partition("@")
        if not (host := normalize_host(domain)):
            return None
        addresses.append(f"{local_part.lower()}@{host}")
    return addresses or None


def parse_url(text: str) -> Url | None:
    """Return the origin and path of one URL without credentials. A bare `www.` host has the scheme `http`."""
    if len(text) > MAX_VALUE_LENGTH or not text.isprintable():
        return None
    match = _URL.fullmatch(f"http://{text}" if text[:4].lower() == "www." else text)
    if not match or not (host := normalize_host(match["host"])):
        return None
    scheme, path, port = match["scheme"].lower(), match["path"] or "/", int(match["port"]) if match["port"] else None
    if _DOT_SEGMENT.search(path) or (port or 0) > 65_535:
        return None
    return Url(scheme, host, None if port == _DEFAULT_PORTS.get(scheme) else port, path)


def matches_host(host: str, pattern: str) -> bool:
    """Return whether the normalized `host` is `pattern` or, for `*.example.com`, a subdomain of it."""
    expected = normalize_host(pattern.removeprefix("*."))
    return expected is not None and (host.endswith(f".{expected}") if pattern.startswith("*.") else host == expected)


def matches_url_host(url: Url, pattern: str) -> bool:
    """Return whether `url` is an HTTP(S) URL on the host `pattern`, and on its `:port` if it has one."""
    if url.scheme not in _DEFAULT_PORTS:
        return False
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    return matches_host(url.host, pattern.removesuffix(f":{port}"))


def is_in_domains(value: str | Sequence[str], domains: Sequence[str]) -> bool:
    """Return whether `value` has at least one email address, and all of them are in `domains`."""
    addresses = [parse_email_addresses(text) for text in _get_items(value)]
    hosts = {address.partition("@")[2] for parsed in addresses for address in parsed or ()}
    return bool(hosts) and all(addresses) and all(any(matches_host(host, d) for d in domains) for host in hosts)


def is_in_hosts(value: str | Sequence[str], hosts: Sequence[str]) -> bool:
    """Return whether `value` has at least one URL, and all of them are on `hosts`."""
    # A tool may split its argument, so a URL that follows a separator counts even in a query string.
    parts = (part for text in _get_items(value) for part in re.split(r"[,; \n]{1,4}(?=\w{1,20}://|www\.)", text))
    urls = {parse_url(part) for part in parts}
    return bool(urls) and all(url and any(matches_url_host(url, host) for host in hosts) for url in urls)


def _get_items(value: str | Sequence[str]) -> Sequence[str]:
    items = [value] if isinstance(value, str) else value
    return items if sum(len(item) + 1 for item in items) <= MAX_VALUE_LENGTH else []
