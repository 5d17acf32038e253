import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.models import AuditEvent, Member, Role, User
from calls.models import Call
from harness.clients import create_rest_client
from schedules.actions import create_standing_agent
from schedules.definitions import StandingAgentDefinition
from schedules.models import StandingAgent
from tests.support.errors import get_error_reason
from tests.support.people import follow_invitation, get_organization_slugs

REPLY = {"ticket_id": 1, "body": "On its way."}
DIGEST = {
    "code": "digest",
    "name": "Daily digest",
    "agent": "helpdesk.assistant",
    "schedule": "0 9 * * *",
    "timezone": "UTC",
    "required_tools": ["helpdesk.list_tickets"],
    "steps": [{"tool": "helpdesk.list_tickets", "arguments": {}}],
}


def test_a_role_on_one_server_is_given_and_taken_and_holds_on_the_next_call(acme):
    admin, client, member = acme.pages("admin"), acme.mcp("member"), acme.member("member")
    assert "helpdesk_reply_to_ticket" not in client.tools()

    admin.post(member.get_absolute_url(), {"role": " Support ", "server": "helpdesk"})
    assert "helpdesk_reply_to_ticket" in client.tools()

    admin.post(f"/members/{member.pk}/take-role/", {"role": "support", "server": "helpdesk"})
    assert "helpdesk_reply_to_ticket" not in client.tools()


def test_bad_names_are_refused_with_the_reason(acme):
    api = acme.api("admin")

    bad_role = api.put("members/member@example.com/roles/a b")
    assert get_error_reason(bad_role) == "invalid_name" and "'a b' cannot name a role" in bad_role.text
    assert "no server 'crm'" in api.put("members/member@example.com/roles/support?server=crm").text
    bad_name = api.post("service-accounts", json={"name": "a@b.example"})
    assert get_error_reason(bad_name) == "invalid_name" and "'a@b.example' cannot name a service" in bad_name.text
    duplicate = api.post("service-accounts", json={"name": "Briefings"})
    assert (duplicate.status_code, get_error_reason(duplicate)) == (409, "service_account_name_taken")
    assert api.post("service-accounts", json={"name": "half", "roles": ["ok", "not ok"]}).status_code == 422
    assert api.get("members/half").status_code == 404
    assert get_error_reason(api.post("invitations", json={"email": "a\r\nBcc: b@example.com"})) == "invalid_email"


def test_suspending_by_email_ends_tokens_held_calls_and_the_session_at_once(acme):
    call_id, member_api, pages = (
        acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY),
        acme.api("support"),
        acme.pages("support"),
    )
    impact = acme.api("admin").get("members/support@example.com/impact").json()
    assert (len(impact["tokens"]), [call["id"] for call in impact["calls"]]) == (2, [call_id])

    assert acme.api("admin").post("members/Support@Example.com/suspend").json()["state"] == "suspended"

    assert Call.objects.get(pk=call_id).state == "cancelled"
    assert (
        create_rest_client(acme.site, acme.token("support", "mcp")).post(f"{acme.site}/mcp", json={}).status_code == 401
    )
    assert (member_api.get("me").status_code, get_organization_slugs(pages)) == (401, set())

    acme.apply()
    assert not acme.member("support").active

    assert acme.api("admin").post("members/support@example.com/reinstate").json()["roles"][0]["name"] == "support"
    assert (member_api.get("me").status_code, get_organization_slugs(pages)) == (401, {"acme"})


def test_the_page_shows_what_will_stop_and_hands_standing_agents_to_a_service_account(acme, page):
    create_standing_agent(StandingAgentDefinition(**DIGEST), by=acme.member("support"))
    acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY)
    acme.sign_in(page, "admin", "/members/")
    page.get_by_label("Email address").fill("supp")
    page.get_by_role("link", name="member@example.com").wait_for(state="detached")
    page.get_by_role("link", name="support@example.com").click()
    page.get_by_role("link", name="Suspend").click()

    for expected_text in ("1 token will be revoked", "1 waiting call will be cancelled", "Daily digest"):
        page.get_by_text(expected_text).wait_for()
    assert acme.member("support").active
    page.get_by_label("Keep them running as").select_option("briefings")
    page.get_by_role("button", name="Suspend support@example.com").click()

    page.get_by_text("has been suspended").wait_for()
    assert StandingAgent.objects.get().member.name == "briefings"


def test_a_hand_over_that_cannot_work_changes_nothing(acme):
    create_standing_agent(StandingAgentDefinition(**DIGEST), by=acme.member("support"))
    acme.api("admin").post("service-accounts", json={"name": "bare"})
    member_api = acme.api("support")

    response = acme.api("admin").post("members/support@example.com/suspend", json={"hand_to": "bare"})

    assert response.status_code == 422 and "digest cannot run as bare" in response.text
    assert member_api.get("me").status_code == 200


def test_someone_removed_and_invited_again_starts_with_nothing(acme):
    api = acme.api("admin")
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", **REPLY)

    assert api.delete("members/support@example.com").status_code == 204
    assert api.get("members/support@example.com").status_code == 404
    assert Call.objects.get(pk=call_id).member.name == "support@example.com"

    assert get_organization_slugs(
        follow_invitation(api.post("invitations", json={"email": "support@example.com"}).json()["link"])
    )
    assert api.get("members/support@example.com").json()["roles"] == []
    assert not acme.member("support").grants.filter(active=True).exists()


ADMIN_REMOVAL_ROUTES = [("POST", "members/{}/suspend"), ("DELETE", "members/{}"), ("DELETE", "members/{}/roles/Admin")]


@pytest.mark.parametrize(("method", "route"), ADMIN_REMOVAL_ROUTES)
def test_the_last_admin_stays(acme, method, route):
    api = acme.api("admin")
    api.put("members/briefings/roles/admin")
    api.put("members/member@example.com/roles/admin?server=helpdesk")

    response = api.request(method, route.format("admin@example.com"))

    assert (response.status_code, get_error_reason(response)) == (409, "last_admin")
    assert api.get("members").status_code == 200


@pytest.mark.parametrize(("method", "route"), ADMIN_REMOVAL_ROUTES)
def test_admins_who_all_leave_at_once_leave_one(acme, method, route):
    names = ["admin", "reviewer", "second", "operator", "auditor"]
    for name in names:
        acme.api("admin").put(f"members/{name}@example.com/roles/admin")
    clients, barrier = {name: acme.api(name) for name in names}, Barrier(len(names))

    def remove_admin(name):
        barrier.wait()
        return clients[name].request(method, route.format(f"{name}@example.com")).status_code

    with ThreadPoolExecutor(len(names)) as pool:
        statuses = list(pool.map(remove_admin, names))

    assert statuses.count(409) == 1
    assert Role.objects.filter(name="admin", active=True, member__active=True).count() == 1


def test_a_service_account_gets_a_token_that_is_shown_once_and_revoked(acme):
    admin = acme.pages("admin")
    address = admin.post("/members/service-accounts/new/", {"name": "Nightly"}).url

    issued = admin.post(address, {"label": "Cron", "scope": "api", "days": 30}).text
    secret = re.search(r'id="secret">([^<]+)', issued)[1]
    assert create_rest_client(acme.site, secret).get("me").json()["name"] == "nightly"
    assert secret not in admin.get(address).text

    admin.post(re.search(r"/tokens/\d+/revoke/", issued)[0])
    assert create_rest_client(acme.site, secret).get("me").status_code == 401
    assert AuditEvent.objects.get(action="token.revoked").actor == "admin@example.com"


def test_an_admin_opts_a_service_account_into_an_agent_on_its_page(acme, page):
    acme.api("admin").post("service-accounts", json={"name": "nightly"})
    acme.sign_in(page, "admin", acme.member("nightly").get_absolute_url())
    assert "helpdesk_list_tickets" not in acme.mcp("nightly").tools()

    page.get_by_role("button", name="Opt in to").click()

    page.get_by_role("link", name="Narrow the tools").wait_for()
    assert "helpdesk_list_tickets" in acme.mcp("nightly").tools()


def test_another_organizations_members_tokens_and_invitations_do_not_exist(acme, globex):
    other_org_api = globex.api("admin")
    invitation = other_org_api.post("invitations", json={"email": "new@example.com"}).json()["invitation"]["id"]
    token, member = other_org_api.get("tokens").json()["items"][0]["id"], globex.member("member").pk
    pages, api = acme.pages("admin"), acme.api("admin")

    assert {api.delete(path).status_code for path in (f"tokens/{token}", f"invitations/{invitation}")} == {404}
    paths = [f"/members/{member}/{verb}" for verb in ("", "suspend/", "remove/", "reinstate/", "take-role/")]
    paths += [f"/tokens/{token}/revoke/", *(f"/members/invitations/{invitation}/{v}/" for v in ("again", "withdraw"))]
    assert {pages.post(path).status_code for path in paths} == {404}


def test_a_thousand_members_take_as_many_queries_as_seven(acme, client):
    pages, headers = acme.pages("admin"), {"Authorization": f"Bearer {acme.token('admin', 'api')}"}

    def count_queries():
        counts = []
        for path in (
            "/members/",
            "/members/?role=reviewer",
            acme.member("member").get_absolute_url(),
            "/api/v1/members",
        ):
            pages.get(path, headers=headers)
            with CaptureQueriesContext(connection) as captured:
                assert pages.get(path, headers=headers).status_code == 200
            counts.append(len([query for query in captured if not query["sql"].startswith("UPDATE")]))
        return counts

    baseline_counts, org = count_queries(), acme.row
    with org.change_atomically():
        users = User.objects.bulk_create(User(email=f"p{number}@example.com") for number in range(1000))
        added = Member.objects.bulk_create(Member(org=org, user=user, name=user.email) for user in users)
        Role.objects.bulk_create(Role(org=org, member=member, name="reviewer") for member in added)

    assert count_queries() == baseline_counts
    first = acme.api("admin").get("members?limit=1000").json()
    assert len(acme.api("admin").get("members", params={"after": first["next"]}).json()["items"]) == 8
