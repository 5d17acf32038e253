"""Requests to a seeded install, made from inside its process."""

import logging
import re
import time
from functools import cache
from urllib.parse import urlsplit

from django.conf import settings
from django.db import connection
from django.test import Client
from django.utils import timezone

from accounts.actions.tokens import issue_token
from accounts.models import Member, Organization, TokenScope
from benchmarks.seeding import PAGE_ROW_COUNT
from calls.models import Call
from harness.organization import OrganizationClient
from harness.routes import filter_member_routes, iterate_api_routes, iterate_page_routes
from policies.models import Rule
from runs.models import Run, Thread
from schedules.models import Finding, Heartbeat

EXPORT = re.compile(r"export|\.jsonl")  # exports grow with the data, so benchmarks/files.py times them
SEARCHES = [
    "/search/?q=tool_1",
    "/search/?q=nothing",
    "/tools/?q=tool_",
    "/tools/?q=nothing",
    "/why/?tool=s0.tool_1",
    "/why/tools/?tool=tool_1",
    "/calls/?state=held",
    "/calls/?only=writes&agent=a0",
    "/runs/?status=ok",
    "/audit-log/?action=call.held",
    "/members/?q=example",
    "/standing-agents/?only=attention",
    "/standing-agents/-/tools/?agent=a0",
    "/standing-agents/-/timeline/?day=last",
]


def list_patterns():
    """Return the pattern of every page and API route that a member can GET, and `SEARCHES`."""
    routes = (
        route
        for route in filter_member_routes([*iterate_page_routes(), *iterate_api_routes()])
        if route.method == "GET"
    )
    return [*dict.fromkeys(route.pattern for route in routes if not EXPORT.search(route.pattern)), *SEARCHES]


def time_request(who, pattern):
    """GET `pattern` as `who`. Return the status code, the seconds and the query count."""
    Heartbeat.objects.update_or_create(pk=1, defaults={"at": timezone.now()})
    client, path, queries = get_clients(who)[pattern.startswith("/api/")], _build_path(pattern), []

    def record_query(execute, sql, *rest):
        queries.append(sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(record_query):
        started = time.perf_counter()
        status = client.get(path).status_code
        return status, time.perf_counter() - started, len(queries)


def time_rule_replay():
    """Return the seconds and the summary of a rule replay on one server's tools, as the rule editor requests it."""
    rule = {"name": "Large", "tool_codes": ["s0.*"], "when": "args.amount > 50", "effect": "hold"}
    started = time.perf_counter()
    body = get_clients("admin")[1].post("/api/v1/rules/check", rule, "application/json").json()
    return time.perf_counter() - started, body["replay"]["summary"]


def bump_revision():
    with Organization.objects.get().change_atomically():
        pass


@cache
def get_clients(who):
    logging.disable(logging.WARNING)  # each refusal would be logged
    member, host = Member.objects.get(name=f"{who}@example.com"), {"Host": urlsplit(settings.URL).netloc}
    browser = OrganizationClient(member.org.slug, headers=host, raise_request_exception=False)
    browser.force_login(member.user)
    secret = issue_token(member, TokenScope.API, label="Timing", by=None)
    return browser, Client(headers=host | {"Authorization": f"Bearer {secret}"}, raise_request_exception=False)


@cache
def _build_path(pattern):
    """Fill each parameter of `pattern` by its preceding path segment, with rows of the member without roles."""
    path = re.sub(r"([\w-]+)/<[^>]+>", lambda match: f"{match[1]}/{_get_example_ids().get(match[1], 1)}", pattern)
    if pattern.startswith("/api/"):
        by_name = re.sub(r"members/\d+", "members/member@example.com", path)
        return f"{by_name}?limit={PAGE_ROW_COUNT - 1}"
    return path


@cache
def _get_example_ids():
    member = Member.objects.get(name="member@example.com")
    call = Call.objects.filter(member=member, state="held").latest("id").pk
    thread = Thread.objects.filter(member=member).latest("id").pk
    return {
        "members": member.pk,
        "servers": "s0",
        "tools": "s0.tool_1",
        "agents": "a0",
        "rules": Rule.objects.earliest("id").pk,
        "calls": call,
        "approvals": call,
        "runs": Run.objects.filter(member=member).latest("id").pk,
        "chat": thread,
        "threads": thread,
        "models": "main",
        "bindings": "main",
        "channels": "team",
        "standing-agents": "daily0",
        "findings": Finding.objects.earliest("id").pk,
    }
