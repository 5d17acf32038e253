"""A `rediss://` broker must present a trusted certificate for its host name."""

import subprocess

import pytest

from harness.concurrency import wait_until
from harness.prerequisites import require_program
from harness.servers import find_free_port


@pytest.fixture
def tls_redis(tmp_path):
    """Yield the port and the self-signed certificate, valid for 127.0.0.1 only, of a Redis that accepts only TLS."""
    key, certificate, log, port = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "log", find_free_port()
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis -days 1"
    options += " -addext subjectAltName=IP:127.0.0.1"
    command = [require_program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    command = [require_program("redis-server"), *options.split(), "--tls-key-file", key, "--tls-cert-file", certificate]
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output) as process:
        try:
            wait_until(lambda: "Ready to accept" in log.read_text())
            yield port, certificate
        finally:
            process.kill()


def get_broker_check(install, url):
    install.env["REDIS_URL"] = url
    return next(line for line in install.command("doctor", check=False).stdout.splitlines() if "Broker" in line)


def test_the_certificate_and_the_host_name_are_verified(install, tls_redis):
    port, certificate = tls_redis

    untrusted = get_broker_check(install, f"rediss://127.0.0.1:{port}/0")
    trusted = get_broker_check(install, f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}")
    install.env["SSL_CERT_FILE"] = str(certificate)
    trusted_by_system = get_broker_check(install, f"rediss://127.0.0.1:{port}/0")
    wrong_host = get_broker_check(install, f"rediss://localhost:{port}/0")

    assert "certificate verify failed" in untrusted
    assert "certificate verify failed" in wrong_host
    assert "Redis answers" in trusted
    assert "Redis answers" in trusted_by_system
