"""The client package's decorator, against the real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from countersign_client.adapters.resumable import complete_call, get_function_tool, submit_resumable_call
from countersign_client.functions import Countersign
from countersign_client.protocol import CallNotExecutedError, CountersignError
from pydantic import SecretStr

from approvals.actions import cancel_call
from calls.models import Call
from catalog.models import Server
from catalog.pinning import accept_tool_changes
from harness.concurrency import wait_until
from harness.servers import find_free_port
from tests.support.client_protocol import add_client_server


@pytest.fixture
def countersign(acme, monkeypatch):
    monkeypatch.setattr("countersign_client.protocol.POLL_INTERVAL_SECONDS", 0.05)
    add_client_server(acme, "python", "shop")
    return Countersign("shop", url=acme.site, token=acme.token("member", "mcp"))


def define_refund(countersign, *, is_async=False):
    """Return the decorated function and the list of amounts with which it has run."""
    amounts = []

    def refund(amount: Decimal, note: str = "none"):
        amounts.append(amount)
        if amount > 100:
            raise OverflowError("amount exceeds the order's total")
        return {"refunded": amount}

    async def refund_async(amount: Decimal, note: str = "none"):
        return refund(amount, note)

    return countersign.tool(side_effects="write", name="refund")(refund_async if is_async else refund), amounts


def accept_definitions(countersign):
    countersign.register_tools()
    accept_tool_changes(Server.objects.get(code="shop"), by=None)


def decide_held_call(org, action="approve", **body):
    wait_until(Call.objects.filter(state="held").exists)
    call = Call.objects.get(state="held")
    response = org.api("reviewer").post(f"approvals/{call.pk}/{action}", json=body)
    if response.is_error:
        cancel_call(call, by=call.member)  # otherwise the caller's thread would wait until the test times out
    assert response.is_success, response.text


def allow_editing(org):
    org.apply(tools=[{"code": "shop.refund", "editable": ["amount"]}])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_runs_once_with_the_approved_arguments_and_reports_its_outcome(acme, countersign, is_async):
    refund, amounts = define_refund(countersign, is_async=is_async)
    accept_definitions(countersign)
    allow_editing(acme)

    def call_and_decide(amount, action="approve", **body):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(lambda: asyncio.run(refund(amount)) if is_async else refund(amount))
            decide_held_call(acme, action, **body)
            return future.result()

    assert call_and_decide(Decimal(90), arguments={"amount": "9.50", "note": "none"}) == {"refunded": Decimal("9.50")}
    with pytest.raises(OverflowError):
        call_and_decide(Decimal(200))
    with pytest.raises(CallNotExecutedError, match="Too much") as raised:
        call_and_decide(Decimal(50), "reject", reason="Too much")

    assert raised.value.code == "rejected" and amounts == [Decimal("9.50"), 200]
    assert [
        (call.state, call.result and call.result["content"][0]["text"]) for call in Call.objects.order_by("id")
    ] == [
        ("succeeded", '{"refunded":"9.50"}'),
        ("failed", "OverflowError: amount exceeds the order's total"),
        ("rejected", None),
    ]


def test_a_resumed_call_uses_the_edited_arguments_and_is_not_executed_twice(acme, countersign):
    refund, amounts = define_refund(countersign)
    accept_definitions(countersign)
    allow_editing(acme)
    tool = get_function_tool(refund)
    assert submit_resumable_call(tool, "call_1", {"amount": 90}).state == "held"
    decide_held_call(acme, arguments={"amount": "9", "note": "none"})

    outputs = [complete_call(tool, submit_resumable_call(tool, "call_1", {"amount": 90})) for _ in range(2)]

    note = 'reviewer@example.com edited this call (revision 2), and changed amount from "90" to "9".'
    assert outputs == [f'{{"refunded":"9"}}\n\n{note}'] * 2 and amounts == [9]


def test_a_repeated_read_runs_again(countersign):
    @countersign.tool(side_effects="read")
    def count_calls():
        return Call.objects.count()

    accept_definitions(countersign)
    tool = get_function_tool(count_calls)

    assert [complete_call(tool, submit_resumable_call(tool, "call_1", {})) for _ in range(2)] == ["1", "2"]


def test_cancelling_an_async_caller_cancels_the_call(countersign):
    refund, amounts = define_refund(countersign, is_async=True)
    accept_definitions(countersign)

    async def cancel_while_held():
        task = asyncio.create_task(refund(Decimal(1)))
        await asyncio.to_thread(wait_until, Call.objects.exists)
        task.cancel()
        await asyncio.wait([task])

    with ThreadPoolExecutor(1) as executor:
        executor.submit(asyncio.run, cancel_while_held()).result()

    assert (Call.objects.get().state, amounts) == ("cancelled", [])


def test_a_function_does_not_run_without_acceptance_a_token_or_a_server(acme, countersign):
    clients_by_error_code = {
        "definition_not_accepted": countersign,
        "invalid_token": Countersign("shop", url=acme.site, token="revoked"),
        "unavailable": Countersign("shop", url=f"http://127.0.0.1:{find_free_port()}", token="unused"),
    }
    for code, client in clients_by_error_code.items():
        refund, amounts = define_refund(client)
        with pytest.raises(CountersignError) as raised:
            refund(Decimal(1))
        assert (raised.value.code, amounts) == (code, [])


@pytest.mark.unit
def test_parameters_and_values_that_a_reviewer_cannot_see_are_refused():
    decorate = Countersign("shop").tool()

    def sign_in(password: SecretStr):
        raise AssertionError

    with pytest.raises(TypeError, match="'order'"):
        decorate(lambda order: None)
    with pytest.raises(ValueError, match="'password'"):
        decorate(sign_in)(SecretStr("secret"))
