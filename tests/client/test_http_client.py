import os
import socket
import ssl
import subprocess
import threading

import pytest
from countersign_client.http_client import RequestError, send_request


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_redirect_is_not_followed(fake_server):
    fake_server.statuses = [302]
    with pytest.raises(RequestError) as error:
        send_request("GET", fake_server.url, token="token", timeout=10)
    assert (error.value.status, len(fake_server.requests)) == (302, 1)


def test_proxy_variables_are_honoured(fake_server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", fake_server.url.replace("//", "//a:b@"))
    send_request("GET", f"{fake_server.url}/x", timeout=10)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    send_request("GET", f"{fake_server.url}/x", timeout=10)
    requests = [(request.path, request.headers["Proxy-Authorization"]) for request in fake_server.requests]
    assert requests == [(f"{fake_server.url}/x", "Basic YTpi"), ("/x", None)]


def test_certificate_is_verified(fake_server, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    fake_server.socket = context.wrap_socket(fake_server.socket, server_side=True)
    url = fake_server.url.replace("http", "https")
    with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
        send_request("GET", url, timeout=10)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert "check_in_url" in send_request("GET", url, timeout=10)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2;a=b\r\n[1\r\n1\r\n]\r\n0\r\n\r\n", [1]),
        (b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n[2]trailing", [2]),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[3]", "incomplete"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n", "size"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
    ],
)
def test_response_framing(response, expected):
    def send_response():
        with listener.accept()[0] as connection:
            connection.recv(65_536)
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_response).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if isinstance(expected, list):
            assert send_request("GET", url, timeout=10) == expected
        else:
            with pytest.raises(RequestError, match=expected):
                send_request("GET", url, timeout=10)
