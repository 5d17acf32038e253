"""Every page and API route, found from the URL configuration, is held to the access that it declares."""

import re
from datetime import timedelta
from itertools import chain
from uuid import UUID, uuid4

import pytest
from django.apps import apps
from django.db import models
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from accounts.models import Organization, Role
from harness.organization import Org
from harness.routes import (
    PARAMETER,
    filter_member_routes,
    iterate_api_routes,
    iterate_page_routes,
)

ROLES = {"member": "user", **{role: role for role in Role.CONSOLE}}  # by who holds it
ROLE_REFUSAL = "role. An admin can give it to you"


@pytest.fixture
def routes():
    found = [*iterate_page_routes(), *iterate_api_routes()]
    assert {"/why/", "/api/v1/calls", "/exports/calls.csv"} <= {route.pattern for route in found}
    return found


def create_clients(org, who):
    """A client for pages and one for the API, by `Route.is_api`."""
    browser = org.pages(who)
    browser.raise_request_exception = False
    return browser, Client(raise_request_exception=False, headers={"Authorization": f"Bearer {org.token(who, 'api')}"})


def get_content(response):
    return "" if response.streaming else response.content.decode(errors="replace")


def test_every_route_declares_who_may_use_it(routes):
    declared = {*filter_member_routes(routes), *(route for route in routes if route.access in ("public", "signed_in"))}

    assert [f"{route.method} {route.pattern}" for route in routes if route not in declared] == []
    assert {role for route in filter_member_routes(routes) for role in route.access} <= set(ROLES.values())


def test_an_anonymous_visitor_gets_only_the_public_routes(acme, routes):
    wrong = []
    for route in routes:
        response = route.ask(Client(raise_request_exception=False))
        if route.access == "public":
            fine = response.status_code < 500 and "support@example.com" not in get_content(response)
        elif route.is_api:
            fine = response.status_code == 401
        else:
            fine = response.status_code == 405 or response.get("Location", "").startswith(reverse("account_login"))
        wrong += [] if fine else [(route.method, route.pattern, response.status_code)]

    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("who", ROLES)
def test_each_role_gets_its_routes_and_no_others(acme, routes, who):
    ours, wrong = create_clients(acme, who), []
    for route in filter_member_routes(routes):
        allowed = "user" in route.access or ROLES[who] in route.access
        if allowed and route.method != "GET" and not PARAMETER.search(route.pattern) and not route.body:
            continue  # it would really be done, and could sign the walk out
        response = route.ask(ours[route.is_api])
        refused = response.status_code == 403 and ROLE_REFUSAL in get_content(response)
        if refused == allowed or response.status_code in (401, 500):
            wrong.append((route.method, route.pattern, response.status_code))

    assert not wrong, "\n".join(map(str, wrong))


def test_another_organizations_objects_answer_like_ones_that_do_not_exist(acme, site, tmp_path, routes):
    acme.apply(rules=[{"name": "All", "tool_codes": ["*"], "effect": "hold"}])
    acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    names = names_of_objects(acme)
    outsider = {"email": "outsider@example.com", "roles": list(Role.CONSOLE)}
    other = Org(site, tmp_path, {"org": "initech", "name": "Initech", "members": [outsider]})
    other.apply()
    theirs, wrong = create_clients(other, "outsider"), []
    # Two tables can have the same id, so an id that the outsider's own rows have proves nothing.
    owned = (model for model in names if hasattr(model, "org"))
    own_ids = {pk for model in owned for pk in model.objects.filter(org=other.row).values_list("pk", flat=True)}

    for route in filter_member_routes(routes):
        if parameter := PARAMETER.search(route.pattern):
            missing = route.ask(theirs[route.is_api]).status_code
            for value in find_candidate_values(names, route.pattern[: parameter.start()], parameter) - own_ids:
                if (status := route.ask(theirs[route.is_api], value).status_code) not in (missing, 404) or status < 300:
                    wrong.append((route.method, route.path(value), status))
        elif route.method == "GET":
            shown = get_content(theirs[route.is_api].get(route.path(), {} if route.is_api else {"org": "acme"}))
            wrong += [(route.pattern, word) for word in ("support@example.com", "helpdesk.assistant") if word in shown]

    assert not wrong, "\n".join(map(str, wrong))


def names_of_objects(org):
    """The id, code and name of one row of each model that belongs to an organization, making rows where none exist."""
    found = {}
    for model in apps.get_models():
        if any(
            field.related_model in (Organization, type(org.member("admin"))) for field in model._meta.concrete_fields
        ):
            row = any_row(model)
            found[model] = [row.pk, *(getattr(row, name) for name in ("code", "name") if hasattr(row, name))]
    return found


def any_row(model):
    blank = {models.DateTimeField: timezone.now(), models.DurationField: timedelta(1), models.UUIDField: uuid4()}
    blank |= {models.IntegerField: 1, models.FloatField: 1, models.BooleanField: False, models.JSONField: []}

    def value(field):
        if field.is_relation:
            return any_row(field.related_model)
        known = next((each for kind, each in blank.items() if isinstance(field, kind)), "acme-only")
        return field.choices[0][0] if field.choices else known

    needed = [f for f in model._meta.concrete_fields if not (f.primary_key or f.null or f.blank or f.has_default())]
    return model.objects.order_by("pk").first() or model.objects.create(**{f.name: value(f) for f in needed})


def find_candidate_values(names, prefix, parameter):
    """The names that could fill a parameter: of the models that the route mentions or, failing that, of all."""
    kind, words = parameter[1], f"{prefix} {parameter[2]}".replace("-", "").replace("ies", "y")
    fitting = {
        model: [
            each
            for each in values
            if isinstance(each, {"int": int, "uuid": UUID, "uuidstr": UUID}.get(kind, int | str))
        ]
        for model, values in names.items()
    }
    mentioned = [each for model, values in fitting.items() if model._meta.model_name in words for each in values]
    return {each for each in mentioned or chain(*fitting.values()) if re.fullmatch(r"\S+", str(each))}
