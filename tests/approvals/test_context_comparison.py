"""`review_context` with `compare`: a call is sent only while its context equals what its approvers were shown."""

import json
from types import SimpleNamespace

import pytest
from django.db import connection
from starlette.responses import Response

from calls.models import Call
from gateway.context_readings import render_context_change
from gateway.models import ContextReading
from tests.support.dispatch import dispatch_approved_calls
from tests.support.mcp_servers import Upstream, build_text_response, build_tool

CONTEXT = {"tool": "docs.read", "arguments": {"name": "name"}, "compare": True}


@pytest.fixture
def docs(acme):
    """A server with one document, and a held call that overwrites it."""
    with Upstream([build_tool("read", "read"), build_tool("write")]) as upstream:
        sections = upstream.sections("docs")
        sections["members"].append({"email": "second@example.com", "roles": ["reviewer"]})
        acme.apply(**sections, tools=[{"code": "docs.write", "review_context": CONTEXT}])

        def set_text(text, **fields):
            upstream.answers["read"] = build_text_response(text, **fields)

        def request_write():
            acme.mcp("member").call("docs_write", name="rates", text="new")
            return Call.objects.get(tool="docs.write")

        def list_writes():
            return [call.arguments for call in upstream.calls if call.name == "write"]

        set_text("rate = 0.02")
        yield SimpleNamespace(
            upstream=upstream, set_text=set_text, request_write=request_write, list_writes=list_writes
        )


def show_context(acme, call, who="reviewer"):
    acme.api(who).get(f"approvals/{call.pk}/context").raise_for_status()


def approve_and_dispatch(acme, call, who="reviewer"):
    acme.api(who).post(f"approvals/{call.pk}/approve", json={}).raise_for_status()
    dispatch_approved_calls(call)
    call.refresh_from_db()
    return call.state


def test_a_changed_context_holds_the_call_until_it_is_reviewed_again(acme, docs):
    call = docs.request_write()
    show_context(acme, call)
    with connection.cursor() as cursor:
        cursor.execute("SELECT text FROM gateway_contextreading")
        assert "rate =" not in cursor.fetchone()[0]
    docs.set_text("rate = 0.03")

    assert approve_and_dispatch(acme, call) == "held"
    assert "changed after the reviewer saw it" in call.reason
    assert approve_and_dispatch(acme, call) == "held"  # still without having seen the change
    assert docs.list_writes() == []

    show_context(acme, call)
    previous, difference = render_context_change(call)
    assert previous.text == "rate = 0.02" and "<ins>" in difference.html
    assert approve_and_dispatch(acme, call) == "succeeded"
    assert len(docs.list_writes()) == 1
    assert not ContextReading.objects.exists()


def test_an_approver_who_was_not_shown_the_context_does_not_release_the_call(acme, docs):
    call = docs.request_write()
    show_context(acme, call, "second")
    assert (approve_and_dispatch(acme, call), docs.list_writes()) == ("held", [])
    assert approve_and_dispatch(acme, call, "second") == "succeeded"


def test_seeing_a_change_after_approving_does_not_renew_the_approval(acme, docs):
    acme.apply(rules=[{"name": "Two people", "tool_codes": ["docs.write"], "effect": "hold", "quorum": 2}])
    call = docs.request_write()
    show_context(acme, call)
    approve_and_dispatch(acme, call)
    docs.set_text("rate = 0.03")
    show_context(acme, call)
    show_context(acme, call, "second")

    assert approve_and_dispatch(acme, call, "second") == "held"
    assert [decision.member.name for decision in call.decisions.filter(voided_at=None)] == ["second@example.com"]
    assert approve_and_dispatch(acme, call) == "succeeded"


def test_a_failed_read_holds_the_call(acme, docs):
    call = docs.request_write()
    show_context(acme, call)

    async def fail_reads(scope, receive, send):
        if dict(scope["headers"]).get(b"mcp-name") != b"read":
            return False
        await Response(status_code=503)(scope, receive, send)
        return True

    docs.upstream.in_front = fail_reads
    assert (approve_and_dispatch(acme, call), docs.list_writes()) == ("held", [])


@pytest.mark.parametrize(("is_created_meanwhile", "state"), [(False, "succeeded"), (True, "held")])
def test_a_missing_document_can_be_created_unless_someone_else_creates_it(acme, docs, is_created_meanwhile, state):
    docs.set_text("No such document", isError=True)
    call = docs.request_write()
    show_context(acme, call)
    if is_created_meanwhile:
        docs.set_text("No such document")
    assert approve_and_dispatch(acme, call) == state


@pytest.mark.parametrize(
    ("paths", "change", "state"),
    [(["rate"], {"read_at": 2}, "succeeded"), (["rate"], {"rate": 3}, "held"), (["raet"], {"rate": 3}, "held")],
)
def test_result_paths_select_what_is_compared(acme, docs, paths, change, state):
    acme.apply(tools=[{"code": "docs.write", "review_context": CONTEXT | {"compare": paths}}])
    document = {"rate": 2, "read_at": 1}
    docs.set_text(json.dumps(document))
    call = docs.request_write()
    show_context(acme, call)
    docs.set_text(json.dumps(document | change))
    assert approve_and_dispatch(acme, call) == state


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_tool_is_its_own_context_only_where_read_when_holds(acme, docs, dry_run):
    context = {"tool": "docs.write", "arguments": {"name": "name", "dry_run": {"value": dry_run}}}
    acme.apply(tools=[{"code": "docs.write", "review_context": context, "read_when": "args.dry_run == true"}])
    show_context(acme, docs.request_write())
    assert docs.list_writes() == ([{"name": "rates", "dry_run": True}] if dry_run else [])
