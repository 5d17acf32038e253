from ipaddress import ip_address

import httpx2
import pytest
from django.core.exceptions import ImproperlyConfigured

from core.event_loop import run_coroutine
from core.http_client import create_http_client, get_connection_error, is_public_address
from tests.support.mcp_servers import Upstream

PRIVATE_ADDRESSES = (
    "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1 fd00::1"
)
EMBEDDED_PRIVATE_IPV4_ADDRESSES = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1"


@pytest.mark.parametrize("address", [*PRIVATE_ADDRESSES.split(), *EMBEDDED_PRIVATE_IPV4_ADDRESSES.split()])
def test_private_addresses_are_not_public(address):
    assert not is_public_address(ip_address(address))


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"])
def test_global_addresses_are_public(address):
    assert is_public_address(ip_address(address))


def test_an_allowed_private_url_applies_to_one_host_and_port(settings):
    with Upstream() as allowed_server, Upstream() as other_server:
        assert run_coroutine(get_connection_error(allowed_server.url, opened=allowed_server.origin)) == ""
        for address in (
            other_server.url,
            allowed_server.url.replace("127.0.0.1", "127.1"),
            allowed_server.url.replace("127.0.0.1", "localhost"),
        ):
            assert "private address" in run_coroutine(get_connection_error(address, opened=allowed_server.origin))
        settings.OPEN_ADDRESSES = [other_server.origin]
        assert run_coroutine(get_connection_error(other_server.url)) == ""


def test_the_guard_fails_closed_if_httpx_renames_its_pool(monkeypatch):
    """Simulate a release of httpx2 whose transport keeps its connection pool under another name."""

    class RenamedPoolTransport(httpx2.AsyncBaseTransport):
        def __init__(self, **options):
            self.renamed_pool = original_transport(**options)

        async def handle_async_request(self, request):
            return await self.renamed_pool.handle_async_request(request)

    async def send_request(url):
        async with create_http_client() as client:
            return await client.get(url)

    original_transport = httpx2.AsyncHTTPTransport
    monkeypatch.setattr(httpx2, "AsyncHTTPTransport", RenamedPoolTransport)
    with Upstream() as upstream, pytest.raises(ImproperlyConfigured, match="address guard"):
        run_coroutine(send_request(upstream.origin))
