"""Every route that deactivates a member revokes the same access, and none removes the last admin."""

from calls.models import Call
from harness.clients import create_rest_client
from tests.provisioning.test_publish import upload_file
from tests.support.people import set_password


def test_a_member_whom_reconciling_takes_out_loses_their_tokens_and_held_calls(acme):
    api = acme.api("admin")
    acme.apply(members=[item for item in acme.file["members"] if not item["email"].startswith("member")])
    api.post("members/member@example.com/reinstate").raise_for_status()
    acme.apply()
    api.put("members/member@example.com/roles/support").raise_for_status()
    member_api = acme.api("member")
    member_api.put("agents/helpdesk.assistant/opt-in", json={}).raise_for_status()
    call_id = acme.mcp("member").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")

    mismatches = api.get("file-mismatches").json()["items"]
    (mismatch,) = [item for item in mismatches if item["subject"] == "member member@example.com"]
    api.post(f"file-mismatches/{mismatch['id']}/reconcile", json={"keep": "file"}).raise_for_status()
    api.post("members/member@example.com/reinstate").raise_for_status()

    assert (Call.objects.get(pk=call_id).state, member_api.get("me").status_code) == ("cancelled", 401)


def test_an_admin_who_has_not_joined_does_not_take_the_place_of_the_last_one_who_has(acme):
    set_password("admin")
    api = acme.api("admin")
    api.put("members/second@example.com/roles/admin").raise_for_status()
    successor = {"org": "acme", "members": [{"email": "new@example.com", "roles": ["admin"]}]}

    assert api.delete("members/admin@example.com/roles/admin").status_code == 409
    assert upload_file(api, "apply", successor).status_code == 409

    set_password("second")
    assert api.delete("members/admin@example.com/roles/admin").status_code == 200


def test_the_hosts_operator_can_name_an_admin_who_has_yet_to_join(acme):
    set_password("admin")

    acme.apply(members=[{"email": "new@example.com", "roles": ["admin"]}])

    assert acme.member("new").has_role("admin") and not acme.member("admin").active


def test_a_service_accounts_token_is_no_way_back_in_for_whoever_issued_it(acme):
    admin = acme.api("admin")
    admin.put("members/second@example.com/roles/admin").raise_for_status()
    token_request = {"label": "Script", "scope": "api", "member": "briefings"}
    revoked_secret, valid_secret = (
        acme.api(username).post("tokens", json=token_request).json()["secret"] for username in ("second", "admin")
    )
    suspend_page = acme.pages("admin").get(f"/members/{acme.member('second').pk}/suspend/")

    admin.post("members/second@example.com/suspend").raise_for_status()

    assert "issued by them for briefings" in suspend_page.text
    assert [
        create_rest_client(acme.site, secret).get("me").status_code for secret in (revoked_secret, valid_secret)
    ] == [401, 200]
