"""Confirming a change that loosens approvals, as a REST client, a browser and a command line user do."""

import re
from html import unescape

from harness.clients import create_rest_client

HEADER = "Countersign-Confirm"


def create_unconfirming_client(org, who):
    """A REST client that, unlike `Org.api`, does not confirm a loosening by itself."""
    return create_rest_client(org.site, org.token(who, "api"), confirm_loosening=False)


def is_confirmation_page(response):
    return 'id="confirm-loosening"' in response.text


def submit_confirmation(client, response, **options):
    """Submit the form of the confirmation page in `response` with Django's test client."""
    assert is_confirmation_page(response), response.status_code
    action, form = re.search(r'action="([^"]*)"[^>]*id="confirm-loosening"(.*?)</form>', response.text, re.S).groups()
    fields = {}
    for name, value in re.findall(r'<input type="hidden" name="([^"]*)" value="([^"]*)"', form):
        fields.setdefault(unescape(name), []).append(unescape(value))
    return client.post(unescape(action), fields, **options)


def find_digest(command_output):
    match = re.search(r"--expect (\w+)", str(command_output))
    return match and match[1]
