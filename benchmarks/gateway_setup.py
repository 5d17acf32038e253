"""Setup for the gateway benchmarks: an install, an upstream server and organization files."""

import compileall
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.load import Target
from harness.concurrency import wait_until
from harness.install import Install
from harness.prerequisites import ROOT
from harness.servers import find_free_port


@contextmanager
def create_gateway_install():
    """Yield an install with default settings. Its `upstream` attribute is the URL of a running upstream server."""
    for app in ROOT.glob("*/migrations"):  # pip precompiles installed packages, including the peers
        compileall.compile_dir(app.parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory, Install.create(Path(directory)) as install:
        del install.env["COUNTERSIGN_TICK_SECONDS"]
        install.upstream = start_upstream(install)
        yield install
        if not os.environ.get("VERBOSE"):
            install.kill()
            install.log.unlink()


def start_asgi(install, app, *options):
    port = find_free_port()
    process = install.start_process("-m", "uvicorn", app, "--port", port, "--no-access-log", *options)
    wait_until(lambda: f"running on http://127.0.0.1:{port}" in install.output())
    return port, process.pid


def start_upstream(install):
    return f"http://127.0.0.1:{start_asgi(install, 'benchmarks.upstream:app', '--lifespan', 'off')[0]}"


def build_org_file(install, slug, tools=("up.*",), **sections):
    """Return an organization file whose one member may call `tools` of the upstream."""
    return {
        "org": slug,
        "servers": [{"code": "up", "url": f"{install.upstream}/mcp"}],
        "agents": [{"code": "reader", "tool_codes": list(tools), "expose_to_mcp": True}],
        "grants": [{"agent": "reader", "allowed_tool_codes": list(tools)}],
        "members": [{"email": "dev@example.com", "roles": ["admin", "reviewer"], "agents": ["reader"]}],
    } | sections


def create_target(install, web, name, file, tool="up_tool_7"):
    install.apply(file)
    return Target(name, install.port, web.pid, tool, install.token("dev", "mcp", file["org"]))
