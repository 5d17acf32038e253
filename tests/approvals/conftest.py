from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from calls.models import Call
from harness.bank import Bank, request_payment
from harness.organization import Org

LIST_ONLY_WIDTH = 1100  # the queue has no pane in a window of this width


class Firm(Org):
    """An organization whose catalog has the test bank's tools."""

    def create_held_call(self, ref="a", mode="keyed", who="support", **options):
        response = request_payment(self.api(who), ref, mode, **options)
        assert response.json().get("state") == "held", response.text
        return Call.objects.get(pk=response.json()["id"])

    def approve(self, call, who="reviewer"):
        return self.api(who).post(f"approvals/{call.pk}/approve")

    def create_approved_call(self, *args, **options):
        call = self.create_held_call(*args, **options)
        self.approve(call).raise_for_status()
        return call

    def add_hold_rule(self, **rule):
        self.apply(rules=[{"name": "Payments", "tool_codes": ["bank.*"], "effect": "hold", **rule}])

    def change_member(self, who, **values):
        members = self.file["members"]
        self.apply(members=[member | values if member["email"].startswith(who) else member for member in members])


def get_call_state(call):
    call.refresh_from_db()
    return call.state


def wait_until_idle(page):
    """Wait until no decision is in flight and every control accepts input."""
    page.wait_for_selector("[aria-busy], [aria-disabled]", state="detached", strict=False)


def travel_forward(**duration):
    return time_machine.travel(timezone.now() + timedelta(**duration))


@pytest.fixture
def bank():
    with Bank().serve() as server:
        yield server


@pytest.fixture
def firm(site, bank, tmp_path):
    org = Firm(site, tmp_path, bank.build_org_file(tmp_path))
    org.apply()
    return org
