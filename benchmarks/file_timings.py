"""Generated files, and the operations on them that benchmarks/files.py times."""

import json
import time
import tracemalloc
from dataclasses import replace

from django.conf import settings

from accounts.models import Member
from benchmarks.page_requests import get_clients, time_request
from benchmarks.seeding import SCHEMA, SIZES, seed_organization
from core.event_loop import run_coroutine
from policies.models import Rule
from provisioning.apply import apply_file
from provisioning.export import export_organization
from provisioning.importers.sources import DiskSource
from provisioning.publications import Publisher
from provisioning.publish import publish_file

TOOLS, MEMBERS, AGENTS, CALLS, RUNS = 100, 100, 20, 5000, 1000  # baseline sizes
UNREACHABLE_URL = "http://127.0.0.1:9"
DOWNLOADS = ["/exports/calls.csv", "/exports/writes.csv", "/exports/audit-log.csv", "/runs/runs.jsonl"]


def build_manifest(name, count):
    tool = {"description": "Does one thing.", "side_effects": "write"}
    tools = [
        tool
        | {"code": f"{name}.tool_{n}", "input_schema_ref": f"app://{name}/schemas/In{n}"}
        | {"endpoint": {"method": "POST", "path": f"/{n}"}}
        for n in range(count)
    ]
    schemas = {f"In{n}": SCHEMA for n in range(count)}
    return {"metadata": {"name": name}, "spec": {"schemas": schemas, "ai": {"tools": tools}}}


def build_openapi(count):
    def build_operation(n):
        body = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/In{n}"}}}}
        return {"post": {"operationId": f"do{n}", "requestBody": body, "responses": {"200": {"description": "Done"}}}}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Stock", "version": "1"},
        "paths": {f"/things/{n}": build_operation(n) for n in range(count)},
        "components": {"schemas": {f"In{n}": SCHEMA for n in range(count)}},
    }


def build_org_file(scale):
    """Each agent has five tools, a grant, a rule and a standing agent."""
    agents = {f"a{n}": [f"app.tool_{5 * n + step}" for step in range(5)] for n in range(AGENTS * scale)}
    members = [{"email": f"p{n}@example.com", "agents": [f"a{n % len(agents)}"]} for n in range(MEMBERS * scale)]
    return {
        "org": "initech",
        "name": "Initech",
        "servers": [{"code": "app", "address": UNREACHABLE_URL, "manifest": build_manifest("app", TOOLS * scale)}],
        "agents": [
            {"code": code, "name": code, "tool_codes": tools, "expose_to_workflow": True}
            for code, tools in agents.items()
        ],
        "grants": [{"agent": code, "allowed_tool_codes": tools} for code, tools in agents.items()],
        "members": [{"email": "owner@example.com", "roles": ["admin"]}, *members],
        "service_accounts": [{"name": "nightly", "agents": list(agents)}],
        "rules": [
            {"name": code, "tool_codes": tools, "when": "args.amount > 100", "effect": "deny"}
            for code, tools in agents.items()
        ],
        "standing_agents": [
            {"code": f"daily-{code}", "name": code, "agent": code, "run_as": "nightly", "schedule": "0 7 * * *"}
            | {"timezone": "UTC", "required_tools": tools[:1], "steps": [{"tool": tools[0], "arguments": {}}]}
            for code, tools in agents.items()
        ],
    }


def measure_files(scale):
    """Return the measurements by label, at `scale` times the baseline sizes."""
    measurements, directory = {}, settings.DATA_DIR

    def record_cpu_time(label, operation):
        started = time.process_time()
        operation()
        measurements[f"ms, {label}"] = (time.process_time() - started) * 1000

    files = {
        "org": build_org_file(scale),
        "manifest": build_manifest("desk", TOOLS * scale),
        "openapi": build_openapi(TOOLS * scale),
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content, indent=1))

    def apply_org_file(**options):
        apply_file(directory / "org.json", **options)

    def publish_document(name):
        publish_file(Publisher("initech"), DiskSource(directory), f"{name}.json", address=UNREACHABLE_URL)

    apply_org_file(dry_run=True)  # warms up lazy imports
    record_cpu_time("apply an organization's file", apply_org_file)
    record_cpu_time("apply it again", apply_org_file)
    org = Member.objects.get(name="owner@example.com").org
    record_cpu_time("export the organization", lambda: export_organization(org))
    Rule.objects.update(when="args.amount > 5", overridden=True)
    record_cpu_time("apply it over rules that a person changed", apply_org_file)
    time_request("owner", "/publish/mismatches/")
    record_cpu_time("the page that reconciles them", lambda: time_request("owner", "/publish/mismatches/"))
    record_cpu_time("publish a manifest", lambda: publish_document("manifest"))
    record_cpu_time("publish an OpenAPI document", lambda: publish_document("openapi"))

    seed_organization(replace(SIZES["small"], calls=CALLS * scale, runs=RUNS * scale))
    for path in DOWNLOADS:
        record_cpu_time(path, lambda path=path: download_export(path))
        tracemalloc.start()
        download_export(path)
        measurements[f"MiB at most, {path}"] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    return measurements


def download_export(path):
    async def consume_response(response):
        async for _ in response.streaming_content:
            pass

    run_coroutine(consume_response(get_clients("admin")[0].get(path)))
