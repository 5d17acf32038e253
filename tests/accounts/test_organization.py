import pytest

from accounts.models import AuditEvent, Organization, User
from tests.support.errors import get_error_reason
from tests.support.people import get_organization_slugs

FORM = {"name": "Acme", "expires_after": "3d", "clients_without_prompt": "queue"}


def test_a_policy_saved_on_the_page_holds_on_the_next_call(acme):
    client, admin = acme.mcp("support"), acme.pages("admin")
    assert "helpdesk_reply_to_ticket" in client.tools()
    assert 'value="3d"' in admin.get("/settings/").text

    admin.post("/settings/", FORM | {"clients_without_prompt": "withhold"})

    assert "helpdesk_reply_to_ticket" not in client.tools()
    event = AuditEvent.objects.filter(action="organization.changed").latest("id")
    assert event.data["changes"] == {"clients_without_prompt": ["queue", "withhold"]}


def test_a_bad_value_saves_nothing_and_keeps_what_was_typed(acme):
    html = acme.pages("admin").post("/settings/", FORM | {"name": "Renamed", "expires_after": "soon"}).text

    assert "such as 90s" in html and 'value="Renamed"' in html
    assert acme.row.name == "Acme"


def test_a_patch_changes_only_what_it_names(acme):
    api = acme.api("admin")
    before = api.get("organization").json()
    changes = {"features": ["beta"], "retention_days": 30, "expires_after_seconds": 600}

    assert api.patch("organization", json=changes).json() == before | changes
    assert api.patch("organization", json={"retention_days": None}).json()["retention_days"] is None


@pytest.mark.parametrize("body", [{"name": None}, {"name": " "}, {"retention_days": 0}, {"second_persons": True}])
def test_a_patch_that_makes_no_sense_is_refused_by_field(acme, body):
    response = acme.api("admin").patch("organization", json=body)

    assert response.status_code == 422 and next(iter(body)) in response.text


def test_only_the_hosts_operator_makes_a_further_organization(acme):
    form = {"name": "Initech", "slug": "Initech"}
    refused = acme.api("admin").post("organizations", json=form)
    assert (refused.status_code, get_error_reason(refused)) == (403, "host_operator_required")
    acme.pages("admin").post("/organizations/new/", form)
    assert Organization.objects.count() == 1

    User.objects.filter(email="admin@example.com").update(is_superuser=True)
    pages = acme.pages("admin")

    assert pages.post("/organizations/new/", form, follow=True).wsgi_request.org.slug == "initech"
    assert get_organization_slugs(pages) == {"acme", "initech"}
    duplicate = acme.api("admin").post("organizations", json=form)
    assert (duplicate.status_code, get_error_reason(duplicate)) == (409, "organization_slug_taken")
