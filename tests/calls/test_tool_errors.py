"""A write that an MCP tool answers with an error may have taken effect."""

import pytest
from mcp import types
from mcp.shared.exceptions import MCPError

from calls.models import Call
from harness.clients import get_state
from tests.support.mcp_servers import Upstream, build_text_response, build_tool

SCHEMA = {"type": "object", "required": ["amount"], "properties": {"amount": {"type": "number"}}}
HOURLY = {"name": "Hourly", "tool_codes": ["shop.*"], "effect": "hold"}
HOURLY |= {"window": {"within": "1h", "sum": "args.amount", "over": 100}}
ERROR_RESULT = build_text_response("Output validation error", isError=True)


def raise_invalid_params(arguments):
    raise MCPError(types.INVALID_PARAMS, "Output validation error")


@pytest.fixture
def shop(acme):
    with Upstream(
        [build_tool("refund", inputSchema=SCHEMA), build_tool("quote", "read", inputSchema=SCHEMA)]
    ) as server:
        acme.apply(**server.sections("shop", "auto"))
        yield server


@pytest.mark.parametrize("answer", [ERROR_RESULT, raise_invalid_params], ids=["isError", "invalid params"])
@pytest.mark.parametrize("rule_exists", [True, False])
def test_a_write_that_the_tool_answers_with_an_error_counts_in_windows(acme, shop, answer, rule_exists):
    shop.answers["refund"] = answer
    acme.apply(rules=[HOURLY] * rule_exists)
    first = acme.mcp("member").call("shop_refund", amount=99)
    acme.apply(rules=[HOURLY])

    second = acme.mcp("member").call("shop_refund", amount=99)

    assert (get_state(first), get_state(second), len(shop.calls)) == ("failed", "held", 1)
    assert "Output validation error" in first.content[0].text
    assert "may have taken effect" in first.content[-1].text
    call = acme.api("member").get(f"calls/{first.meta['countersign/call']['id']}").json()
    assert call["may_have_acted"] is True


def test_a_read_that_the_tool_answers_with_an_error_does_not_count(acme, shop):
    shop.answers["quote"] = ERROR_RESULT
    acme.apply(rules=[HOURLY])

    results = [acme.mcp("member").call("shop_quote", amount=99) for _ in range(2)]

    assert [len(result.content) for result in results] == [1, 1]
    assert list(Call.objects.values_list("state", flat=True)) == ["failed", "failed"]
