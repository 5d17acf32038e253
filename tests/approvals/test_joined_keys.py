"""An `Idempotency-Key` whose request joined an identical open call belongs to that call from then on."""

import pytest

from harness.bank import request_payment
from tests.support.dispatch import dispatch_approved_calls

pytestmark = pytest.mark.both_databases


@pytest.mark.parametrize("first_headers", [None, {"Idempotency-Key": "first"}])
def test_a_retry_with_a_joined_key_returns_the_joined_call(firm, bank, first_headers):
    api, headers = firm.api("support"), {"Idempotency-Key": "second"}
    call = firm.create_held_call(headers=first_headers)
    assert request_payment(api, "a", headers=headers).json()["id"] == str(call.pk)
    firm.approve(call).raise_for_status()
    dispatch_approved_calls(call)
    assert api.get(f"calls/{call.pk}/outcome").json()["state"] == "succeeded"

    assert request_payment(api, "a", headers=headers).json()["id"] == str(call.pk)
    assert request_payment(api, "b", headers=headers).status_code == 422
    assert request_payment(firm.api("reviewer"), "b", headers=headers).status_code == 202
    assert bank.arrivals == ["a"]
