"""Data written by release 0.1.0 works after an upgrade in place, and after a restore of its backup.

These tests use only REST, MCP, commands and pages, so that they hold whatever the models and modules are named.
They share one install, and each one changes only its own calls and runs.
"""

import json
import re

import httpx2
import pytest
from standardwebhooks import Webhook

from harness.clients import McpClient, create_rest_client, get_state
from harness.concurrency import wait_until

pytestmark = [pytest.mark.both_databases, pytest.mark.timeout(400)]

# By route, the keys that a running install changes by itself, or that CHANGELOG.md lists as changed.
IGNORED_KEYS = {
    "servers": {"health", "health_detail", "checked_at", "protocol", "address"},
    "tokens": {"last_used_at"},
    "connections": {"last_used_at"},
}


def is_subset(expected, actual):
    """Whether `actual` equals `expected`, apart from added object keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(key in actual and is_subset(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(is_subset, expected, actual))
    return expected == actual


def get_items(client, path):
    return client.get(path).raise_for_status().json()["items"]


def get_call(upgraded, call_id):
    return upgraded.api["admin"].get(f"calls/{call_id}").raise_for_status().json()


def approve_call(upgraded, call_id, reviewer="reviewer"):
    response = upgraded.api[reviewer].post(f"approvals/{call_id}/approve")
    assert response.is_success, response.text


def wait_for_call(upgraded, call_id):
    """Return the state of the call once it is no longer approved or running."""
    wait_until(lambda: get_call(upgraded, call_id)["state"] not in ("approved", "running"), 90)
    return get_call(upgraded, call_id)["state"]


def wait_for_run(upgraded, run_id):
    """Approve each held call of the run, and return the run once it has finished."""

    def get_finished_run():
        for call in get_items(upgraded.api["reviewer"], "approvals"):
            if call["run_id"] == run_id:
                approve_call(upgraded, call["id"])
        run = upgraded.api["admin"].get(f"runs/{run_id}").json()
        return run["finished_at"] and run

    return wait_until(get_finished_run, 90)


def count_replies(upgraded, body):
    return [reply["body"] for reply in upgraded.helpdesk.tickets[0].replies].count(body)


def get_crm_calls(upgraded, **arguments):
    return [call for call in upgraded.crm.calls if call.arguments == arguments]


def open_browser(upgraded, **cookies):
    return httpx2.Client(
        base_url=upgraded.install.url, cookies=cookies, follow_redirects=True, trust_env=False, timeout=60
    )


def submit_form(browser, page, **fields):
    hidden_inputs = re.findall(r'<input type="hidden" name="([^"]+)" value="([^"]*)"', page.text)
    return browser.post(page.url, data=dict(hidden_inputs) | fields)


def test_every_table_of_the_release_has_a_row(upgraded):
    assert upgraded.recorded["empty_tables"] == []


def test_rest_returns_every_recorded_item(upgraded):
    missing_items = []
    for path, recorded in upgraded.recorded["responses"].items():
        route, response = path.partition("?")[0], upgraded.responses[path]
        for item in recorded.get("items", [recorded]):
            if route == "calls" and item["state"] == "approved":
                continue  # the worker or the restore changes it, which has its own test
            ignored_keys = IGNORED_KEYS.get(route, set())
            if route == "calls" and item["state"] == "held" and upgraded.is_restored:
                ignored_keys = {"reason"}
            expected = {key: value for key, value in item.items() if key not in ignored_keys}
            if not any(is_subset(expected, actual) for actual in response.get("items", [response])):
                missing_items.append((path, expected, response))

    assert not missing_items, json.dumps(missing_items[0], indent=1)


def test_only_the_origin_of_a_stored_address_is_shown(upgraded):
    addresses = {server["code"]: server["address"] for server in get_items(upgraded.api["admin"], "servers")}

    assert addresses["helpdesk"] == upgraded.urls["helpdesk"]
    assert addresses["crm"] == addresses["wiki"] == f"{upgraded.crm.origin}/***"


def test_a_revoked_token_stays_revoked(upgraded):
    assert create_rest_client(upgraded.install.url, upgraded.recorded["revoked_token"]).get("me").status_code == 401


def test_an_oauth_connection_keeps_its_tools_and_refreshes(upgraded):
    oauth, url = upgraded.recorded["oauth"], upgraded.install.url
    assert {"helpdesk_list_tickets", "crm_add_note"} <= McpClient(url, oauth["access_token"]).tools().keys()

    form = {"grant_type": "refresh_token", "refresh_token": oauth["refresh_token"], "client_id": oauth["client_id"]}
    refreshed = httpx2.post(f"{url}/oauth/token", data=form, trust_env=False, timeout=60).raise_for_status().json()

    assert not McpClient(url, refreshed["access_token"]).call("helpdesk_list_tickets").is_error


def test_upstream_credentials_are_decrypted_and_refreshed(upgraded):
    upgraded.drive.access.clear()

    assert not upgraded.mcp["admin"].call("drive_search").is_error
    assert (upgraded.drive.callers(), upgraded.drive.refreshes) == (["ann"], 1)


def test_a_browser_session_opens_the_links_that_the_release_made(upgraded):
    browser = open_browser(upgraded, countersign_session=upgraded.recorded["sign_in"]["session"])

    call_page, draft_page = (browser.get(link).raise_for_status() for link in upgraded.recorded["links"])

    assert "Held, with ünïcode" in call_page.text
    assert "helpdesk.refund_order" in draft_page.text


def test_a_password_and_a_recovery_code_sign_in(upgraded):
    browser, sign_in = open_browser(upgraded), upgraded.recorded["sign_in"]
    login_page = browser.get(upgraded.recorded["links"][0])

    code_page = submit_form(browser, login_page, login="admin@example.com", password=sign_in["password"])
    submit_form(browser, code_page, code=sign_in["recovery_code"])

    assert 'name="code"' in code_page.text
    assert "Held, with ünïcode" in browser.get(upgraded.recorded["links"][0]).text


def test_an_invitation_is_accepted(upgraded):
    browser = open_browser(upgraded)

    submit_form(browser, browser.get(upgraded.recorded["invitation_link"]), password="correct horse battery")

    assert upgraded.api["admin"].get("members/new@example.com").status_code == 200


def test_a_held_call_is_joined_by_a_repeat_and_runs_once(upgraded):
    call_id, body = upgraded.recorded["calls"]["held"], "Held, with ünïcode"
    assert upgraded.mcp["support"].ask("helpdesk_reply_to_ticket", ticket_id=1, body=body) == call_id

    approve_call(upgraded, call_id)

    assert (wait_for_call(upgraded, call_id), count_replies(upgraded, body)) == ("succeeded", 1)


def test_encrypted_arguments_and_headers_are_sent(upgraded):
    call_id = upgraded.recorded["calls"]["secret"]
    assert "argument-secret" not in json.dumps(get_call(upgraded, call_id))

    approve_call(upgraded, call_id)

    assert wait_for_call(upgraded, call_id) == "succeeded"
    (received,) = get_crm_calls(upgraded, password="argument-secret")
    assert received.headers["x-key"] == "header-secret"


def test_a_partly_approved_call_needs_only_its_second_approval(upgraded):
    call_id = upgraded.recorded["calls"]["partly_approved"]
    (hold,) = (h for h in upgraded.api["second"].get(f"approvals/{call_id}").json()["holds"] if h["quorum"] == 2)
    assert (hold["rule"], hold["approved"]) == ("Large refunds", ["reviewer@example.com"])

    approve_call(upgraded, call_id, "second")

    assert (wait_for_call(upgraded, call_id), upgraded.helpdesk.tickets[0].refunded) == ("succeeded", 89.5)


def test_a_window_keeps_its_total(upgraded):
    over_limit, within_limit = (
        upgraded.mcp["support"].call("helpdesk_refund_order", ticket_id=1, amount=amount) for amount in (11, 10)
    )

    assert (get_state(over_limit), get_state(within_limit)) == ("refused", "held")


def test_an_unknown_call_is_sent_again_only_on_request(upgraded):
    call_id = upgraded.recorded["calls"]["unknown"]
    assert (get_call(upgraded, call_id)["state"], get_crm_calls(upgraded, amount=5)) == ("unknown", [])

    upgraded.api["reviewer"].post(f"calls/{call_id}/settle", json={"verdict": "send_again"}).raise_for_status()

    assert (wait_for_call(upgraded, call_id), len(get_crm_calls(upgraded, amount=5))) == ("succeeded", 1)


def test_an_approved_call_is_sent_after_an_upgrade_and_unknown_after_a_restore(upgraded):
    call_state = wait_for_call(upgraded, upgraded.recorded["calls"]["approved"])

    expected = ("unknown", 0) if upgraded.is_restored else ("succeeded", 1)
    assert (call_state, len(get_crm_calls(upgraded, note="Approved"))) == expected


def test_a_stored_result_is_collected(upgraded):
    result = upgraded.mcp["support"].call("countersign_get_call", id=upgraded.recorded["calls"]["succeeded"])

    assert '{"note": "Succeeded"}' in [block.text for block in result.content]


def test_an_idempotency_key_returns_its_first_call(upgraded):
    body = {"agent": "crm.assistant", "tool": "crm.add_note", "arguments": {"note": "Keyed"}}

    repeated = upgraded.api["support"].post("calls", json=body, headers={"Idempotency-Key": "k1"}).json()

    assert (repeated["id"], repeated["state"]) == (upgraded.recorded["calls"]["keyed"], "succeeded")
    assert len(get_crm_calls(upgraded, note="Keyed")) == 1


def test_an_advance_approval_covers_only_its_arguments(upgraded):
    covered, other = (upgraded.mcp["member"].call("crm_add_note", note=note) for note in ("Covered", "Other"))

    assert (covered.is_error, len(get_crm_calls(upgraded, note="Covered")), get_state(other)) == (False, 1, "held")


def test_a_stored_quorum_takes_the_default_that_excludes_requesters(upgraded):
    definitions = [rule["definition"] for rule in get_items(upgraded.api["admin"], "rules")]

    assert [definition.get("second_person") for definition in definitions if "quorum" in definition] == [None]


def test_whoever_started_a_parked_run_cannot_approve_its_call(upgraded):
    run_id = upgraded.recorded["runs"]["steps"]
    call_id = get_items(upgraded.api["admin"], f"calls?run={run_id}&state=held")[0]["id"]

    assert upgraded.api["admin"].post(f"approvals/{call_id}/approve").status_code == 403


def test_a_parked_run_of_steps_resumes_with_its_stored_results(upgraded):
    run = wait_for_run(upgraded, upgraded.recorded["runs"]["steps"])

    assert (run["status"], count_replies(upgraded, "Step 2"), count_replies(upgraded, "Step 3")) == ("ok", 1, 1)


def test_a_parked_model_run_resumes_with_its_transcript(upgraded):
    run = wait_for_run(upgraded, upgraded.recorded["runs"]["model"])

    assert (run["status"], run["output"], count_replies(upgraded, "From the model")) == ("ok", "Model output", 1)
    request = upgraded.provider.requests[-1]
    assert [message["role"] for message in request.body["messages"]][-3:] == ["user", "assistant", "tool"]
    assert request.headers["authorization"] == "Bearer provider-secret"


def test_a_chat_continues_with_its_history(upgraded):
    admin = upgraded.api["admin"]
    thread_id = admin.get(f"runs/{upgraded.recorded['runs']['chat']}").json()["thread_id"]

    run_id = admin.post(f"threads/{thread_id}/messages", json={"text": "Second message"}).json()["id"]

    assert wait_for_run(upgraded, run_id)["status"] == "ok"
    contents = [message["content"] for message in upgraded.provider.requests[-1].body["messages"]]
    assert contents[-3:] == ["First message", "Model output", "Second message"]


def test_a_standing_agent_runs_from_its_stored_declaration(upgraded):
    run_id = upgraded.api["admin"].post("standing-agents/digest/runs").raise_for_status().json()["id"]

    run = wait_for_run(upgraded, run_id)

    assert (run["status"], run["called_tools"]) == ("ok", ["helpdesk.list_tickets"])


def test_pending_deliveries_are_sent_with_the_stored_secret(upgraded):
    pending_ids = {delivery["id"] for delivery in upgraded.recorded["deliveries"] if delivery["state"] == "queued"}

    def get_delivered_ids():
        return {item["id"] for item in get_items(upgraded.api["admin"], "deliveries") if item["state"] == "delivered"}

    wait_until(lambda: pending_ids <= get_delivered_ids(), 90)

    webhook = Webhook(upgraded.recorded["webhook_secret"])
    subject_ids = {webhook.verify(*request)["data"]["subject"]["id"] for request in upgraded.webhook_requests}
    assert set(upgraded.recorded["calls"].values()) <= subject_ids


def test_the_file_still_owns_its_rows_and_overrides_stay(upgraded):
    admin, file_path = upgraded.api["admin"], upgraded.install.folder / "acme.yaml"
    assert "No changes." in upgraded.install.command("apply", file_path).stdout

    file = json.loads(file_path.read_text())
    file["members"] = [member for member in file["members"] if member["email"] != "operator@example.com"]
    file["agents"][0]["name"] = "Renamed in the file"
    file["standing_agents"][0]["description"] = "Changed in the file"
    upgraded.install.apply(file)

    agent, digest = admin.get("agents/crm.assistant").json(), admin.get("standing-agents/digest").json()
    assert (agent["name"], agent["description"]) == ("Renamed in the file", "From the console")
    assert (digest["description"], digest["cron"], digest["mismatch"]) == ("Changed in the file", "5 3 29 2 *", True)
    assert admin.get("members/operator@example.com").json()["state"] != "active"
    assert admin.get("servers/drive").json()["active"]
