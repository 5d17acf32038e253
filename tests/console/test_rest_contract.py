"""What holds for every REST route: unknown keys are refused, and `If-Match` is honoured."""

import json
from functools import partial
from uuid import UUID

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from calls.models import Call
from harness.clients import create_rest_client
from harness.concurrency import run_concurrently
from harness.routes import filter_member_routes, iterate_api_routes
from runs.models import Run
from tests.schedules.test_scheduler import BRIEFING
from tests.support.mcp_servers import Upstream, make_host_operator
from tests.support.showcase import EVERY_ROLE, Showcase

REPLY = {
    "agent": "helpdesk.assistant",
    "tool": "helpdesk.reply_to_ticket",
    "arguments": {"ticket_id": 1, "body": "Helo"},
}
CORRECTED = {"arguments": {"ticket_id": 1, "body": "Hello"}}
# By the end of a route's pattern, where the body generated from its schema does not pass validation.
EXPORT = {"code": "export", "schedule": "0 2 * * *"}
VALID_BODIES = {
    "/external-schedules": EXPORT,
    "/external-schedules/<code>": EXPORT,
    "/external-schedules/<code>/reconcile": {"keep": "scheduler"},
    "/approvals": {"verdict": "approve", "ids": [str(UUID(int=1))]},
    "/policy-proposals": {"call_id": str(UUID(int=1))},
    "/snooze": {"until": None},
    "/standing-agents": BRIEFING,
    "/standing-agents/<code>": BRIEFING,
    "/standing-agents/<code>/reconcile": {"keep": "declared"},
    "/file-mismatches/<int:pk>/reconcile": {"keep": "file"},
}


def test_idempotency_key_with_other_arguments_or_another_tool_is_refused(acme):
    post = partial(acme.api("support").post, "calls", headers={"Idempotency-Key": "reply-1"})
    refund = {"tool": "helpdesk.refund_order", "arguments": {"ticket_id": 1, "amount": 5}}
    first = post(json=REPLY)

    statuses = [post(json=REPLY | change).status_code for change in (CORRECTED, refund)]

    assert statuses == [422, 422]
    assert post(json=REPLY).json()["id"] == first.json()["id"] == str(Call.objects.get().pk)


def test_idempotency_keys_of_different_members_are_independent(acme):
    acme.api("admin").put("members/member@example.com/roles/support?server=helpdesk").raise_for_status()
    headers = {"Idempotency-Key": "reply-1"}
    acme.api("support").post("calls", json=REPLY, headers=headers)

    assert acme.api("member").post("calls", json=REPLY | CORRECTED, headers=headers).status_code == 202


def test_approve_with_arguments_is_refused_and_the_call_stays_held(acme):
    call_id = acme.api("support").post("calls", json=REPLY).json()["id"]

    response = acme.api("reviewer").post(f"approvals/{call_id}/approve", json=CORRECTED)

    assert (response.status_code, Call.objects.get().state) == (422, "held")


@pytest.mark.parametrize("sent", ["json", "data", "params"])
def test_run_now_with_an_unknown_key_starts_no_run(acme, sent):
    acme.apply(standing_agents=[BRIEFING])
    post = partial(acme.api("operator").post, "standing-agents/briefing/runs")

    response = post(**{sent: {"dry_run": True}})

    assert (response.status_code, Run.objects.filter(dry=False).count()) == (422, 0)
    assert "dry_run" in response.text
    assert post(json={}).status_code == 201


def test_misspelled_multipart_field_applies_nothing(acme):
    file = json.dumps(acme.file | {"name": "Renamed"}).encode()

    response = acme.api("admin").post("apply", files={"file": ("acme.yaml", file)}, data={"dryrun": "true"})

    assert (response.status_code, acme.row.name) == (422, "Acme")


def test_every_route_refuses_unknown_query_and_body_keys(acme):
    acme.apply(members=[{"email": "admin@example.com", "roles": EVERY_ROLE}])
    client, accepting = Client(headers={"Authorization": f"Bearer {acme.token('admin', 'api')}"}), []
    for route in filter_member_routes(set(iterate_api_routes())):
        path = route.path("helpdesk.assistant" if route.pattern.startswith("/api/v1/agents/") else None)
        body = json.loads(route.body) if (route.body or "").startswith("{") else {}
        body = next((valid for suffix, valid in VALID_BODIES.items() if route.pattern.endswith(suffix)), body)
        if route.pattern.endswith(("/publish", "/apply")):
            response = client.post(path, {"file": SimpleUploadedFile("file.yaml", b"{}"), "misspelled": 1})
            assert (response.status_code, "form.misspelled" in response.text) == (422, True)
            continue
        query = "cron=@daily&misspelled=1" if path.endswith("/explain") else "misspelled=1"
        requests = {f"{path}?{query}": "" if route.method == "GET" else json.dumps(body)}
        if route.method != "GET":
            requests[path] = json.dumps(body | {"misspelled": 1})
        for url, content in requests.items():
            response = client.generic(route.method, url, content, "application/json")
            if response.status_code != 422 or "misspelled" not in response.text:
                accepting.append(f"{route.method} {url}: {response.text[:150]}")

    assert not accepting, "\n".join(accepting)


def test_every_put_and_patch_honours_if_match(acme, provider):
    with Upstream() as crm:
        Showcase(acme, crm, provider, str).fill()
        api, agent, standing = acme.api("admin"), "agents/helpdesk.assistant", "standing-agents/briefing"
        api.put(f"{agent}/opt-in", json={}).raise_for_status()
        rule, finding, connection, permission = (
            api.get(name).json()["items"][0] for name in ("rules", "findings", "connections", "permissions")
        )
        policy = {"name": "Notes", "tool_codes": ["crm.add_note"], "when": "args.note == 'Seen'"}
        policy_path = f"auto-approvals/{api.post('auto-approvals', json=policy).json()['id']}"
        rule_path, finding_path = f"rules/{rule['id']}", f"findings/{finding['id']}"
        grant = {"allowed_tool_codes": ["helpdesk.list_tickets"]}
        # Method, path, the path whose ETag applies if it is another, and body.
        cases = [
            ("PUT", "external-schedules/export", None, EXPORT),
            ("PATCH", "organization", None, {"name": "Renamed"}),
            ("PUT", "members/member@example.com/roles/auditor", "members/member@example.com", None),
            ("PATCH", agent, None, {"name": "Renamed"}),
            ("PUT", f"{standing}", None, BRIEFING | {"name": "Renamed"}),
            ("PATCH", f"{standing}/schedule", standing, {"cron": "1 1 * * *"}),
            ("PUT", f"{agent}/opt-in", None, grant),
            ("PUT", f"{agent}/grant", agent, grant),
            ("PUT", f"{agent}/stop", agent, {"stopped": True}),
            ("PUT", "stop", None, {"stopped": True}),
            ("PUT", rule_path, None, rule["definition"] | {"name": "Renamed"}),
            ("PATCH", rule_path, None, {"active": True}),
            ("PUT", policy_path, None, policy | {"sample_percent": 10}),
            ("PATCH", policy_path, None, {"active": False}),
            ("PATCH", "servers/crm", None, {"timeout_seconds": 11}),
            ("PATCH", "servers/crm/profile", None, {"accepted": ""}),
            ("PATCH", "tools/crm.add_note", None, {"side_effects": "destructive"}),
            ("PATCH", f"permissions/{permission['code']}", None, {"added_roles": ["auditor"]}),
            ("PUT", "credentials/calendar", None, {"token": "pasted"}),
            ("PATCH", f"connections/{connection['id']}", None, {"approves_in_client": False}),
            ("PATCH", "bindings/scripted", None, {"max_output_tokens": 999}),
            ("PUT", f"{finding_path}/owner", finding_path, {"owner": "admin@example.com"}),
            ("PATCH", "channels/approvers", None, {"active": False}),
            ("PUT", "escalation", None, {"after": "4h", "role": "admin"}),
            ("PATCH", "me/notifications", None, {"frequency": "digest"}),
            ("PATCH", "slack", None, {}),
        ]
        for method, path, resource, body in cases:
            send = partial(api.request, method, path, json=body)
            assert send(headers={"If-Match": '"outdated"'}).status_code == 412, path
            response = send(headers={"If-Match": api.get(resource or path).headers["ETag"]})
            if "confirmation_required" in response.text:
                confirmation = {"Countersign-Confirm": response.json()["error"]["digest"]}
                response = send(headers={"If-Match": response.request.headers["If-Match"]} | confirmation)
            assert response.status_code == 200, (path, response.text)

    # The bulk route has no single version to compare.
    bulk = api.patch("tools", json={"codes": ["crm.search"]}, headers={"If-Match": api.get("tools").headers["ETag"]})
    assert bulk.status_code == 412
    assert len(cases) + 1 == sum(route.method in ("PUT", "PATCH") for route in set(iterate_api_routes()))


@pytest.mark.parametrize(
    ("method", "suffix", "body"),
    [
        ("PATCH", "/schedule", {"cron": "3 3 * * *"}),
        ("POST", "/reconcile", {"keep": "scheduler"}),
        ("DELETE", "", None),
    ],
)
def test_request_with_an_outdated_etag_keeps_the_newer_change(acme, method, suffix, body):
    make_host_operator(acme)
    acme.apply(standing_agents=[BRIEFING])
    api, path = acme.api("admin"), "standing-agents/briefing"
    etag = api.get(path).headers.get("ETag", '"missing"')
    newer = acme.api("operator").patch(f"{path}/schedule", json={"cron": "2 2 * * *"}).json()

    response = api.request(method, path + suffix, json=body, headers={"If-Match": etag})

    assert (response.status_code, api.get(path).json()) == (412, newer)


def test_if_match_takes_a_wildcard_and_a_list(acme):
    api = acme.api("admin")
    values = ["*", f'"other", {api.get("organization").headers["ETag"]}', "unquoted"]

    responses = [api.patch("organization", json={"name": "Acme"}, headers={"If-Match": value}) for value in values]

    assert [response.status_code for response in responses] == [200, 200, 412]


@pytest.mark.both_databases
def test_one_of_concurrent_requests_with_the_same_etag_succeeds(acme):
    headers = {"If-Match": acme.api("admin").get("organization").headers["ETag"]}
    clients = {f"Name {index}": create_rest_client(acme.site, acme.token("admin", "api")) for index in range(4)}

    responses = run_concurrently(
        *(partial(api.patch, "organization", json={"name": name}, headers=headers) for name, api in clients.items())
    )

    assert sorted(response.status_code for response in responses) == [200, 412, 412, 412]
    assert [response.json()["name"] for response in responses if response.is_success] == [acme.row.name]
