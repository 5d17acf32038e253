import pytest
from django.db import connection
from playwright.sync_api import expect

from calls.models import Call
from catalog.models import Tool
from runs.engine import advance_run
from runs.models import Entry, Run
from tests.runs.support import LIST, REPLY, approve_held_calls, update_test_agent
from tests.support.mcp_servers import Upstream, build_tool
from tests.support.provider import PROVIDERS, script_text, script_tool_calls

HELLO = script_tool_calls("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")


def send_message(api, text, thread=None, agent="helpdesk.assistant"):
    path, body = (f"threads/{thread}/messages", {}) if thread else ("threads", {"agent": agent})
    run = api.post(path, json=body | {"text": text}).raise_for_status().json()
    advance_run(run["id"])
    return api.get(f"runs/{run['id']}").json()


def test_a_thread_shows_its_calls_and_goes_on_by_itself_after_an_approval(acme, helpdesk, provider, worker, page):
    provider.bind(acme)
    provider.script(script_tool_calls("helpdesk_list_tickets"), HELLO, script_text("I sent <b>Hello</b>."))
    acme.sign_in(page, "support", "/chat/")

    page.get_by_label("Message").fill("Answer the late parcel")
    page.keyboard.press("Enter")
    thread = page.get_by_role("log")
    expect(thread).to_contain_text("Waiting for approval", timeout=60_000)
    page.get_by_label("Message").fill("Half a thought")
    page.keyboard.press("Enter")
    expect(page.locator(".toasts")).to_contain_text("was not sent")
    call = Call.objects.get(state="held")
    acme.api("reviewer").post(f"approvals/{call.pk}/approve").raise_for_status()

    expect(thread).to_contain_text("I sent <b>Hello</b>.", timeout=60_000)
    expect(thread).to_contain_text("Approved by reviewer@example.com")
    expect(thread).to_contain_text("List tickets")
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    assert (call.route, len(helpdesk.tickets[0].replies)) == ("chat", 1)


def test_chat_offers_what_the_member_could_call_including_tools_that_need_a_thread(acme, provider):
    provider.bind(acme)
    with acme.row.change_atomically():
        Tool.objects.filter(code=LIST).update(requires_thread=True)
    provider.script(script_text("Hello."))

    assert send_message(acme.api("member"), "Hi")["status"] == "ok"
    assert provider.requests[0].tools == ["helpdesk_get_ticket", "helpdesk_list_tickets"]


@pytest.mark.parametrize("kind", PROVIDERS)
def test_stopping_withdraws_the_write_and_the_thread_goes_on_with_its_memory(acme, provider, kind):
    provider.bind(acme, kind)
    provider.script(HELLO, script_text("Very well."))
    support = acme.api("support")
    run = send_message(support, "Greet them")
    assert support.post(f"threads/{run['thread_id']}/messages", json={"text": "And?"}).status_code == 409

    assert support.post(f"runs/{run['id']}/stop").json()["status"] == "failed"
    assert support.post(f"runs/{run['id']}/stop").status_code == 409

    assert Call.objects.get().state == "cancelled"
    assert send_message(support, "Never mind", run["thread_id"])["output"] == "Very well."
    assert "Greet them" in provider.requests[1].text and "ended before this call" in provider.requests[1].text


def test_asking_again_for_a_withdrawn_write_makes_a_new_call(acme, provider):
    provider.bind(acme)
    provider.script(HELLO)
    support = acme.api("support")
    run = send_message(support, "Greet them")
    support.post(f"runs/{run['id']}/stop").raise_for_status()

    assert send_message(support, "Greet them after all", run["thread_id"])["status"] == "waiting"
    assert list(Call.objects.order_by("id").values_list("state", flat=True)) == ["cancelled", "held"]


def test_a_thread_is_its_members_alone_and_can_be_deleted(acme, provider):
    provider.bind(acme)
    provider.script(script_text("A private answer."))
    member, admin = acme.api("member"), acme.api("admin")
    run = send_message(member, "A private question")
    thread = run["thread_id"]

    assert admin.post(f"threads/{thread}/messages", json={"text": "Hi"}).status_code == 404
    assert acme.pages("admin").get(f"/chat/{thread}/").status_code == 404
    assert admin.get(f"runs/{run['id']}/transcript").status_code == 403
    assert "A private" not in acme.pages("admin").get(f"/runs/{run['id']}/").text + admin.get(f"runs/{run['id']}").text
    assert [item["title"] for item in member.get("threads").json()["items"]] == ["A private question"]
    assert member.get(f"threads/{thread}/messages").json()["items"][0]["output"] == "A private answer."

    assert member.delete(f"threads/{thread}").status_code == 204
    assert "A private" not in acme.pages("member").get(f"/runs/{run['id']}/").text
    assert (Entry.objects.count(), Run.objects.get().total_tokens) == (0, 120)


def test_chat_says_what_stands_in_the_way_and_keeps_what_was_typed(acme, provider):
    def post_first_message(member_name, text="Hello there"):
        return acme.pages(member_name).post("/chat/", {"agent": "helpdesk.assistant", "text": text}).text

    assert "No model is set up" in post_first_message("member")
    provider.bind(acme)
    assert "Opt into an agent first" in post_first_message("reviewer")
    assert "Write what the agent should do" in post_first_message("member", " \r\n")
    assert "over the limit of 100,000" in post_first_message("member", "x" * 100_001)
    update_test_agent(acme, provider_binding="gone")
    assert "no provider binding gone" in post_first_message("member") and "Hello there" in post_first_message("member")
    assert not Run.objects.exists()


def test_opting_out_ends_a_chat_that_is_under_way(acme, provider):
    provider.bind(acme)
    provider.script(HELLO)
    run = send_message(acme.api("support"), "Greet them")
    approve_held_calls(acme)
    acme.apply(grants=[])

    advance_run(run["id"])

    assert (Run.objects.get().status, Run.objects.get().called_tools, len(provider.requests)) == ("refused", [REPLY], 1)


def test_a_secret_field_reaches_the_tool_and_no_page(acme, provider):
    secret = 'hunter"2-é'
    schema = {"type": "object", "properties": {"word": {"type": "string", "format": "password"}}}
    provider.bind(acme)
    provider.script(
        script_tool_calls("vault_open", word=secret), script_text(f"I used {secret}."), script_text(f"It was {secret}.")
    )
    member, pages = acme.api("member"), acme.pages("member")
    with Upstream([build_tool("open", "read", inputSchema=schema)]) as vault:
        acme.apply(**vault.sections("vault"))
        first = send_message(member, f"Open it with {secret}", agent=acme.file["agents"][0]["code"])
        second = send_message(member, "What was it?", first["thread_id"])

    assert (vault.calls[0].arguments, second["output"]) == ({"word": secret}, "It was (secret).")
    rendered = [
        pages.get(path).text
        for path in ("/chat/", f"/chat/{first['thread_id']}/", f"/runs/{first['id']}/", f"/runs/{second['id']}/")
    ]
    rendered += [member.get(path).text for path in ("threads", f"runs/{first['id']}/transcript", "runs.jsonl")]
    with connection.cursor() as cursor:
        for table in ("runs_run", "runs_entry", "runs_thread"):
            cursor.execute(f"SELECT * FROM {table}")
            rendered.append(str(cursor.fetchall()))
    assert [text for text in rendered if "hunter" in text] == []
    assert "Open it with (secret)" in rendered[1]
