"""A stop that arrives while a run is making a call leaves no write that can still be sent."""

import threading

import pytest

from calls import admission
from gateway import invoke as gateway_invoke
from policies import preflight as policies_preflight
from runs import execution
from runs.engine import advance_run
from tests.runs import support
from tests.runs.support import REPLY, build_step, update_test_agent

pytestmark = pytest.mark.both_databases


def create_run(org):
    return support.create_run(org, [REPLY], steps=[build_step(REPLY, ticket_id=1, body="Hello")])


def get_call_states(org):
    return [call["state"] for call in org.api("admin").get("calls").json()["items"]]


@pytest.mark.parametrize("commit_mode", ["auto", "hitl"])
def test_a_stop_just_before_admission_prevents_the_write(acme, helpdesk, monkeypatch, commit_mode):
    update_test_agent(acme, commit_mode=commit_mode)
    run, admin, invoke = create_run(acme), acme.api("admin"), gateway_invoke.invoke

    def stop_then_invoke(*args, **kwargs):
        admin.post(f"runs/{run.pk}/stop").raise_for_status()
        return invoke(*args, **kwargs)

    monkeypatch.setattr(execution, "invoke", stop_then_invoke)
    advance_run(run.pk)

    assert (helpdesk.tickets[0].replies, get_call_states(acme)) == ([], [])
    assert admin.get(f"runs/{run.pk}").json()["reason"] == "admin@example.com stopped the run."


def test_a_stop_during_admission_cancels_the_held_write(acme, monkeypatch):
    run, admin, preflight = create_run(acme), acme.api("admin"), policies_preflight.preflight
    stop_thread = threading.Thread(target=admin.post, args=[f"runs/{run.pk}/stop"])

    def stop_then_preflight(*args, **kwargs):
        stop_thread.start()
        stop_thread.join(timeout=1)  # the stop must block until the admitting transaction commits
        return preflight(*args, **kwargs)

    monkeypatch.setattr(admission, "preflight", stop_then_preflight)
    advance_run(run.pk)
    stop_thread.join()

    assert get_call_states(acme) == ["cancelled"]
