"""Responses that the provider refused, filtered or failed, and what the provider may retain."""

import pytest
from pydantic import BaseModel

from runs.model_queries import request_structured_output
from tests.runs.support import LIST, REPLY, execute_run, update_test_agent
from tests.support.errors import raises_error
from tests.support.provider import Turn, script_structured_output, script_text, script_tool_calls

WRITE = [("helpdesk_reply_to_ticket", {"ticket_id": 1, "body": "Hello"})]


class Answer(BaseModel):
    value: int


@pytest.mark.parametrize(
    ("kind", "stop_reason"),
    [
        ("anthropic", "refusal"),
        ("anthropic", "schema_enforcement_failed"),
        ("openai", "content_filter"),
        ("openai_compatible", "content_filter"),
    ],
)
def test_the_calls_of_a_refused_response_are_dropped_and_the_run_fails(acme, helpdesk, provider, kind, stop_reason):
    provider.bind(acme, kind)
    update_test_agent(acme, commit_mode="auto")
    provider.script(
        script_tool_calls("helpdesk_list_tickets"), Turn(calls=WRITE, stop_reason=stop_reason), script_text("Replied.")
    )

    run = execute_run(acme, [LIST, REPLY])

    assert (helpdesk.tickets[0].replies, run.status, run.called_tools) == ([], "failed", [LIST])
    assert stop_reason in run.reason
    assert (run.requests, run.output_tokens) == (2, 40)


def test_a_refused_structured_answer_is_not_used(acme, provider):
    provider.bind(acme, "anthropic")
    provider.script(Turn(calls=script_structured_output({"value": 1}).calls, stop_reason="refusal"))

    with raises_error("model_response_refused", match="refusal"):
        request_structured_output(acme.row.pk, "Count.", "One", Answer)


@pytest.mark.parametrize(("kind", "expected_store"), [("openai", False), ("openai_compatible", "omitted")])
def test_openai_is_told_to_store_no_request(acme, provider, kind, expected_store):
    provider.bind(acme, kind)
    provider.script(
        script_tool_calls("helpdesk_list_tickets"), script_text("Done."), script_structured_output({"value": 1})
    )

    execute_run(acme)
    request_structured_output(acme.row.pk, "Count.", "One", Answer)

    assert [request.body.get("store", "omitted") for request in provider.requests] == [expected_store] * 3
