import pytest
from pydantic import BaseModel

from calls.models import Call
from harness.servers import find_free_port
from runs.model_queries import request_structured_output
from tests.runs.support import GET, LIST, REPLY, advance_and_reload, approve_held_calls, execute_run, update_test_agent
from tests.support.errors import raises_error
from tests.support.provider import (
    KEY,
    PROVIDERS,
    Turn,
    script_error,
    script_structured_output,
    script_text,
    script_tool_calls,
)

HELLO = script_tool_calls("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_model_reads_waits_for_its_write_and_resumes_with_the_result(acme, helpdesk, provider, kind):
    provider.bind(acme, kind)
    update_test_agent(acme, system_prompt="Be brief.", temperature=0.25, model="scripted-2")
    provider.script(script_tool_calls("helpdesk_list_tickets"), HELLO, script_text("Replied."))

    run = execute_run(acme, [LIST, REPLY])
    assert (run.status, len(provider.requests), helpdesk.tickets[0].replies) == ("waiting", 2, [])
    assert advance_and_reload(run).status == "waiting"
    approve_held_calls(acme)
    run = advance_and_reload(run)

    assert (run.status, run.output, run.called_tools) == ("ok", "Replied.", [LIST, REPLY])
    assert (run.requests, run.input_tokens, run.output_tokens, len(helpdesk.tickets[0].replies)) == (3, 300, 60, 1)
    first, second, third = provider.requests
    assert (first.body["model"], first.body["temperature"], first.output_limit) == ("scripted-2", 0.25, 8192)
    assert first.headers.get("x-api-key") == KEY or first.headers["authorization"] == f"Bearer {KEY}"
    assert "Be brief." in first.text and "Brief me." in first.text
    assert "Late parcel" in second.text
    assert '\\"replies\\":1' in third.text


@pytest.mark.parametrize("kind", PROVIDERS)
def test_the_model_is_told_the_reviewers_reason(acme, provider, kind):
    provider.bind(acme, kind)
    provider.script(HELLO, script_text("It was turned down."))
    run = execute_run(acme, [REPLY])

    acme.api("reviewer").post(f"approvals/{Call.objects.get().pk}/reject", json={"reason": "Too curt"})
    run = advance_and_reload(run)

    assert "Too curt" in provider.requests[-1].text
    assert (run.status, run.called_tools, run.unreachable) == ("failed", [], False)
    assert run.reason.startswith("No call succeeded")


def test_with_on_hold_continue_it_queues_its_writes_and_is_credited_when_they_run(acme, helpdesk, provider):
    provider.bind(acme)
    drafts = [("helpdesk_reply_to_ticket", {"ticket_id": 1, "body": f"Draft {n}"}) for n in range(3)]
    provider.script(Turn(calls=drafts), script_text("Drafted three."))

    run = execute_run(acme, [REPLY], on_hold="continue")
    assert (run.status, run.called_tools, Call.objects.filter(state="held").count()) == ("ok", [], 3)
    assert provider.requests[-1].text.count("has not run yet") == 3

    approve_held_calls(acme)
    assert (advance_and_reload(run).called_tools, len(helpdesk.tickets[0].replies), len(provider.requests)) == (
        [REPLY],
        3,
        2,
    )


def test_the_same_write_twice_in_one_message_runs_once(acme, helpdesk, provider):
    provider.bind(acme)
    provider.script(Turn(calls=HELLO.calls * 2), script_text("Done."))
    run = execute_run(acme, [REPLY])

    approve_held_calls(acme)

    assert (advance_and_reload(run).status, Call.objects.count(), len(helpdesk.tickets[0].replies)) == ("ok", 1, 1)


def test_confident_text_without_a_call_is_not_ok(acme, provider):
    provider.bind(acme)
    provider.script(script_text("All tickets are in hand."))

    run = execute_run(acme)

    assert (run.status, run.called_tools, run.output) == ("no_tool_calls", [], "All tickets are in hand.")


def test_a_tool_that_the_agent_holds_and_the_run_did_not_declare_is_refused_at_the_door(acme, provider):
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_get_ticket", ticket_id=1), script_text("I could not."))

    run = execute_run(acme)

    call = Call.objects.get()
    assert (call.tool, call.state, call.gate, run.status) == (GET, "refused", "declared", "failed")
    assert "Late parcel" not in provider.requests[-1].text


def test_broken_arguments_and_invented_tools_go_back_to_the_model(acme, provider):
    provider.bind(acme)
    broken = Turn(
        calls=[("helpdesk_list_tickets", '{"status": '), ("made\0up", {}), ("helpdesk_list_tickets", {"x": 1})]
    )
    provider.script(broken, script_tool_calls("helpdesk_list_tickets"), script_text("One\0 ticket."))

    run = execute_run(acme)

    request_text = provider.requests[1].text
    assert "not a JSON object" in request_text and "There is no tool" in request_text and "do not fit" in request_text
    assert (run.status, run.called_tools) == ("ok", [LIST])


def test_a_dry_run_performs_reads_and_only_records_writes(acme, provider):
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), HELLO, script_text("Done."))

    run = execute_run(acme, [LIST, REPLY], dry=True)

    assert (run.status, [call.tool for call in Call.objects.all()]) == ("ok", [LIST])


def test_a_prompt_is_shown_the_last_outputs_of_its_own_good_runs(acme, provider):
    provider.bind(acme)
    for output, values in [("Mon", {}), ("Tue", {}), ("Wed", {}), ("Dry", {"dry": True}), ("Other", {"who": "admin"})]:
        provider.script(script_tool_calls("helpdesk_list_tickets"), script_text(f"[{output}]"))
        execute_run(acme, **values)

    execute_run(acme, history=2)

    request_text = provider.requests[-1].text
    assert request_text.index("[Tue]") < request_text.index("[Wed]") < request_text.index("Brief me.")
    assert not any(output in request_text for output in ("[Mon]", "[Dry]", "[Other]"))


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_provider_error_fails_the_run_with_that_reason_after_bounded_retries(acme, provider, kind):
    provider.bind(acme, kind)
    no_credit = script_error(402, "billing_error") if kind == "anthropic" else script_error(429, "insufficient_quota")
    for error_response, expected_text in [
        (script_error(503), "is down: HTTP 503, “Something broke.”"),
        (no_credit, "is out of quota"),
        (
            script_error(401, "authentication_error", f"{KEY} is wrong"),
            "did not accept the key: HTTP 401, “(secret) is wrong",
        ),
    ]:
        provider.requests.clear()
        provider.script(error_response)
        run = execute_run(acme)
        assert (run.status, expected_text in run.reason) == ("failed", True), run.reason
        assert 1 <= len(provider.requests) <= 4

    provider.script(script_error(500), script_tool_calls("helpdesk_list_tickets"), script_text("Recovered."))
    assert execute_run(acme).status == "ok"


@pytest.mark.parametrize("kind", PROVIDERS)
def test_an_answer_past_the_limit_fails_the_run_with_the_number(acme, provider, kind, settings):
    settings.MAX_RESULT_BYTES = 5000
    provider.bind(acme, kind)
    provider.script(script_text("a" * 5000))

    run = execute_run(acme)

    assert run.status == "failed"
    assert "gave an answer that cannot be used: its result is over the limit of 5,000 bytes" in run.reason


def test_without_a_binding_the_run_is_refused(acme, provider):
    assert "No default model is set up" in execute_run(acme).reason

    provider.bind(acme)
    update_test_agent(acme, provider_binding="elsewhere")
    run = execute_run(acme)

    assert (run.status, provider.requests) == ("refused", [])
    assert "no provider binding elsewhere" in run.reason


def test_the_hosts_own_provider_settings_never_reach_an_organizations_address(acme, provider, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "of-the-host")
    provider.bind(acme, key="")
    provider.script(script_text("Hello."))

    execute_run(acme)

    assert "of-the-host" not in str(provider.requests[0].headers)


class Draft(BaseModel):
    cron: str


@pytest.mark.parametrize("kind", PROVIDERS)
def test_one_structured_answer(acme, provider, kind):
    provider.bind(acme, kind)
    provider.script(script_structured_output({"cron": "0 9 * * *"}))
    assert request_structured_output(acme.row.pk, "Draft it.", "Every morning", Draft) == Draft(cron="0 9 * * *")

    provider.script(script_structured_output({"other": 1}))
    with raises_error("model_request_failed", match="an answer that cannot be used"):
        request_structured_output(acme.row.pk, "Draft it.", "Every morning", Draft)


def test_a_provider_that_is_not_listening_is_named(acme, provider):
    provider.bind(acme, address=f"http://127.0.0.1:{find_free_port()}/v1")

    with raises_error("model_request_failed", match=r"scripted \(scripted-1\) cannot be reached"):
        request_structured_output(acme.row.pk, "Draft it.", "Every morning", Draft)
