from accounts.actions.organizations import get_first_account_url
from accounts.models import Member
from tests.support.people import follow_invitation


def test_the_link_makes_one_operator_and_then_stops_working(client):
    form = {"organization": "Acme Ltd", "email": " Owner@Example.com ", "password": "a long passphrase"}

    assert client.post(get_first_account_url(), form, follow=True).status_code == 200

    member = Member.objects.get(name="owner@example.com", org__slug="acme-ltd", user__is_superuser=True)
    assert member.role_names == {"user", "admin", "reviewer", "operator"}
    assert client.get(get_first_account_url()).status_code == 404


def test_an_admin_who_claimed_the_operators_address_first_keeps_no_way_into_it(acme, client):
    follow_invitation(acme.api("admin").post("invitations", json={"email": "owner@example.com"}).json()["link"])
    previous_holder = acme.api("owner")

    client.post(get_first_account_url(), {"email": "owner@example.com", "password": "a long passphrase"})

    assert previous_holder.post("organizations", json={"name": "Mine", "slug": "mine"}).status_code == 401
