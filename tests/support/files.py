"""Small files to publish, and an app that records the requests it receives."""

import json
from contextlib import contextmanager
from io import StringIO
from types import SimpleNamespace

from django.core.management import call_command
from starlette.requests import Request
from starlette.responses import JSONResponse

from harness.servers import serve_asgi
from provisioning.importers.sources import DiskSource
from provisioning.publications import Publisher
from provisioning.publish import publish_file

UNREACHABLE_URL = "http://127.0.0.1:9"
BRIEFING = {
    "code": "briefing",
    "agent": "helpdesk.assistant",
    "run_as": "briefings",
    "schedule": "0 13 * * *",
    "required_tools": ["helpdesk/list_tickets"],
    "steps": [{"tool": "helpdesk/list_tickets"}],
}


def build_openapi(paths, version="3.0.3", **rest):
    return {"openapi": version, "info": {"title": "Pets"}, "paths": paths, **rest}


PETS = build_openapi({"/pets": {"get": {"operationId": "list"}, "post": {"operationId": "add"}}})


def build_manifest(*tools, name="shop", schemas=None, **ai):
    complete_tools = [{"endpoint": {"method": "POST", "path": "/orders"}, **tool} for tool in tools]
    return {"metadata": {"name": name}, "spec": {"schemas": schemas or {}, "ai": {"tools": complete_tools, **ai}}}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def publish_document(path, dry_run=False, **options):
    """Publish the file at `path` to acme, as the `publish` command does."""
    return publish_file(Publisher("acme", dry_run=dry_run), DiskSource(path.parent), path.name, **options)


def run_command(*args):
    """Run a management command and return its standard output."""
    output = StringIO()
    call_command(*map(str, args), stdout=output, stderr=StringIO())
    return output.getvalue()


def grant_to_member(org, *servers):
    """Add `servers` to `org`, and give `member` an agent that uses their tools without approval."""
    tools = [f"{server['code']}.*" for server in servers]
    org.apply(
        servers=[org.file["servers"][0], *servers],
        agents=[{"code": "direct", "tool_codes": tools, "commit_mode": "auto", "expose_to_mcp": True}],
        grants=[{"agent": "direct", "allowed_tool_codes": tools}],
        members=[
            {"email": "admin@example.com", "roles": ["admin"]},
            {"email": "member@example.com", "agents": ["direct"]},
        ],
    )
    return org.mcp("member")


@contextmanager
def create_recording_app(answer=None):
    recording = SimpleNamespace(requests=[])

    async def app(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            target = scope["raw_path"].decode() + (f"?{request.url.query}" if scope["query_string"] else "")
            body = (await request.body()).decode()
            recording.requests.append(
                SimpleNamespace(line=f"{request.method} {target}", headers=request.headers, body=body)
            )
            await JSONResponse(answer or {})(scope, receive, send)

    with serve_asgi(app) as recording.url:
        yield recording
