"""Work that depends on a member's access is listed before the access is revoked, and is never restored."""

import pytest
from django.test import Client

from accounts.models import Member, Role
from calls.models import Call
from catalog.models import Server, Tool
from harness.bank import request_payment
from harness.clients import create_rest_client
from runs.engine import advance_run
from runs.models import Run
from tests.approvals.conftest import get_call_state
from tests.schedules.test_scheduler import BRIEFING, REPLIES
from tests.support.dispatch import dispatch_approved_calls

REVIEWER = "members/reviewer@example.com"


def suspend_and_reinstate(org):
    org.api("admin").post(f"{REVIEWER}/suspend").raise_for_status()
    org.api("admin").post(f"{REVIEWER}/reinstate").raise_for_status()


def toggle_role_over_rest(org):
    org.api("admin").delete(f"{REVIEWER}/roles/reviewer").raise_for_status()
    org.api("admin").put(f"{REVIEWER}/roles/reviewer").raise_for_status()


def toggle_role_on_page(org):
    pages, url = org.pages("admin"), org.member("reviewer").get_absolute_url()
    assert pages.post(f"{url}take-role/", {"role": "reviewer"}).status_code == 302
    assert pages.post(url, {"role": "reviewer"}).status_code == 302


def toggle_role_in_file(org):
    org.change_member("reviewer", roles=[])
    org.change_member("reviewer", roles=["reviewer"])


def toggle_member_in_file(org):
    members = org.file["members"]
    org.apply(members=[member for member in members if member["email"] != "reviewer@example.com"])
    org.apply(members=members)


def reinstate_after_earlier_release(org):
    """Release 0.1.0 left the approvals of a suspended member in place."""
    with org.row.change_atomically():
        Member.objects.filter(name="reviewer@example.com").update(active=False)
    org.api("admin").post(f"{REVIEWER}/reinstate").raise_for_status()


def create_advance_approval(org):
    body = {"member": "support@example.com", "tool": "bank.unsafe", "hours": 1}
    org.api("reviewer").post("advance-approvals", json=body).raise_for_status()


def issue_service_token(org, issuer, service_account):
    body = {"label": "Script", "scope": "api", "member": service_account}
    return create_rest_client(org.site, org.api(issuer).post("tokens", json=body).json()["secret"])


@pytest.fixture
def two_admins(firm):
    firm.change_member("second", roles=["admin"])
    firm.apply(service_accounts=[{"name": "billing", "roles": ["admin"], "agents": ["bank.clerk"]}])
    return firm


@pytest.mark.parametrize(
    "revoke_and_restore",
    [
        suspend_and_reinstate,
        toggle_role_over_rest,
        toggle_role_on_page,
        toggle_role_in_file,
        toggle_member_in_file,
        reinstate_after_earlier_release,
    ],
)
@pytest.mark.usefixtures("decision_route")
def test_restoring_access_restores_no_approval(firm, bank, revoke_and_restore):
    call = firm.create_approved_call()
    create_advance_approval(firm)

    revoke_and_restore(firm)
    dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("held", [])
    assert request_payment(firm.api("support"), "b", "unsafe").json()["state"] == "held"
    assert "no longer counts" in firm.pages("admin").get(call.get_absolute_url()).text


@pytest.mark.usefixtures("decision_route")
def test_reconciling_a_role_away_voids_its_approvals(firm, bank):
    firm.change_member("reviewer", roles=[])
    admin = firm.api("admin")
    admin.put(f"{REVIEWER}/roles/reviewer").raise_for_status()
    firm.apply()
    call = firm.create_approved_call()
    assert "approvals voided: bank.keyed" in firm.pages("admin").get("/publish/mismatches/").text

    (mismatch,) = admin.get("file-mismatches").json()["items"]
    admin.post(f"file-mismatches/{mismatch['id']}/reconcile", json={"keep": "file"}).raise_for_status()
    firm.change_member("reviewer", roles=["reviewer"])
    dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("held", [])
    assert admin.get(f"calls/{call.pk}").json()["decisions"][0]["voided_at"] is not None


@pytest.mark.usefixtures("decision_route")
def test_approvals_remain_valid_while_another_role_covers_the_server(firm, bank):
    call = firm.create_approved_call()
    create_advance_approval(firm)

    firm.change_member("reviewer", roles=[{"role": "reviewer", "server": "bank"}])
    dispatch_approved_calls(call)

    assert get_call_state(call) == "succeeded"
    assert [advance["in_force"] for advance in firm.api("admin").get("advance-approvals").json()["items"]] == [True]


def test_a_pending_resend_ends_with_the_reviewer_who_requested_it(firm, bank):
    bank.plan["a"] = ["drop"]
    call = firm.create_held_call(mode="unsafe")
    firm.approve(call, "second").raise_for_status()
    dispatch_approved_calls(call)
    firm.api("reviewer").post(f"calls/{call.pk}/settle", json={"verdict": "send_again"}).raise_for_status()

    suspend_and_reinstate(firm)
    dispatch_approved_calls(call)

    assert (get_call_state(call), bank.arrivals) == ("unknown", ["a"])


def test_suspension_cancels_calls_made_with_tokens_that_the_member_issued(two_admins):
    admin = two_admins.api("admin")
    call_ids = [
        request_payment(issue_service_token(two_admins, issuer, "billing"), issuer).json()["id"]
        for issuer in ("second", "admin")
    ]

    impact = admin.get("members/second@example.com/impact").json()
    admin.post("members/second@example.com/suspend").raise_for_status()

    assert [Call.objects.get(pk=call_id).state for call_id in call_ids] == ["cancelled", "held"]
    assert [call["id"] for call in impact["calls"]] == call_ids[:1]


def test_a_call_for_an_inactive_token_issuer_is_not_sent(two_admins, bank):
    call = Call.objects.get(pk=request_payment(issue_service_token(two_admins, "second", "billing"), "a").json()["id"])
    with two_admins.row.change_atomically():  # the state after a suspension in release 0.1.0
        Member.objects.filter(name="second@example.com").update(active=False)

    two_admins.approve(call).raise_for_status()
    dispatch_approved_calls(call)

    assert (get_call_state(call), call.gate, bank.arrivals) == ("refused", "member", [])


@pytest.mark.parametrize("use_service_token", [False, True])
@pytest.mark.parametrize(
    "requests",
    [[("POST", "suspend"), ("POST", "reinstate")], [("DELETE", "roles/admin"), ("PUT", "roles/admin")]],
    ids=["suspension", "role"],
)
def test_restoring_an_admin_restores_no_invitation_or_service_token(two_admins, requests, use_service_token):
    service = issue_service_token(two_admins, "second", "billing")
    inviter = service if use_service_token else two_admins.api("second")
    link = inviter.post("invitations", json={"email": "new@example.com", "roles": ["admin"]}).json()["link"]

    for method, route in requests:
        two_admins.api("admin").request(method, f"members/second@example.com/{route}").raise_for_status()

    Client().post(link, {"password": "correct horse battery"})
    assert not Role.objects.filter(member__name="new@example.com").exists()
    assert service.get("me").status_code == 401


def test_the_impact_lists_approvals_and_invitations_and_changes_nothing(firm):
    firm.change_member("reviewer", roles=["reviewer", "admin"])
    call = firm.create_approved_call()
    create_advance_approval(firm)
    firm.api("reviewer").post("invitations", json={"email": "new@example.com"}).raise_for_status()
    pages, url = firm.pages("admin"), firm.member("reviewer").get_absolute_url()

    def list_items(path):
        html = pages.get(url + path).text
        return [text in html for text in (call.get_absolute_url(), "bank.unsafe", "new@example.com")]

    def count_impact(**query):
        impact = firm.api("admin").get(f"{REVIEWER}/impact", params=query).json()
        return [len(impact[key]) for key in ("decisions", "advance_approvals", "invitations")]

    assert list_items("suspend/") == [True, True, True]
    assert list_items("take-role/?role=reviewer") == [True, True, False]
    assert list_items("take-role/?role=admin") == [False, False, True]
    assert (count_impact(), count_impact(role="reviewer")) == ([1, 1, 1], [1, 1, 0])
    members = [member for member in firm.file["members"] if member["email"] != "reviewer@example.com"]
    (note,) = [note for note in firm.apply(dry_run=True, members=members).notes if "reviewer@example.com" in note]
    assert all(text in note for text in ("bank.keyed", "bank.unsafe", "new@example.com"))
    dispatch_approved_calls(call)
    assert get_call_state(call) == "succeeded"


def test_a_members_run_and_standing_agent_do_not_resume_after_reinstatement(acme):
    support, admin = acme.api("support"), acme.api("admin")
    support.post("standing-agents", json=BRIEFING | {"run_as": ""}).raise_for_status()
    run_id = support.post("standing-agents/briefing/runs").json()["id"]

    admin.post("members/support@example.com/suspend").raise_for_status()
    admin.post("members/support@example.com/reinstate").raise_for_status()
    advance_run(run_id)

    assert (Run.objects.get(pk=run_id).status, Call.objects.filter(run_id=run_id).count()) == ("failed", 0)
    standing = admin.get("standing-agents/briefing").json()
    assert (standing["paused"], standing["next_fire_at"]) == (True, None)


def test_a_service_accounts_standing_agent_outlives_its_author(acme):
    admin = acme.api("admin")
    admin.put("members/second@example.com/roles/admin").raise_for_status()
    acme.api("second").post("standing-agents", json=REPLIES).raise_for_status()
    run_id = acme.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)

    admin.post("members/second@example.com/suspend").raise_for_status()

    assert (Run.objects.get(pk=run_id).status, Call.objects.get().state) == ("waiting", "held")
    assert admin.get("standing-agents/briefing").json()["paused"] is False


def test_suspension_stops_a_run_that_the_member_started(acme):
    acme.apply(standing_agents=[REPLIES])
    admin = acme.api("admin")
    run_id = acme.api("operator").post("standing-agents/briefing/runs").json()["id"]
    advance_run(run_id)

    impact = admin.get("members/operator@example.com/impact").json()
    admin.post("members/operator@example.com/suspend").raise_for_status()

    assert (Run.objects.get(pk=run_id).status, Call.objects.get().state) == ("failed", "cancelled")
    assert (len(impact["runs"]), len(impact["calls"])) == (1, 1)


def test_replacing_a_service_account_in_the_file_does_not_pause_its_standing_agent(acme):
    acme.apply(standing_agents=[BRIEFING])

    acme.apply(
        service_accounts=[acme.file["service_accounts"][0] | {"name": "reports"}],
        standing_agents=[BRIEFING | {"run_as": "reports"}],
    )

    assert acme.api("admin").get("standing-agents/briefing").json()["next_fire_at"] is not None


def test_a_hand_over_to_an_account_without_the_credential_is_refused(acme):
    support, admin = acme.api("support"), acme.api("admin")
    support.post("standing-agents", json=BRIEFING | {"run_as": ""}).raise_for_status()
    with acme.row.change_atomically():
        Server.objects.update(member_auth="token")
        Tool.objects.update(auth="")

    def suspend():
        return admin.post("members/support@example.com/suspend", json={"hand_to": "briefings"})

    refusal = suspend()
    assert (refusal.status_code, acme.member("support").active) == (422, True)
    assert "credential for helpdesk" in refusal.text
    acme.api("briefings").put("credentials/helpdesk", json={"token": "secret"}).raise_for_status()
    assert suspend().status_code == 200


def test_an_admin_sees_the_dependent_approvals_before_taking_a_role_away(firm, slow_page):
    call = firm.create_approved_call()
    create_advance_approval(firm)
    firm.sign_in(slow_page, "admin", firm.member("reviewer").get_absolute_url())

    slow_page.get_by_role("link", name="Take away reviewer").click()
    slow_page.get_by_role("heading", name="1 approval will no longer count").wait_for()
    slow_page.get_by_role("heading", name="1 advance approval will end").wait_for()
    assert firm.member("reviewer").has_role("reviewer")
    slow_page.get_by_role("button", name="Take away reviewer").click()

    slow_page.get_by_text("Only user, which every member holds.").wait_for()
    assert call.decisions.get().voided_at is not None
