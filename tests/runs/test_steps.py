import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse

from calls.models import Call
from core.exceptions import UserFacingError
from harness.concurrency import wait_until
from runs.references import check_references, resolve_references
from tests.runs.support import GET, LIST, REPLY, advance_and_reload, approve_held_calls, build_step, execute_run
from tests.support.mcp_servers import Upstream, build_tool, create_raw_server
from tests.support.provider import script_text, script_tool_calls

FIRST = "{{ steps.1.tickets.0.id }}"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("{{ steps.1.a }}"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def test_a_step_uses_an_earlier_result_as_a_value_and_within_text(acme, helpdesk):
    handle_request = build_step(REPLY, ticket_id=FIRST, body="About {{steps.1.tickets.-1.subject}}, {{ name }}")
    run = execute_run(acme, [LIST, REPLY], steps=[build_step(LIST), handle_request])
    approve_held_calls(acme)

    run = advance_and_reload(run)

    assert helpdesk.tickets[0].replies[0]["body"] == "About Late parcel, {{ name }}"
    assert (run.status, run.called_tools, run.output) == ("ok", [LIST, REPLY], '{"ticket_id":1,"replies":1}')


def test_with_on_hold_continue_it_waits_only_for_a_write_whose_result_it_needs(acme):
    steps = [
        build_step(REPLY, ticket_id=1, body="A"),
        build_step(REPLY, ticket_id=1, body="B"),
        build_step(GET, ticket_id="{{ steps.2.ticket_id }}"),
    ]
    run = execute_run(acme, [GET, REPLY], steps=steps, on_hold="continue")
    assert (run.status, Call.objects.filter(state="held").count()) == ("waiting", 2)

    acme.api("reviewer").post(f"approvals/{Call.objects.earliest('id').pk}/reject", json={"reason": "No"})
    assert advance_and_reload(run).status == "waiting"
    approve_held_calls(acme)

    assert advance_and_reload(run).status == "ok"


def test_a_dry_run_skips_what_it_cannot_know_and_fails_on_a_wrong_field(acme):
    def dry_run_steps(*steps):
        run = execute_run(acme, [LIST, GET, REPLY], steps=list(steps), dry=True)
        return run.status, [entry.state for entry in run.entries.all()], run.reason

    after_write = build_step(GET, ticket_id="{{ steps.1.ticket_id }}")
    assert dry_run_steps(build_step(REPLY, ticket_id=1, body="A"), after_write) == ("ok", ["recorded", "skipped"], "")
    assert dry_run_steps(build_step(LIST, status="closed"), build_step(GET, ticket_id=FIRST)) == (
        "ok",
        ["succeeded", "skipped"],
        "",
    )
    assert dry_run_steps(build_step(LIST), after_write)[::2] == (
        "failed",
        f"Step 2, {GET}, was not sent: steps.1 has no field ticket_id.",
    )


def test_a_real_run_fails_on_an_item_that_is_not_there(acme):
    run = execute_run(acme, [LIST, GET], steps=[build_step(LIST, status="closed"), build_step(GET, ticket_id=FIRST)])

    assert (run.status, run.unreachable) == ("failed", False)
    assert "steps.1.tickets is a list of 0, so it has no item 0" in run.reason


@pytest.mark.unit
@pytest.mark.parametrize(
    "text",
    ["{{ steps.0.id }}", "{{ steps.2 }}", "{{ steps.9.id }}", "{{ steps[1].id }}", "{{ step.1 }}", "{{ steps.1.id"],
)
def test_a_reference_that_could_never_work_is_refused_with_its_step(text):
    with pytest.raises(UserFacingError, match=r"^Step 2: \{\{ step") as raised:
        check_references([build_step(LIST), build_step(GET, nested=[{"id": text}])])
    assert raised.value.code in ("step_reference_malformed", "step_reference_not_earlier")


@given(JSON)
def test_a_result_is_passed_on_whole_and_never_read_as_a_reference(value):
    arguments = {"x": ["{{ steps.1.a }}"]}
    check_references([build_step(LIST), build_step(GET, **arguments)])

    assert resolve_references(arguments, {1: {"a": value}}) == {"x": [value]}


def test_a_server_that_is_only_unreachable_is_told_from_a_tool_that_is_gone(acme, provider):
    provider.bind(acme)
    with Upstream([build_tool("search", "read")]) as crm:
        acme.apply(**crm.sections("crm"))

        def call_both_tools():
            provider.script(script_tool_calls("crm_search"), script_text("Done."))
            values_by_name = {"who": "member", "agent": acme.file["agents"][0]["code"]}
            runs = (
                execute_run(acme, ["crm.search"], **values_by_name),
                execute_run(acme, ["crm.search"], steps=[build_step("crm.search")], **values_by_name),
            )
            return {(run.status, run.unreachable, "could not reach its server" in run.reason) for run in runs}

        crm.stop()
        assert call_both_tools() == {("failed", True, True)}
        crm.start()
        wait_until(lambda: call_both_tools() == {("ok", False, False)})
        acme.api("admin").patch("servers/crm", json={"active": False})
        assert call_both_tools() == {("refused", False, False)}


@pytest.mark.parametrize("code", [-32602, -32603, None], ids=["refused", "broke", "malformed"])
def test_a_servers_words_are_in_the_transcript_and_in_no_reason(acme, code):
    def handle_request(request):
        payload = {"error": {"code": code, "message": "Dana earns 90k"}} if code else {"result": {"content": "90k"}}
        return JSONResponse({"jsonrpc": "2.0", "id": request["id"], **payload})

    with Upstream([build_tool("search", "read")]) as crm:
        acme.apply(**crm.sections("crm"))
        crm.in_front = create_raw_server(handle_request)
        run = execute_run(acme, ["crm.search"], who="member", agent="crm.assistant", steps=[build_step("crm.search")])

    assert ("90k" in acme.api("member").get(f"runs/{run.pk}/transcript").text) == bool(code)
    rendered = [acme.api("admin").get(route).text for route in (f"runs/{run.pk}", "runs.jsonl", "calls")]
    assert [("failed" in item, "90k" in item) for item in rendered] == [(True, False)] * 3


def test_a_reviewers_reason_is_not_the_runs(acme):
    run = execute_run(acme, [REPLY], who="support", steps=[build_step(REPLY, ticket_id=1, body="Dana earns 90k")])
    acme.api("reviewer").post(f"approvals/{Call.objects.get().pk}/reject", json={"reason": "90k is private."})

    assert advance_and_reload(run).reason == f"Step 1, {REPLY}, was rejected: A reviewer said no."
    assert "90k is private." in acme.api("support").get(f"runs/{run.pk}/transcript").text
