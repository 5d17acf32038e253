import resource

import psutil
import pytest
from mcp.shared.exceptions import MCPError

from harness.clients import get_state
from harness.install import Install
from harness.organization import Org
from harness.servers import create_helpdesk, serve_asgi


def test_with_no_room_to_record_a_write_nothing_is_sent(tmp_path):
    install, auto = Install(tmp_path), ["helpdesk.autoresponder"]
    helpdesk = create_helpdesk(install.url)
    with serve_asgi(helpdesk.app) as address:
        try:
            install.apply(
                Org.standard("acme", address)
                | {
                    "grants": [{"agent": auto[0], "allowed_tool_codes": ["helpdesk.*"]}],
                    "members": [{"email": "admin@example.com", "roles": ["admin"], "agents": auto}],
                    "service_accounts": [],
                }
            )
            web, client = psutil.Process(install.start_web().pid), install.mcp("admin")
            assert get_state(client.call("helpdesk_reply_to_ticket", ticket_id=1, body="Before")) == "succeeded"

            web.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # every write to a file now fails
            with pytest.RaisesGroup(MCPError, flatten_subgroups=True, allow_unwrapped=True):
                client.call("helpdesk_reply_to_ticket", ticket_id=1, body="While full")
            web.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

            assert get_state(client.call("helpdesk_reply_to_ticket", ticket_id=1, body="After")) == "succeeded"
        finally:
            install.kill()
    assert [reply["body"] for reply in helpdesk.tickets[0].replies] == ["Before", "After"]
