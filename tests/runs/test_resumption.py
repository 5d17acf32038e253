"""Crashes, leases, lost wake-ups and slow models."""

import threading
from datetime import timedelta

import pytest
from django.utils import timezone

from calls.models import Call
from core.event_loop import drain_event_loop, run_coroutine
from harness.concurrency import run_concurrently, wait_until
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi
from runs import tasks
from runs.engine import MAX_LEASE_EXPIRIES, advance_run
from runs.execution import RunExecution
from runs.models import Run
from runs.tasks import recover_runs
from tests.runs.support import (
    LIST,
    REPLY,
    advance_and_reload,
    approve_held_calls,
    build_step,
    create_run,
    execute_run,
    update_test_agent,
)
from tests.support.provider import KEY, Turn, script_text, script_tool_calls

HELLO = script_tool_calls("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
ONE_REPLY = [build_step(REPLY, ticket_id=1, body="Hello")]


class Killed(BaseException):
    pass


def get_status(run):
    return Run.objects.get(pk=run.pk).status


def expire_lease(run):
    Run.objects.filter(pk=run.pk).update(lease_expires_at=timezone.now())


@pytest.mark.parametrize("saves", range(1, 9))
def test_a_worker_that_dies_before_any_save_leaves_one_write(acme, helpdesk, provider, monkeypatch, saves):
    provider.bind(acme)
    update_test_agent(acme, commit_mode="auto")
    provider.script(lambda request: script_text("Done.") if "call_" in request.text else HELLO)
    run, save, left = create_run(acme, [REPLY]), RunExecution.save, iter(range(saves - 1))

    def save_then_crash(*args, **values):
        if next(left, None) is None:
            raise Killed
        save(*args, **values)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunExecution, "save", save_then_crash)
        advance_run(run.pk)
    assert advance_and_reload(run).status == "running"
    expire_lease(run)
    run = advance_and_reload(run)

    assert (run.status, run.called_tools, len(helpdesk.tickets[0].replies)) == ("ok", [REPLY], 1)


def test_a_write_that_ran_is_reported_so_even_if_its_grant_has_gone_since(acme):
    run = execute_run(acme, [REPLY], steps=ONE_REPLY)
    approve_held_calls(acme)
    acme.apply(grants=[])

    assert advance_and_reload(run).status == "ok"


def test_workers_that_wake_together_ask_the_model_once(acme, provider):
    provider.bind(acme)
    provider.script(script_text("Hello."))
    run = create_run(acme)

    assert run_concurrently(*[lambda: advance_run(run.pk)] * 4) == [None] * 4
    assert len(provider.requests) == 1


def test_a_call_that_ends_just_before_its_run_parks_is_not_missed(acme, monkeypatch):
    save = RunExecution.save

    def save_after_decision(self, *entries, **values):
        if values.get("status") == "waiting":
            approve_held_calls(acme)
            advance_run(self.run.pk)  # the wake-up, which finds the run still held
        save(self, *entries, **values)

    monkeypatch.setattr(RunExecution, "save", save_after_decision)

    assert execute_run(acme, [REPLY], steps=ONE_REPLY).status == "ok"


def test_the_lease_is_renewed_while_the_model_thinks(acme, provider, worker, settings):
    settings.LEASE = timedelta(seconds=0.3)
    provider.bind(acme)
    provider.script(slow := script_text("Hello.", gate=threading.Event()))
    run = create_run(acme)
    recover_runs()
    wait_until(lambda: provider.requests)
    asked = timezone.now()

    wait_until(lambda: Run.objects.filter(lease_expires_at__gt=asked + 2 * settings.LEASE, claim=1).exists())
    slow.gate.set()

    wait_until(lambda: get_status(run) == "no_tool_calls")


def test_slow_models_keep_no_worker_from_an_approved_write(acme, helpdesk, provider, worker, settings):
    settings.MAX_RUNS_AT_ONCE = 18  # more than the worker has threads
    provider.bind(acme)
    provider.script(slow := script_text("Hello.", gate=threading.Event()))
    for _ in range(20):
        acme.api("member").post("threads", json={"agent": "helpdesk.assistant", "text": "Hi"}).raise_for_status()
    wait_until(lambda: len(provider.requests) == 18, 60)

    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

    wait_until(lambda: helpdesk.tickets[0].replies)
    assert Run.objects.filter(status="queued").count() == 2
    slow.gate.set()
    wait_until(lambda: Run.objects.filter(status="ok").count() == 20, 60)


def test_the_sweep_queues_one_message_for_all_that_is_due_and_none_for_runs_that_wait(acme, monkeypatch):
    enqueued = []
    monkeypatch.setattr(tasks, "enqueue_task", enqueued.append)
    waiting = [execute_run(acme, [REPLY], steps=ONE_REPLY) for _ in range(3)]
    recover_runs()
    assert enqueued == []

    approve_held_calls(acme)
    recover_runs()

    assert enqueued == ["runs.take_up_due"]
    assert set(Run.objects.filter(due_at__lte=timezone.now())) == set(waiting)
    assert {advance_and_reload(run).status for run in waiting} == {"ok"}
    recover_runs()
    assert len(enqueued) == 1


def test_an_unexpected_exception_fails_the_run(acme):
    run = execute_run(acme, steps=[{"tool": LIST, "arguments": {"status": "{{ steps.7 }}"}}])

    assert (run.status, run.due_at, "unexpected IndexError" in run.reason) == ("failed", None, True)


def test_a_run_that_keeps_killing_its_worker_is_given_up(acme):
    run = execute_run(acme, steps=[build_step(LIST)], status="running", lease_expiry_count=MAX_LEASE_EXPIRIES - 1)

    assert (run.status, Call.objects.count()) == ("failed", 0)


def test_a_process_that_stops_hands_its_runs_back(acme, provider):
    provider.bind(acme)
    provider.script(slow := Turn(calls=HELLO.calls, gate=threading.Event()))
    run = create_run(acme, [REPLY])

    def stop_the_process():
        wait_until(lambda: provider.requests)
        run_coroutine(drain_event_loop())
        slow.gate.set()

    assert run_concurrently(lambda: advance_run(run.pk), stop_the_process) == [None, None]
    assert (get_status(run), Call.objects.count()) == ("queued", 0)


@pytest.mark.timeout(400)
def test_a_run_whose_processes_are_killed_after_its_write_resumes_without_repeating_it(install, provider):
    helpdesk = create_helpdesk(install.url)
    install.env |= {"COUNTERSIGN_LEASE_SECONDS": "3", "COUNTERSIGN_OPEN_ADDRESSES": provider.url}
    thinking = script_text("Never heard.", gate=threading.Event())
    provider.script(HELLO, thinking, script_text("Replied."))
    with serve_asgi(helpdesk.app) as url:
        install.apply(Org.standard("acme", url))
        install.start()
        admin, reviewer = install.api("admin"), install.api("reviewer")
        binding = {"code": "main", "provider": "anthropic", "address": provider.url, "key": KEY, "model": "scripted-1"}
        admin.post("bindings", json=binding).raise_for_status()
        run = f"runs/{admin.post('threads', json={'agent': 'helpdesk.assistant', 'text': 'Reply'}).json()['id']}"
        wait_until(lambda: admin.get(run).json()["status"] == "waiting", 90)
        [call] = reviewer.get("approvals").json()["items"]
        reviewer.post(f"approvals/{call['id']}/approve").raise_for_status()
        wait_until(lambda: len(provider.requests) == 2, 60)

        install.kill()
        install.start()

        wait_until(lambda: admin.get(run).json()["output"] == "Replied.", 90)
    assert len(helpdesk.tickets[0].replies) == 1
