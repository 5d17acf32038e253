from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calls.models import Call
from catalog.models import Agent
from runs import model_turns
from runs.budget import ModelSelection, get_remaining_budget
from runs.models import Binding, Run
from tests.runs.support import execute_run, update_test_agent
from tests.support.provider import PROVIDERS, Turn, script_text, script_tool_calls

LISTING = script_tool_calls("helpdesk_list_tickets").calls


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_token_budget_bounds_each_answer_and_stops_the_request_that_would_pass_it(acme, provider, kind):
    provider.bind(acme, kind)
    update_test_agent(acme, max_tokens_per_run=1500)
    provider.script(Turn(calls=LISTING, usage=(600, 100)))

    run = execute_run(acme)

    first, second = (request.output_limit for request in provider.requests)
    assert 1000 < first < 1500 and second < first - 700
    assert (run.status, run.total_tokens, "budget of 1,500 tokens" in run.reason) == ("over_budget", 1400, True)


def test_a_dollar_budget_is_refused_until_the_binding_gives_a_price(acme, provider):
    provider.bind(acme)
    update_test_agent(acme, max_cost_usd_per_run=Decimal("0.05"))
    provider.script(Turn(calls=LISTING, usage=(1000, 100)), script_text("Done.", usage=(2000, 200)))

    run = execute_run(acme)
    assert (run.status, provider.requests) == ("refused", [])
    assert "the price of scripted-1 is not known" in run.reason

    acme.api("admin").patch("bindings/scripted", json={"prices": {"scripted-1": {"input": 3, "output": 15}}})
    run = execute_run(acme)
    assert (run.status, run.cost_usd) == ("ok", Decimal("0.0135"))
    assert 3000 < provider.requests[0].output_limit < 0.05 / 15e-6


def test_a_known_model_is_charged_at_its_list_price(acme, provider):
    provider.bind(acme, "openai", model="gpt-4o")
    provider.script(script_text("Done.", usage=(1000, 1000)))

    assert execute_run(acme).cost_usd == Decimal("0.0125")


@pytest.mark.parametrize("kind", PROVIDERS)
def test_an_answer_that_was_cut_off_makes_no_call(acme, provider, kind):
    provider.bind(acme, kind)
    provider.script(Turn("Let me", calls=LISTING, cut_off=True))
    assert (execute_run(acme).status, Call.objects.count()) == ("failed", 0)

    update_test_agent(acme, max_tokens_per_run=1000)
    run = execute_run(acme)
    assert (run.status, run.output, Call.objects.count()) == ("over_budget", "Let me", 0)


def test_an_answer_that_passes_the_budget_makes_no_call(acme, provider):
    provider.bind(acme)
    update_test_agent(acme, max_tokens_per_run=1000)
    provider.script(Turn(calls=LISTING, usage=(990, 20)))

    assert (execute_run(acme).status, Call.objects.count()) == ("over_budget", 0)


def test_a_provider_that_reports_no_usage_is_charged_an_estimate(acme, provider):
    provider.bind(acme)
    update_test_agent(acme, max_tokens_per_run=2000)
    provider.script(Turn(calls=LISTING, usage=None))

    run = execute_run(acme)

    assert run.status == "over_budget" and 1000 < run.total_tokens <= 2000


def test_a_model_that_never_stops_calling_is_stopped_without_a_budget(acme, provider, monkeypatch):
    monkeypatch.setattr(model_turns, "MAX_MODEL_REQUESTS", 3)
    provider.bind(acme)
    provider.script(Turn(calls=LISTING))

    assert (execute_run(acme).status, len(provider.requests)) == ("over_budget", 3)


@pytest.mark.unit
@given(
    st.integers(1, 10**6),
    st.decimals("0.000001", 10, places=6),
    st.lists(st.decimals(0, 200, places=3), min_size=2, max_size=2),
    st.integers(0, 10**5),
    st.integers(1, 10**5),
)
def test_the_room_that_is_left_never_passes_either_budget(tokens, dollars, rates, used_tokens, input_tokens):
    selection = ModelSelection(Binding(prices={"m": {"input": str(rates[0]), "output": str(rates[1])}}), "m")
    run = Run(input_tokens=used_tokens, cost_usd=selection.compute_cost(used_tokens, 0))

    budget = get_remaining_budget(
        Agent(max_tokens_per_run=tokens, max_cost_usd_per_run=dollars), selection, run, input_tokens
    )

    def is_within_budget(output_tokens):
        return (
            used_tokens + input_tokens + output_tokens <= tokens
            and selection.compute_cost(used_tokens + input_tokens, output_tokens) <= dollars
        )

    assert is_within_budget(budget.output_tokens) if budget.output_tokens >= 0 else not is_within_budget(0)
    assert budget.output_tokens == 8192 or not is_within_budget(max(budget.output_tokens + 1, 0))
