"""Approval prompts in the client's own window."""

import asyncio

import pytest
from mcp import types
from mcp.shared.exceptions import MCPError

from accounts.models import Token
from approvals.models import Decision
from approvals.warnings import list_warnings
from calls.models import Call
from harness.bank import Bank, request_payment
from harness.clients import McpClient, get_state, get_text
from harness.organization import Org
from policies.snapshot import get_snapshot
from tests.support.dispatch import dispatch_approved_calls

TOOL, REPLY = "helpdesk_reply_to_ticket", {"ticket_id": 1, "body": "On its way."}
APPROVAL_RESPONSES = {"approval": types.ElicitResult(action="accept", content={"approve": True})}


class PromptResponder:
    """An elicitation callback that records each prompt and returns a fixed response."""

    def __init__(self, action="cancel", content=None, before_response=None):
        self.answer, self.before_response, self.prompts = (
            types.ElicitResult(action=action, content=content),
            before_response,
            [],
        )

    async def __call__(self, context, params):
        self.prompts.append(params)
        if self.before_response:
            await asyncio.to_thread(self.before_response, params)
        return self.answer


@pytest.fixture
def lead(acme):
    """A reviewer who also asks for writes, and who lets their connection approve."""
    member = {"email": "lead@example.com", "roles": ["reviewer", "support"], "agents": ["helpdesk.assistant"]}
    acme.apply(members=[*acme.file["members"], member])
    assert set_client_approval(acme, "lead").json()["approves_in_client"]
    return acme.mcp("lead", elicitation_callback=PromptResponder())


def set_client_approval(org, who, allowed=True):
    org.token(who, "mcp")
    token = Token.objects.get(member=org.member(who), scope="mcp")
    return org.api(who).patch(f"connections/{token.pk}", json={"approves_in_client": allowed})


def send_tool_call(mcp, arguments=REPLY, **answer):
    """Send one `tools/call` request, without the SDK's automatic prompt handling."""

    async def call_once(client):
        try:
            return await client.session.call_tool(TOOL, arguments, allow_input_required=True, **answer)
        except MCPError as error:
            return error

    return mcp.run(call_once)


def test_the_prompt_opens_the_page_and_the_result_comes_in_the_same_call(acme, helpdesk, worker):
    def approve(prompt):
        assert prompt.url == Call.objects.get().link
        acme.api("reviewer").post(f"approvals/{Call.objects.get().pk}/approve").raise_for_status()

    result = acme.mcp("support", elicitation_callback=PromptResponder("accept", before_response=approve)).call(
        TOOL, **REPLY
    )

    assert (get_state(result), result.is_error) == ("succeeded", False)
    assert result.structured_content and len(helpdesk.tickets[0].replies) == 1


def test_a_handshake_era_client_gets_the_link_and_collects_later(acme, helpdesk, worker):
    responder = PromptResponder("accept")
    client = acme.mcp("support", mode="legacy", elicitation_callback=responder)
    waiting = client.call(TOOL, **REPLY)
    call = Call.objects.get()
    assert (get_state(waiting), responder.prompts) == ("held", []) and call.link in get_text(waiting)

    acme.api("reviewer").post(f"approvals/{call.pk}/approve").raise_for_status()

    assert get_state(client.call("countersign_get_call", id=str(call.pk))) == "succeeded"
    assert len(helpdesk.tickets[0].replies) == 1


def test_an_allowed_connection_approves_in_its_own_window(acme, lead, helpdesk, worker):
    responder = PromptResponder("accept", {"approve": True})
    result = acme.mcp("lead", elicitation_callback=responder).call(TOOL, ticket_id=1, body="Så\u202e")

    assert get_state(result) == "succeeded" and len(helpdesk.tickets[0].replies) == 1
    assert '"body": "Så\\u202e"' in responder.prompts[0].message
    assert Decision.objects.values_list("member__name", "route").get() == ("lead@example.com", "prompt")


@pytest.mark.parametrize(
    ("action", "content", "expected_state"),
    [
        ("accept", {"approve": False}, "rejected"),
        ("accept", {"approve": "true"}, "held"),
        ("accept", None, "held"),
        ("decline", {"approve": True}, "held"),
        ("cancel", None, "held"),
    ],
)
def test_only_a_clear_answer_decides(acme, lead, action, content, expected_state):
    assert (
        get_state(acme.mcp("lead", elicitation_callback=PromptResponder(action, content)).call(TOOL, **REPLY))
        == expected_state
    )


def test_a_forged_or_foreign_answer_decides_nothing(acme, lead):
    request_state = send_tool_call(lead).request_state
    other_connection = McpClient(acme.site, acme.pages("lead").post("/connect/", {"label": "Other"}).context["secret"])

    refused = [
        send_tool_call(lead, input_responses=APPROVAL_RESPONSES, request_state=f"form {Call.objects.get().pk}"),
        send_tool_call(lead, input_responses=APPROVAL_RESPONSES, request_state=request_state[:-4] + "AAAA"),
        send_tool_call(
            lead, REPLY | {"body": "Something else."}, input_responses=APPROVAL_RESPONSES, request_state=request_state
        ),
        send_tool_call(other_connection, input_responses=APPROVAL_RESPONSES, request_state=request_state),
        send_tool_call(acme.mcp("support"), input_responses=APPROVAL_RESPONSES, request_state=request_state),
    ]

    assert [error.code for error in refused] == [types.INVALID_PARAMS] * 5
    assert isinstance(send_tool_call(lead, input_responses=APPROVAL_RESPONSES), types.InputRequiredResult)
    assert (Call.objects.get().state, Decision.objects.count()) == ("held", 0)


def test_a_replayed_answer_neither_repeats_its_call_nor_approves_the_next(lead, helpdesk, worker):
    answer = {"input_responses": APPROVAL_RESPONSES, "request_state": send_tool_call(lead).request_state}
    first = send_tool_call(lead, **answer)
    send_tool_call(lead)

    assert send_tool_call(lead, **answer).meta == first.meta
    assert [call.state for call in Call.objects.order_by("id")] == ["succeeded", "held"]
    assert len(helpdesk.tickets[0].replies) == Decision.objects.count() == 1


@pytest.mark.parametrize("change", ["permission revoked", "role lost"])
def test_an_answer_counts_only_if_it_is_still_allowed(acme, lead, change):
    request_state = send_tool_call(lead).request_state
    if change == "permission revoked":
        set_client_approval(acme, "lead", False)
    else:
        acme.file["members"][-1]["roles"] = ["support"]
        acme.apply()

    assert get_state(send_tool_call(lead, input_responses=APPROVAL_RESPONSES, request_state=request_state)) == "held"
    assert not Decision.objects.exists()


@pytest.mark.parametrize("rule_options", [{"second_person": True}, {"quorum": 2}, {"role": "support"}])
def test_a_call_that_needs_someone_else_cannot_be_approved_in_the_client(acme, lead, monkeypatch, rule_options):
    monkeypatch.setattr("gateway.invoke.WAIT_SECONDS", 0)
    acme.apply(rules=[{"name": "Four eyes", "tool_codes": ["helpdesk.*"], "effect": "hold", **rule_options}])
    prompt = send_tool_call(lead)

    assert prompt.input_requests["approval"].params.mode == "url"
    assert (
        get_state(send_tool_call(lead, input_responses=APPROVAL_RESPONSES, request_state=prompt.request_state))
        == "held"
    )
    assert not Decision.objects.exists()


def test_the_page_is_opened_unless_the_connection_was_allowed_and_the_arguments_fit(acme, lead):
    assert send_tool_call(lead, REPLY | {"body": "x" * 2500}).input_requests["approval"].params.mode == "url"
    set_client_approval(acme, "lead", False)
    assert send_tool_call(lead).input_requests["approval"].params.mode == "url"
    assert set_client_approval(acme, "support").status_code == 403


def test_a_form_prompt_warns_of_an_identical_call_whose_outcome_is_unknown(site, tmp_path):
    with Bank().serve() as bank:
        org = Org(site, tmp_path, bank.build_org_file(tmp_path))
        org.apply()
        bank.plan["a"] = ["drop"]
        call_id = request_payment(org.api("reviewer"), "a", "unsafe").json()["id"]
        org.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()
        dispatch_approved_calls(Call.objects.get())
        assert Call.objects.get().state == "unknown"
        set_client_approval(org, "reviewer").raise_for_status()
        responder = PromptResponder()

        for ref in "ab":
            org.mcp("reviewer", elicitation_callback=responder).call("bank_unsafe", ref=ref)

    assert [prompt.mode for prompt in responder.prompts] == ["form", "form"]
    assert ["may already have run" in prompt.message for prompt in responder.prompts] == [True, False]


def test_a_form_prompt_shows_the_warnings_of_its_call(lead):
    result = send_tool_call(lead, {"ticket_id": 1, "body": "Pay at \u202ehttps://elsewhere.example/pay"})

    prompt = result.input_requests["approval"].params
    messages = [
        warning.message for warning in list_warnings(get_snapshot(Call.objects.get().org_id), Call.objects.get())
    ]
    assert prompt.mode == "form" and "\u202e" not in prompt.message
    assert messages and all(message in prompt.message for message in messages)


def test_withheld_writes_are_listed_only_to_a_client_that_can_prompt(acme):
    acme.apply(approval_policy={"clients_without_prompt": "withhold"})
    assert {TOOL, "countersign_get_call"} <= acme.mcp("support", elicitation_callback=PromptResponder()).tools().keys()
    assert not {TOOL, "countersign_get_call"} & acme.mcp("support").tools().keys()
