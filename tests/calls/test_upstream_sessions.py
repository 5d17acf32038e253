"""Each member and each run has its own MCP session, and no write enters a replacement session unannounced."""

import json
import sys
from datetime import timedelta

import psutil
import pytest
from django.urls import reverse
from playwright.sync_api import expect

from accounts.actions.tokens import issue_token
from accounts.models import TokenScope
from calls.models import Call
from calls.sessions import registry
from catalog.clients.connections import close_all_connections
from catalog.models import Tool
from core import event_loop
from core.event_loop import run_coroutine
from harness.clients import McpClient, get_state, get_text
from harness.concurrency import wait_until
from tests.runs.support import advance_and_reload, build_step, execute_run
from tests.support import stateful_server
from tests.support.dispatch import dispatch_approved_calls
from tests.support.mcp_servers import Upstream, build_sections, build_text_response, build_tool

pytestmark = pytest.mark.both_databases

COMMAND = [sys.executable, "-S", stateful_server.__file__]
WARNING = "session with db was lost"


class RemoteDatabase(Upstream):
    """Remembers the selected database by MCP session id."""

    def __init__(self, speaks="handshake"):
        super().__init__(
            [build_tool("use", "read"), build_tool("current", "read"), build_tool("truncate")], speaks=speaks
        )
        self.selected, self.truncated = {}, []
        self.answers = dict.fromkeys(("use", "current", "truncate"), self.handle_call)

    def handle_call(self, arguments):
        name, session_id = self.calls[-1].name, self.calls[-1].headers.get("mcp-session-id")
        if name == "use":
            self.selected[session_id] = arguments["database"]
        database = self.selected.get(session_id, "production")
        if name == "truncate":
            self.truncated.append(database)
        return build_text_response(json.dumps({"database": database}))

    def expire_sessions(self):
        self.stop()
        self.start()


@pytest.fixture(autouse=True)
def instant_notice_delivery(monkeypatch):
    """These clients make their next call as soon as they have a notice, unlike a model."""
    monkeypatch.setattr(registry, "NOTICE_DELIVERY_PERIOD", timedelta(0))


@pytest.fixture
def remote(acme):
    with RemoteDatabase() as server:
        acme.apply(**server.sections("db"))
        yield server


@pytest.fixture
def local(acme, tmp_path, settings):
    settings.LEASE = timedelta(seconds=3)  # the heartbeat interval is a third of it
    acme.apply(**build_sections("db", command=COMMAND, cwd=str(tmp_path)))


def select_database(org, who, database):
    return json.loads(get_text(org.mcp(who).call("db_use", database=database)))


def get_database(org, who):
    return json.loads(get_text(org.mcp(who).call("db_current")))["database"]


def join_text(result):
    return "\n".join(block.text for block in result.content)


def approve_shown_call(org, call_id, reviewer):
    warnings = [warning["code"] for warning in org.api(reviewer).get(f"approvals/{call_id}").json()["warnings"]]
    return org.api(reviewer).post(f"approvals/{call_id}/approve", json={"warnings": warnings}).raise_for_status()


def approve_and_send(org, call_id, reviewer="reviewer"):
    approve_shown_call(org, call_id, reviewer)
    dispatch_approved_calls(Call.objects.get(pk=call_id))
    return Call.objects.get(pk=call_id)


def start_run(org, *steps):
    tools = ["db.use", "db.current", "db.truncate"]
    return execute_run(org, tools, who="member", agent="db.assistant", steps=list(steps))


def test_members_do_not_share_a_local_command(acme, local):
    select_database(acme, "member", "staging")
    assert (get_database(acme, "admin"), get_database(acme, "member")) == ("production", "staging")


def test_an_approved_call_runs_in_the_session_of_its_requester(acme, remote):
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    select_database(acme, "admin", "analytics")
    assert approve_and_send(acme, call_id).state == "succeeded"
    assert remote.truncated == ["staging"]


def test_an_approved_call_returns_to_held_when_its_session_has_expired(acme, remote):
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    remote.expire_sessions()

    assert (approve_and_send(acme, call_id).state, remote.truncated) == ("held", [])
    assert WARNING in acme.pages("reviewer").get(Call(pk=call_id).get_absolute_url(), follow=True).text
    assert WARNING in acme.api("reviewer").get(f"calls/{call_id}").json()["reason"]
    assert WARNING in get_text(acme.mcp("member").call("db_truncate"))

    select_database(acme, "member", "staging")
    assert (approve_and_send(acme, call_id).state, remote.truncated) == ("succeeded", ["staging"])


def test_a_lost_session_voids_the_approvals_of_a_quorum(acme, remote):
    members = [*acme.file["members"], {"email": "second@example.com", "roles": ["reviewer"]}]
    acme.apply(members=members, rules=[{"name": "Two", "tool_codes": ["db.truncate"], "effect": "hold", "quorum": 2}])
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()
    remote.expire_sessions()
    get_database(acme, "member")

    assert approve_shown_call(acme, call_id, "second").json()["state"] == "held"
    assert approve_and_send(acme, call_id).state == "succeeded"


def test_a_waiting_call_shows_a_warning_when_its_command_exits(acme, local):
    pid = select_database(acme, "member", "staging")["pid"]
    call_id, other_call_id = (acme.mcp(who).ask("db_truncate") for who in ("member", "admin"))
    psutil.Process(pid).kill()
    wait_until(lambda: WARNING in Call.objects.get(pk=call_id).reason)
    assert Call.objects.get(pk=other_call_id).reason == ""


def test_a_waiting_call_shows_a_warning_when_its_remote_session_expires(acme, remote, settings):
    settings.LEASE = timedelta(seconds=3)
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    remote.expire_sessions()
    wait_until(lambda: WARNING in Call.objects.get(pk=call_id).reason)


def test_a_page_that_showed_no_warning_cannot_approve_after_the_loss(acme, remote, page):
    select_database(acme, "member", "staging")
    call = Call.objects.get(pk=acme.mcp("member").ask("db_truncate"))
    acme.sign_in(page, "reviewer", call.get_absolute_url())
    approve_button = page.get_by_role("button", name="Approve and run")
    read_form = "button => [button.getAttribute('formaction'), {warnings: button.form.elements.warnings.value}]"
    stale_submission = approve_button.evaluate(read_form)
    remote.expire_sessions()
    get_database(acme, "member")

    pages = acme.pages("reviewer")
    pages.post(*stale_submission)
    assert "Session lost" in pages.post(reverse("decide"), {"verdict": "approve", "ids": [call.pk]}).text
    assert not call.decisions.exists()

    expect(page.get_by_role("alert").filter(has_text=WARNING)).to_be_visible(timeout=20_000)
    assert pages.post(*approve_button.evaluate(read_form)).status_code == 302
    assert Call.objects.get(pk=call.pk).state == "approved"


def test_a_write_without_approval_fails_once_after_its_session_is_lost(acme, remote):
    acme.apply(**remote.sections("db", "auto"))
    select_database(acme, "member", "staging")
    remote.expire_sessions()
    result = acme.mcp("member").call("db_truncate")
    assert (get_state(result), WARNING in get_text(result), remote.truncated) == ("failed", True, [])
    assert get_state(acme.mcp("member").call("db_truncate")) == "succeeded"


def test_no_write_of_a_batch_enters_the_new_session(acme, remote, monkeypatch):
    monkeypatch.setattr(registry, "NOTICE_DELIVERY_PERIOD", timedelta(minutes=5))
    acme.apply(**remote.sections("db", "auto"))
    select_database(acme, "member", "staging")
    remote.expire_sessions()
    states = [get_state(acme.mcp("member").call("db_truncate", table=table)) for table in "abc"]
    assert (states, remote.truncated) == (["failed"] * 3, [])


def test_a_rest_approval_must_name_the_lost_session_warning(acme, remote):
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    remote.expire_sessions()
    get_database(acme, "member")
    api, path = acme.api("reviewer"), f"approvals/{call_id}/approve"

    bodies = [None, {"warnings": []}, {"arguments": {}, "revision": 1}]
    assert [api.post(path, json=body).status_code for body in bodies] == [409] * 3
    assert api.post(path, json={"warnings": ["session_lost"]}).json()["state"] == "approved"


def test_every_client_of_the_lost_session_is_told_once(acme, remote):
    acme.apply(**remote.sections("db", "auto"))
    other_client = McpClient(acme.site, issue_token(acme.member("member"), TokenScope.MCP, label="Other", by=None))
    select_database(acme, "member", "staging")
    remote.expire_sessions()
    assert [WARNING in join_text(other_client.call("db_current")) for _ in range(2)] == [True, False]
    assert (get_state(acme.mcp("member").call("db_truncate")), remote.truncated) == ("failed", [])


def test_a_read_that_cannot_connect_does_not_count_as_the_notice(acme, remote):
    acme.apply(**remote.sections("db", "auto"))
    select_database(acme, "member", "staging")
    run_coroutine(close_all_connections())
    remote.stop()
    assert acme.mcp("member").call("db_current").is_error
    remote.start()
    assert (get_state(acme.mcp("member").call("db_truncate")), remote.truncated) == ("failed", [])


def test_an_advance_approval_does_not_cover_the_first_write_after_a_loss(acme, remote):
    advance = {"member": "member@example.com", "tool": "db.truncate", "hours": 1}
    acme.api("reviewer").post("advance-approvals", json=advance).raise_for_status()
    select_database(acme, "member", "staging")
    remote.expire_sessions()
    assert get_state(acme.mcp("member").call("db_truncate", table="a")) == "held"
    assert get_state(acme.mcp("member").call("db_truncate", table="b")) == "held"
    assert remote.truncated == []


def test_a_call_that_follows_no_earlier_call_needs_no_warning(acme, remote):
    call_id = acme.mcp("member").ask("db_truncate")
    remote.expire_sessions()
    assert approve_and_send(acme, call_id).state == "succeeded"


def test_a_run_has_its_own_session_which_the_context_read_uses(acme, remote):
    with acme.row.change_atomically():
        Tool.objects.filter(code="db.truncate").update(review_context={"tool": "db.current", "arguments": {}})
    run = start_run(acme, build_step("db.use", database="scratch"), build_step("db.truncate"))
    assert get_database(acme, "member") == "production"
    call = Call.objects.get(state="held")
    assert "scratch" in acme.pages("reviewer").get(f"{call.get_absolute_url()}context/", follow=True).text
    approve_and_send(acme, call.pk)
    assert (advance_and_reload(run).status, remote.truncated) == ("ok", ["scratch"])


def test_a_run_stops_at_a_read_after_its_session_is_lost(acme, remote):
    run = start_run(acme, build_step("db.use", database="scratch"), build_step("db.truncate"), build_step("db.current"))
    approve_and_send(acme, Call.objects.get(state="held").pk)
    remote.expire_sessions()
    run = advance_and_reload(run)
    assert (run.status, WARNING in run.reason) == ("failed", True)


def test_the_command_of_a_run_stops_after_the_run(acme, local):
    pid = json.loads(start_run(acme, build_step("db.current")).output)["pid"]
    wait_until(lambda: not psutil.pid_exists(pid))


def test_an_idle_session_closes_unless_a_call_waits(acme, local, settings, tmp_path):
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    idle_pid = select_database(acme, "admin", "analytics")["pid"]
    settings.SESSION_IDLE_SECONDS = 0.1
    wait_until(lambda: not psutil.pid_exists(idle_pid))
    assert approve_and_send(acme, call_id).state == "succeeded"
    assert (tmp_path / "truncated").read_text() == "staging\n"


def test_the_session_limit_evicts_only_a_session_without_a_waiting_call(acme, local, settings):
    settings.MAX_LOCAL_SESSIONS = 1
    evicted_pid = select_database(acme, "admin", "analytics")["pid"]
    select_database(acme, "member", "staging")
    wait_until(lambda: not psutil.pid_exists(evicted_pid))
    acme.mcp("member").ask("db_truncate")
    assert "COUNTERSIGN_MAX_LOCAL_SESSIONS" in get_text(acme.mcp("admin").call("db_current"))
    assert get_database(acme, "member") == "staging"


@pytest.mark.parametrize(("speaks", "sessions"), [("modern", "per_member"), ("handshake", "shared")])
def test_a_server_without_state_is_exempt(acme, monkeypatch, speaks, sessions):
    with RemoteDatabase(speaks) as server:
        acme.apply(**server.sections("db", sessions=sessions))
        acme.mcp("member").tools()
        with monkeypatch.context() as patch:
            patch.setattr(
                event_loop, "run_in_thread", None
            )  # any query beside the token's and the ledger's would raise
            select_database(acme, "member", "staging")
        call_id = acme.mcp("member").ask("db_truncate")
        server.expire_sessions()
        assert approve_and_send(acme, call_id).state == "succeeded"


def test_a_waiting_call_is_not_moved_to_a_shared_session(acme, remote):
    select_database(acme, "member", "staging")
    call_id = acme.mcp("member").ask("db_truncate")
    acme.apply(**remote.sections("db", sessions="shared"))
    assert (approve_and_send(acme, call_id).state, remote.truncated) == ("refused", [])


def test_the_sessions_key_works_in_the_file_the_api_the_pages_and_the_export(acme, remote):
    api, pages = acme.api("admin"), acme.pages("admin")
    assert api.get("servers/db").json()["sessions"] == "per_member"
    assert api.patch("servers/db", json={"sessions": "shared"}).json()["sessions"] == "shared"
    assert api.patch("servers/db", json={"sessions": "global"}).status_code == 422
    assert api.patch("servers/helpdesk", json={"sessions": "shared"}).status_code == 422
    assert "One session for everyone" in pages.get("/servers/db/", follow=True).text
    assert 'value="shared"' in pages.get("/servers/db/edit/", follow=True).text
    assert "sessions: shared" in api.get("export").json()["file"]

    acme.apply(**remote.sections("db", sessions="shared"))
    acme.apply(**remote.sections("db"))
    assert api.get("servers/db").json()["sessions"] == "per_member"
