"""The HTTP client for all outbound requests, and the address guard that blocks private addresses (SSRF)."""

import asyncio
import socket
import ssl
from collections.abc import Iterable
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit

import httpcore2
import httpx2
from django.conf import settings

from core.compat import replace_connection_pool
from core.exceptions import UserFacingError

NAT64 = ip_network("64:ff9b::/96")
IPV4_COMPATIBLE = ip_network("::/96")
CONNECTION_CHECK_TIMEOUT_SECONDS = 10


def is_public_address(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in NAT64:
            return is_public_address(IPv4Address(int(address) & 0xFFFFFFFF))
        if embedded_ipv4 := address.ipv4_mapped or address.sixtofour:
            return is_public_address(embedded_ipv4)
        if address in IPV4_COMPATIBLE or address.is_site_local:
            return False
    return address.is_global and not address.is_multicast


def parse_origin(url: str) -> tuple[str, int]:
    """Return the host and port of the http(s) `url`."""
    try:
        parts = urlsplit(url)
        host, port = httpx2.URL(url).raw_host.decode(), parts.port
    except (ValueError, httpx2.InvalidURL) as error:
        raise UserFacingError(f"{url!r} is not an address: {error}.", code="invalid_url") from error
    if parts.scheme not in ("http", "https") or not host:
        raise UserFacingError(
            f"{url!r} is not an address. It should look like https://example.com/path.", code="invalid_url"
        )
    if parts.username or parts.password:
        raise UserFacingError(
            "An address must not contain a user name or password. Give the credential as a header.",
            code="credentials_in_url",
        )
    return host, port or (443 if parts.scheme == "https" else 80)


class _GuardedBackend(httpcore2.AnyIOBackend):
    """Checks the addresses that a host resolves to and connects to one of them, which prevents DNS rebinding."""

    def __init__(self, opened: str | None) -> None:
        self.allowed_origins = {parse_origin(url) for url in (opened, *settings.OPEN_ADDRESSES) if url}

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        if (host, port) in self.allowed_origins:
            return await super().connect_tcp(host, port, timeout, local_address, socket_options)
        try:
            async with asyncio.timeout(timeout):
                address_infos = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise httpcore2.ConnectError(f"{host} does not resolve") from error
        addresses = [str(address_info[4][0]) for address_info in address_infos]
        if not all(is_public_address(ip_address(address)) for address in addresses):
            raise httpcore2.ConnectError(f"{host} is a private address, which only the host's operator can open")
        for address in addresses[:-1]:
            try:
                return await super().connect_tcp(address, port, timeout, local_address, socket_options)
            except (httpcore2.ConnectError, httpcore2.ConnectTimeout):
                continue
        return await super().connect_tcp(addresses[-1], port, timeout, local_address, socket_options)


def resolves_to_private_address(url: str) -> bool:
    """Return whether the host of `url` currently resolves to any private address."""
    try:
        address_infos = socket.getaddrinfo(*parse_origin(url), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return not all(is_public_address(ip_address(address_info[4][0])) for address_info in address_infos)


async def get_connection_error(url: str, *, opened: str | None = None) -> str:
    """Return the reason that a TCP connection to `url` fails, or "". No request is sent, so there is no side effect."""
    try:
        await (
            await _GuardedBackend(opened).connect_tcp(*parse_origin(url), timeout=CONNECTION_CHECK_TIMEOUT_SECONDS)
        ).aclose()
    except (httpcore2.ConnectError, httpcore2.ConnectTimeout) as error:
        return str(error) or f"the connection timed out after {CONNECTION_CHECK_TIMEOUT_SECONDS} s"
    return ""


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def create_http_client(*, opened: str | None = None, timeout: float = 30, **options: Any) -> httpx2.AsyncClient:
    """Create a client that connects only to public addresses and to the origin of `allowed_private_url`.

    Only the host's operator may supply `allowed_private_url`. The client uses no redirects, retries, cookies or
    proxies.
    """
    transport = httpx2.AsyncHTTPTransport(verify=_get_ssl_context())
    pool = httpcore2.AsyncConnectionPool(
        ssl_context=_get_ssl_context(),
        max_connections=200,
        keepalive_expiry=4,  # many servers close idle connections after 5 s, which could lose a write's response
        network_backend=_GuardedBackend(opened),
    )
    replace_connection_pool(transport, pool)
    return httpx2.AsyncClient(
        transport=transport,
        timeout=httpx2.Timeout(timeout, connect=min(timeout / 2, 10), pool=min(timeout / 2, 10)),
        trust_env=False,
        max_redirects=0,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        **options,
    )
