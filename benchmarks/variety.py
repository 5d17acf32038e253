"""Other kinds of call compared with a plain read, each at a baseline size and at ten times that size."""

import json

from benchmarks.gateway_setup import build_org_file, create_gateway_install, create_target
from benchmarks.install_process import start_install_process
from benchmarks.load import compare_targets, create_call_workload

KEY_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}


def build_rules(count):
    """Return `count` rules that are all evaluated and never match."""
    return [
        {"name": f"Rule {n}", "tool_codes": ["up.*"], "when": f"args.key == 'forbidden-{n}'", "effect": "deny"}
        for n in range(count)
    ]


def build_many_agents_file(install, count):
    codes = [f"agent{number}" for number in range(count)]
    return build_org_file(
        install,
        f"agents{count}",
        agents=[
            {"code": code, "tool_codes": [f"up.tool_{n % 10}*"], "expose_to_mcp": True} for n, code in enumerate(codes)
        ],
        grants=[{"agent": code, "allowed_tool_codes": ["up.*"]} for code in codes],
        members=[{"email": "dev@example.com", "agents": codes[-10:]}],
    )


def build_http_app_file(install):
    tool = {"code": "up.echo", "endpoint": {"method": "GET", "path": "/echo"}, "side_effects": "read"}
    tool["input_schema_ref"] = "app://up/schemas/Key"
    (manifest := install.folder / "app.json").write_text(
        json.dumps({"spec": {"schemas": {"Key": KEY_SCHEMA}, "ai": {"tools": [tool]}}})
    )
    return build_org_file(
        install, "http", servers=[{"code": "up", "manifest": str(manifest), "address": install.upstream}]
    )


def main():
    with create_gateway_install() as install:
        web = install.start_web()
        auto_commit_file = build_org_file(install, "auto", tools=["up.*"])
        auto_commit_file["agents"][0]["commit_mode"] = "auto"
        auto_commit_file["tools"] = [{"code": "up.tool_7", "side_effects": "write"}]
        baseline = create_target(install, web, "A plain read", build_org_file(install, "plain"))
        oauth_target = create_target(install, web, "An OAuth token", build_org_file(install, "oauth"))
        with start_install_process(install.env["COUNTERSIGN_DATA_DIR"], install.env["DATABASE_URL"]) as call_remote:
            call_remote("seeding.bind_as_oauth", oauth_target.token, f"{install.url}/mcp")
        variants = [
            oauth_target,
            create_target(install, web, "An HTTP tool, with its JWT", build_http_app_file(install), "up_echo"),
            create_target(install, web, "A write under auto", auto_commit_file),
            *(
                create_target(install, web, f"{n} rules", build_org_file(install, f"r{n}", rules=build_rules(n)))
                for n in (200, 2000)
            ),
            *(
                create_target(install, web, f"{n} agents with globs", build_many_agents_file(install, n))
                for n in (200, 2000)
            ),
        ]
        compare_targets("Kinds of call, 1 client", [baseline, *variants], create_call_workload())
        for size in (100_000, 1_000_000):
            compare_targets(f"Arguments of {size:,} bytes", [baseline], create_call_workload(size), rounds=3)
