import re

from harness.clients import get_text

REPLY = {"ticket_id": 1, "body": "Hello"}
LONG = {"name": "Long", "tool_codes": ["helpdesk.reply_to_ticket"], "when": "size(args.body) > 3", "effect": "deny"}


def test_a_refusal_links_to_the_page_that_explains_it(acme, site):
    acme.apply(rules=[LONG])
    refusal = get_text(acme.mcp("support").call("helpdesk_reply_to_ticket", **REPLY))

    page = acme.pages("support").get(re.search(r"/why/\S+", refusal)[0])

    assert page.context["explanation"].verdict.gate == "rule"
    assert "size(args.body) &gt; 3" in page.text


def test_every_gate_answers_also_after_the_first_that_refuses(acme):
    params = {"member": "Reviewer@example.com ", "tool": "helpdesk/refund_order"}

    explanation = acme.api("admin").post("why", json=params).json()
    page = acme.pages("admin").get("/why/", params).text

    assert (explanation["action"], explanation["gate"], explanation["owner"]) == (
        "refuse",
        "user_grant",
        "helpdesk.assistant",
    )
    assert [gate["passed"] for gate in explanation["gates"]] == [True, False, True, False]
    assert "helpdesk.order.refund" in explanation["gates"][3]["reason"]
    assert "/agents/helpdesk.assistant/own/?member=reviewer%40example.com" in page


def test_a_rule_that_needs_arguments_is_judged_once_they_are_given(acme):
    acme.apply(rules=[LONG])

    def get_outcome(**overrides):
        params = {"member": "support@example.com", "tool": "helpdesk_reply_to_ticket"} | overrides
        explanation = acme.api("admin").post("why", json=params).json()
        return explanation["action"], explanation["rules"][0]["outcome"]

    assert get_outcome() == ("hold", "depends")
    assert get_outcome(arguments=REPLY) == ("refuse", "matched")
    assert get_outcome(arguments=REPLY | {"body": "Hi"}) == ("hold", "not_matched")


def test_what_a_members_client_sees_is_what_it_lists(acme):
    first = acme.api("admin").get("why/listing?member=support@example.com&limit=3").json()
    rest = acme.api("support").get(f"why/listing?after={first['next']}").json()

    listed = acme.mcp("support").tools().keys() - {"countersign_get_call"}
    assert [tool["mcp_name"] for tool in first["items"] + rest["items"]] == sorted(listed)
    assert rest["next"] is None


def test_only_an_admin_asks_about_someone_else(acme):
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY)

    for who in ("reviewer", "auditor"):
        assert acme.pages(who).get("/why/?member=support@example.com").status_code == 403
        assert acme.pages(who).get(f"/why/?call={call_id}").status_code == 403
        assert acme.api(who).get("why/listing?member=nobody").status_code == 403


def test_a_bad_question_is_explained(acme):
    def get_page_text(**query):
        return acme.pages("admin").get("/why/", {"tool": "helpdesk.get_ticket"} | query).text

    assert "has no member" in get_page_text(member="nobody")
    assert "There is no tool nothing" in get_page_text(tool="nothing")
    assert "This is not JSON" in get_page_text(arguments="{")
    assert "Give an object" in get_page_text(arguments="[1]")
    assert "NaN" in get_page_text(arguments='{"ticket_id": NaN}')
    assert "not the id of a call" in get_page_text(call="7")
