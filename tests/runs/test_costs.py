from decimal import Decimal

from runs.models import Binding
from tests.runs.support import advance_and_reload, approve_held_calls, execute_run
from tests.runs.test_chat import HELLO
from tests.support import provider as scripted_provider
from tests.support.provider import script_text


def test_a_price_that_is_set_during_a_run_covers_its_earlier_requests(acme, provider):
    provider.bind(acme)
    provider.script(HELLO, script_text("Done."))
    run = execute_run(acme, ["helpdesk.reply_to_ticket"])
    assert (run.status, run.cost_usd) == ("waiting", None)
    Binding.objects.update(prices={"scripted-1": {"input": "10", "output": "50"}})
    approve_held_calls(acme)

    assert advance_and_reload(run).cost_usd == Decimal("0.004")


def test_cache_writes_have_their_own_list_price(acme, provider, monkeypatch):
    usage = {"input_tokens": 1000, "cache_creation_input_tokens": 10_000, "output_tokens": 100}
    monkeypatch.setattr(scripted_provider, "_build_usage", lambda *_: {"usage": usage})
    provider.bind(acme, "anthropic", model="claude-sonnet-4-5")
    provider.script(script_text("Done."))

    # Per million tokens: $3 for input, $3.75 for cache writes and $15 for output.
    assert execute_run(acme).cost_usd == Decimal("0.042")
