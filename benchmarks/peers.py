"""Other gateways, each in an environment of its own under PEERS. They need Python 3.12, which PEER_PYTHON names."""

import json
import os
import secrets
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx2

from benchmarks.load import ROUNDS, Target
from harness.concurrency import wait_until
from harness.install import is_responding
from harness.servers import find_free_port

PEERS_DIRECTORY = Path(os.environ.get("PEERS", Path(tempfile.gettempdir(), "countersign-peers")))

# These settings favour ContextForge: it records no call, and caches permissions for minutes.
CONTEXT_FORGE_SETTINGS = """
AUTH_REQUIRED=true SSRF_ALLOW_LOCALHOST=true RATE_LIMITING_ENABLED=false OTEL_ENABLE_OBSERVABILITY=false
MCPGATEWAY_CATALOG_AUTO_HEALTH_CHECK=false USE_STATEFUL_SESSIONS=true JSON_RESPONSE_ENABLED=true
MCP_CLIENT_CONNECT_MODE=legacy CACHE_TYPE=memory LOG_LEVEL=ERROR DISABLE_ACCESS_LOG=true DB_POOL_CLASS=queue
DB_POOL_SIZE=50 DB_POOL_PRE_PING=false AUTH_CACHE_USER_TTL=300 AUTH_CACHE_TEAM_TTL=300 AUTH_CACHE_ROLE_TTL=300
AUTH_CACHE_TEAMS_TTL=300 AUTH_CACHE_REVOCATION_TTL=120 REGISTRY_CACHE_TOOLS_TTL=300 TOOL_LOOKUP_CACHE_TTL_SECONDS=300
COMPRESSION_ENABLED=false DB_METRICS_RECORDING_ENABLED=false TOKEN_USAGE_LOGGING_ENABLED=false
PERFORMANCE_TRACKING_ENABLED=false METRICS_AGGREGATION_ENABLED=false MCPGATEWAY_A2A_ENABLED=false LLMCHAT_ENABLED=false
MCPGATEWAY_CATALOG_ENABLED=false MCP_LIST_PAGE_SIZE=1000
"""
CONTEXT_FORGE_SECRETS = (
    "JWT_SECRET_KEY AUTH_ENCRYPTION_SECRET BASIC_AUTH_PASSWORD PLATFORM_ADMIN_PASSWORD DEFAULT_USER_PASSWORD"
)
LITELLM_LOCAL = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"


def install_peer(name, requirement):
    directory = PEERS_DIRECTORY / name
    if not directory.exists():
        print(f"Installing {requirement} in {directory}")
        subprocess.run([os.environ.get("PEER_PYTHON", "python3.12"), "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", requirement], check=True)
    return directory / "bin"


def start_peer(install, command, env, health):
    """Start a peer. Return its port, its process and the seconds until `health` responded."""
    port, started = find_free_port(), time.perf_counter()
    with install.log.open("a") as log:
        arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(arguments, cwd=install.folder, env=env, stdout=log, stderr=log)
    install.processes.append(process)
    wait_until(lambda: is_responding(f"http://127.0.0.1:{port}{health}"), 180)
    return port, process, time.perf_counter() - started


def start_context_forge(install, database_url):
    """Return the targets for all tools and for six tools, and the median seconds of a start and of a sync."""
    directory = install_peer("contextforge", "mcp-contextforge-gateway[postgres,redis]==1.1.0")
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(install.folder),
        **dict(pair.split("=") for pair in CONTEXT_FORGE_SETTINGS.split()),
    }
    env |= {name: f"Aa1!{secrets.token_urlsafe(48)}" for name in CONTEXT_FORGE_SECRETS.split()}
    env["DATABASE_URL"] = database_url.replace("postgres://", "postgresql+psycopg://")
    command = [directory / "mcpgateway", "--workers", "1"]
    port, process, _ = start_peer(install, command, env, "/health")  # the first start creates its tables
    start_seconds = []
    for _ in range(ROUNDS):
        install.kill(process)
        port, process, seconds = start_peer(install, command, env, "/health")
        start_seconds.append(seconds)
    token_command = [
        directory / "python",
        "-m",
        "mcpgateway.utils.create_jwt_token",
        "--admin",
        "-u",
        "admin@example.com",
    ]
    token = subprocess.run(
        token_command, env=env, cwd=install.folder, check=True, capture_output=True, text=True
    ).stdout.split()[-1]
    headers = {"Authorization": f"Bearer {token}"}
    api = httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300, trust_env=False)
    upstream = {"name": "up", "url": f"{install.upstream}/mcp", "transport": "STREAMABLEHTTP"}
    sync_seconds, gateway = [], None
    for _ in range(ROUNDS):
        if gateway:
            api.delete(f"/gateways/{gateway['id']}").raise_for_status()
        started = time.perf_counter()
        gateway = api.post("/gateways", json=upstream).raise_for_status().json()
        sync_seconds.append(time.perf_counter() - started)
    tools = api.get("/tools", params={"limit": 0}).raise_for_status().json()

    def create_virtual_server(name, selected_tools):
        server = {"name": name, "associated_tools": [tool["id"] for tool in selected_tools]}
        return f"/servers/{api.post('/servers', json={'server': server}).raise_for_status().json()['id']}/mcp"

    all_tools_target = Target(
        "ContextForge, tuned", port, process.pid, tools[7]["name"], token, create_virtual_server("all", tools)
    )
    return (
        all_tools_target,
        replace(all_tools_target, path=create_virtual_server("six", tools[:6])),
        *map(statistics.median, (start_seconds, sync_seconds)),
    )


def start_litellm(install):
    """Return a LiteLLM target. It uses the master key and no database, so it checks less than the other gateways."""
    directory, key = install_peer("litellm", "litellm[proxy]==1.108.*"), f"sk-{secrets.token_hex(24)}"
    config = install.folder / "litellm.yaml"
    config.write_text(json.dumps({"mcp_servers": {"up": {"url": f"{install.upstream}/mcp", "transport": "http"}}}))
    env = {f"LITELLM_LOCAL_{name}": "true" for name in LITELLM_LOCAL.split()}
    env |= {"PATH": os.environ["PATH"], "LITELLM_MASTER_KEY": key, "LITELLM_TELEMETRY_DISABLED": "true"}
    port, process, _ = start_peer(install, [directory / "litellm", "--config", config], env, "/health/liveliness")
    return Target("LiteLLM", port, process.pid, "up-tool_7", key, "/mcp/")
