from datetime import timedelta
from io import StringIO

import pytest
import time_machine
from django.core.management import call_command
from django.test import Client
from django.utils import timezone

from accounts.models import Invitation, Member, User
from harness.servers import find_free_port
from tests.support.errors import get_error_reason
from tests.support.people import add_second_factor, follow_invitation, get_organization_slugs, set_password, sign_in

ADMIN_CHOSEN_PASSWORD = "the admin's own choice"


def create_invitation_link(org, username="new", **fields):
    response = org.api("admin").post("invitations", json={"email": f"{username}@example.com", **fields})
    assert response.status_code == 201, response.text
    return response.json()["link"]


def run_invite_command(*args):
    call_command("invite", *args, stdout=(output := StringIO()))
    return output.getvalue().strip()


def test_an_admin_invites_someone_who_joins_with_the_roles_in_a_browser(acme, page):
    acme.sign_in(page, "admin", "/members/")
    page.get_by_role("link", name="Invite someone").click()
    page.get_by_label("Email").fill("New@Example.com")
    page.get_by_label("reviewer").check()
    page.get_by_role("button", name="Make the link").click()
    link = page.locator("#link").inner_text()

    page.context.clear_cookies()
    page.goto(acme.site + link[link.index("/invitations/") :])
    page.get_by_label("Choose a password").fill("a long passphrase")
    page.get_by_role("button", name="Join Acme").click()
    page.get_by_role("link", name="new@example.com").wait_for()

    assert acme.member("new").role_names == {"user", "reviewer"}
    assert get_organization_slugs(sign_in("new", "a long passphrase")) == {"acme"}


def test_a_link_works_once_and_a_weak_password_does_not_use_it_up(acme):
    link = create_invitation_link(acme)

    assert "too short" in follow_invitation(link, "short").answer.text
    assert get_organization_slugs(follow_invitation(link)) == {"acme"}
    assert follow_invitation(link, "another passphrase").answer.status_code == 404


@pytest.mark.parametrize("closure_cause", ["expired", "withdrawn", "replaced", "inviter demoted"])
def test_a_link_that_has_ended_makes_no_member(acme, closure_cause):
    link, api, elapsed = create_invitation_link(acme, roles=["admin"]), acme.api("admin"), timedelta(0)
    if closure_cause == "expired":
        elapsed = timedelta(days=7, minutes=1)
    elif closure_cause == "withdrawn":
        api.delete(f"invitations/{api.get('invitations').json()['items'][0]['id']}")
    elif closure_cause == "replaced":
        create_invitation_link(acme)
    else:
        api.put("members/second@example.com/roles/admin")
        api.delete("members/admin@example.com/roles/admin")

    with time_machine.travel(timezone.now() + elapsed):
        assert follow_invitation(link).answer.status_code == 404
    assert not Member.objects.filter(name="new@example.com").exists()


def test_with_mail_the_link_goes_to_the_mailbox_and_not_to_the_admin(acme, mailbox):
    assert create_invitation_link(acme) is None

    assert mailbox[0]["To"] == "new@example.com"
    assert get_organization_slugs(follow_invitation(mailbox.link())) == {"acme"}


def test_an_invitation_that_cannot_be_mailed_says_so_and_is_withdrawn(acme, mailbox, settings):
    settings.EMAIL_PORT = find_free_port()

    response = acme.api("admin").post("invitations", json={"email": "new@example.com"})

    assert (response.status_code, Invitation.objects.count()) == (422, 0)
    assert get_error_reason(response) == "invitation_mail_failed" and "new@example.com" in response.text


def test_the_command_lets_in_someone_whom_a_file_added(acme, globex):
    assert get_organization_slugs(follow_invitation(run_invite_command(" Reviewer@example.com", "--org", "acme"))) == {
        "acme",
        "globex",
    }


def test_the_command_keeps_a_second_factor_unless_told_to_reset(acme):
    set_password("member")
    add_second_factor(old_session := sign_in("member"))

    assert "Enter your code" in follow_invitation(run_invite_command("member@example.com", "--org", "acme")).answer.text
    assert get_organization_slugs(
        follow_invitation(run_invite_command("member@example.com", "--org", "acme", "--reset"))
    ) == {"acme"}
    assert get_organization_slugs(old_session) == set()


@pytest.mark.parametrize("account", ["has a password", "is known to another organization", "is the operator"])
def test_an_admins_link_cannot_set_the_password_of_an_account_that_is_not_theirs_to_give(acme, globex, account):
    user = User.objects.get_or_create_by_email("victim@example.com")
    if account == "has a password":
        set_password("victim")
    elif account == "is the operator":
        User.objects.filter(pk=user.pk).update(is_superuser=True)
    else:
        globex.apply(members=[*globex.file["members"], {"email": user.email}])

    assert (
        get_organization_slugs(follow_invitation(create_invitation_link(acme, "victim"), ADMIN_CHOSEN_PASSWORD))
        == set()
    )
    assert get_organization_slugs(sign_in("victim", ADMIN_CHOSEN_PASSWORD)) == set()


def test_someone_with_an_account_signs_in_to_accept(acme, globex):
    owner_client = follow_invitation(run_invite_command("new@example.com", "--org", "globex"))
    link = create_invitation_link(acme)

    assert "Sign in to accept" in Client().get(link).text
    assert get_organization_slugs(owner_client) == {"globex"}
    owner_client.post(link, {"accept": ""})
    assert get_organization_slugs(owner_client) == {"acme", "globex"}


def test_an_account_that_an_admin_claimed_opens_no_organization_that_adds_the_address_later(acme, globex):
    previous_holder = follow_invitation(create_invitation_link(acme, "victim"), ADMIN_CHOSEN_PASSWORD)

    create_invitation_link(globex, "victim")
    globex.apply(members=[*globex.file["members"], {"email": "victim@example.com", "roles": ["admin"]}])
    previous_holder.post(
        "/o/acme/accounts/password/",
        {
            "oldpassword": ADMIN_CHOSEN_PASSWORD,
            "password1": ADMIN_CHOSEN_PASSWORD * 2,
            "password2": ADMIN_CHOSEN_PASSWORD * 2,
        },
    )

    assert (
        get_organization_slugs(previous_holder)
        == get_organization_slugs(sign_in("victim", ADMIN_CHOSEN_PASSWORD * 2))
        == {"acme"}
    )
    assert previous_holder.get("/members/?org=globex").status_code == 403


def test_the_owner_of_the_mailbox_takes_such_an_account_back(acme, globex, request):
    previous_holder = follow_invitation(create_invitation_link(acme, "victim"), ADMIN_CHOSEN_PASSWORD)
    mailbox = request.getfixturevalue("mailbox")

    create_invitation_link(globex, "victim")

    assert get_organization_slugs(follow_invitation(mailbox.link())) == {"acme", "globex"}
    assert (
        get_organization_slugs(previous_holder)
        == get_organization_slugs(sign_in("victim", ADMIN_CHOSEN_PASSWORD))
        == set()
    )


def test_a_password_that_an_admin_handed_over_does_not_reach_a_second_organization(acme, globex):
    previous_holder = follow_invitation(create_invitation_link(acme, "victim"), ADMIN_CHOSEN_PASSWORD)
    victim, link = sign_in("victim", ADMIN_CHOSEN_PASSWORD), create_invitation_link(globex, "victim")

    victim.post(link, {"accept": ""})
    assert get_organization_slugs(victim) == {"acme"}

    assert get_organization_slugs(follow_invitation(link, client=victim)) == {"acme", "globex"}
    assert (
        get_organization_slugs(previous_holder)
        == get_organization_slugs(sign_in("victim", ADMIN_CHOSEN_PASSWORD))
        == set()
    )


def test_a_suspended_member_cannot_come_back_by_invitation(acme):
    link = create_invitation_link(acme, "member")
    acme.api("admin").post("members/member@example.com/suspend")

    assert follow_invitation(link).answer.status_code == 404
    assert acme.api("admin").post("invitations", json={"email": "member@example.com"}).status_code == 409
