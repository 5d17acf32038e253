import pytest

from harness.clients import get_state
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi

pytestmark = pytest.mark.both_databases


def test_held_calls_outlive_a_kill_of_every_process(install):
    helpdesk = create_helpdesk(install.url)
    with serve_asgi(helpdesk.app) as address:
        install.apply(Org.standard("acme", address))
        install.start()
        client, reviewer = install.mcp("support"), install.api("reviewer")
        call_id = client.ask("helpdesk_reply_to_ticket", ticket_id=1, body="Still here.")

        install.kill()
        install.start()

        assert [call["id"] for call in reviewer.get("approvals").json()["items"]] == [call_id]
        reviewer.post(f"approvals/{call_id}/approve").raise_for_status()
        assert get_state(client.call("countersign_get_call", id=call_id)) == "succeeded"
        assert len(helpdesk.tickets[0].replies) == 1
