"""JSON over HTTP/1.1, one request for each connection, without redirects.

It uses `socket` directly: `http.client` imports `email` and `ssl`, which takes longer than a hook may run.
"""

import io
import json
import os
import socket
from urllib.parse import SplitResult, unquote, urlsplit

from countersign_client import __version__

MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_LINE_BYTES = 65_536
MAX_HEADER_COUNT = 200
DEFAULT_PORTS = {"http": 80, "https": 443}


class RequestError(Exception):
    """A request failed. `status` is None without a response. The message has no token or path: both can be secret."""

    def __init__(self, message: str, status: int | None = None, body: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = body


def request_api(method: str, path: str, body: object = None, *, timeout: float) -> object:
    """Request `path`, relative to `/api/v1/` at `COUNTERSIGN_URL`, with `COUNTERSIGN_TOKEN`."""
    url = f"{get_required_variable('COUNTERSIGN_URL').rstrip('/')}/api/v1/{path}"
    return send_request(method, url, body, token=get_required_variable("COUNTERSIGN_TOKEN"), timeout=timeout)


def send_request(method: str, url: str, body: object = None, *, token: str = "", timeout: float) -> object:
    """Return the JSON of a 2xx response, or None if it has none. `timeout` is in seconds, per socket operation."""
    headers = {"Accept": "application/json", "User-Agent": f"countersign-client/{__version__}", "Connection": "close"}
    if token:
        if not (token.isascii() and token.isprintable()):
            raise RequestError("the token contains a character that is not printable ASCII")
        headers["Authorization"] = f"Bearer {token}"
    payload = b"" if body is None else json.dumps(body).encode()
    headers |= {"Content-Length": str(len(payload))} | ({"Content-Type": "application/json"} if payload else {})
    try:
        address = urlsplit(url)
        host, port = _get_endpoint(address)
        proxy = _find_proxy(address)
        peer = _get_endpoint(proxy) if proxy else (host, port)
    except ValueError:
        raise RequestError("the server's or proxy's URL must have the form http(s)://HOST[:PORT]") from None
    authority = f"[{host}]" if ":" in host else host
    headers["Host"] = authority if port == DEFAULT_PORTS[address.scheme] else f"{authority}:{port}"
    target = (address.path or "/") + (f"?{address.query}" if address.query else "")
    if not (target.isascii() and target.isprintable()) or " " in target + host:
        raise RequestError(f"{host}: the URL contains an invalid character")
    if proxy and address.scheme == "http":
        target, headers = f"http://{headers['Host']}{target}", headers | _build_proxy_headers(proxy)
    try:
        # A host in bytes avoids importing the IDNA codec.
        connection = socket.create_connection((peer[0].encode(), peer[1]), timeout)  # type: ignore[arg-type]
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if address.scheme == "https":
                if proxy:
                    _open_tunnel(connection, f"{authority}:{port}", proxy)
                import ssl

                connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
            connection.sendall(_encode_head(method, target, headers) + payload)
            with connection.makefile("rb") as stream:
                status, reason, response_headers = _read_head(stream)
                content = b"" if status in (204, 304) else _read_body(stream, response_headers)
        finally:
            connection.close()
    except (OSError, ValueError) as error:
        raise RequestError(f"{host}: request failed: {error}") from error
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if not 200 <= status < 300:
        detail = reason if document is None else json.dumps(document)[:500]
        raise RequestError(f"{host}: HTTP {status} {detail}", status, document)
    return document


def get_required_variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise RequestError(f"the environment variable {name} is not set")
    return value


def _get_endpoint(address: SplitResult) -> tuple[str, int]:
    if address.scheme not in DEFAULT_PORTS or not (host := address.hostname):
        raise ValueError("unsupported URL")
    return host if host.isascii() else host.encode("idna").decode(), address.port or DEFAULT_PORTS[address.scheme]


def _find_proxy(address: SplitResult) -> SplitResult | None:
    if not any(name.lower() == f"{address.scheme}_proxy" for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    url = getproxies().get(address.scheme)
    if not url or proxy_bypass(address.netloc):
        return None
    proxy = urlsplit(url if "://" in url else f"http://{url}")
    if proxy.scheme != "http":
        raise RequestError(f"{address.scheme.upper()}_PROXY must be an http:// URL")
    return proxy


def _build_proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    from base64 import b64encode

    credentials = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}


def _open_tunnel(connection: socket.socket, authority: str, proxy: SplitResult) -> None:
    connection.sendall(_encode_head("CONNECT", authority, {"Host": authority} | _build_proxy_headers(proxy)))
    with connection.makefile("rb") as stream:
        status, reason, _ = _read_head(stream)
    if status != 200:
        raise OSError(f"the proxy answered HTTP {status} {reason}")


def _encode_head(method: str, target: str, headers: dict[str, str]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode("ascii")


def _read_head(stream: io.BufferedReader) -> tuple[int, str, dict[str, str]]:
    """Return the status, the reason phrase and the lowercased headers of the first response that is not 1xx."""
    while True:
        version, _, rest = _read_line(stream).partition(" ")
        status, _, reason = rest.partition(" ")
        if not version.startswith("HTTP/1.") or not status.isdecimal():
            raise ValueError("the response is not HTTP/1")
        headers = {}
        for _count in range(MAX_HEADER_COUNT):
            if not (line := _read_line(stream)):
                break
            name, _, value = line.lower().partition(":")
            headers[name] = value.strip()
        else:
            raise ValueError(f"the response has more than {MAX_HEADER_COUNT} headers")
        if int(status) >= 200:
            return int(status), reason, headers


def _read_body(stream: io.BufferedReader, headers: dict[str, str]) -> bytes:
    if headers.get("transfer-encoding") == "chunked":
        content = bytearray()
        while size := int(_read_line(stream).partition(";")[0], 16):
            _check_size(len(content) + size)
            content += _read_exactly(stream, size)
            _read_line(stream)
        return bytes(content)
    if "content-length" in headers:
        return _read_exactly(stream, int(headers["content-length"]))
    remainder = stream.read(MAX_RESPONSE_BYTES + 1)
    _check_size(len(remainder))
    return remainder


def _read_line(stream: io.BufferedReader) -> str:
    if not (line := stream.readline(MAX_LINE_BYTES)).endswith(b"\n"):
        raise ValueError("the response is incomplete")
    return line.decode("latin-1").strip()


def _read_exactly(stream: io.BufferedReader, size: int) -> bytes:
    _check_size(size)
    if len(content := stream.read(size)) < size:
        raise ValueError("the response is incomplete")
    return content


def _check_size(size: int) -> None:
    if not 0 <= size <= MAX_RESPONSE_BYTES:
        raise ValueError(f"the response's size is not within {MAX_RESPONSE_BYTES} bytes")
