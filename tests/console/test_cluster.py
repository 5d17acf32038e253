"""Two web processes behind nginx, two workers and two tickers, each restarted in turn under load."""

import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from harness.clients import get_state
from harness.concurrency import wait_until
from harness.organization import Org
from harness.prerequisites import require_program
from harness.servers import create_helpdesk, find_free_port, serve_asgi

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
  access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream web {{ server 127.0.0.1:{0} max_fails=0; server 127.0.0.1:{1} max_fails=0; }}
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://web; proxy_set_header Host $http_host; }} }}
}}
"""
EVERY_MINUTE = {
    "code": "often",
    "agent": "helpdesk.assistant",
    "run_as": "briefings",
    "schedule": "* * * * *",
    "required_tools": ["helpdesk.list_tickets"],
    "steps": [{"tool": "helpdesk.list_tickets"}],
}


@contextmanager
def run_nginx(install, ports):
    (install.folder / "nginx.conf").write_text(NGINX.format(*ports, port=install.port))
    process = subprocess.Popen([require_program("nginx"), "-p", install.folder, "-c", "nginx.conf", "-e", "error.log"])
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.mark.timeout(400)
def test_restarting_each_process_in_turn_loses_nothing(install):
    if not install.env["REDIS_URL"]:
        pytest.skip("several processes need DATABASE_URL and REDIS_URL")
    ports, helpdesk = [find_free_port(), find_free_port()], create_helpdesk(install.url)
    starters = [
        *(lambda port=port: install.start_web("serve", "--no-worker", port=port) for port in ports),
        *[install.start_worker, install.start_beat] * 2,
    ]
    with serve_asgi(helpdesk.app) as address, run_nginx(install, ports):
        processes = [start() for start in starters]
        install.apply(Org.standard("acme", address) | {"standing_agents": [EVERY_MINUTE]})
        client, reviewer = install.mcp("support"), install.api("reviewer")
        asked, stopping = {}, threading.Event()

        def request_reply(body):
            with suppress(Exception):  # a connection that a stopping process had just accepted; asking again joins
                return client.ask("helpdesk_reply_to_ticket", ticket_id=1, body=body)

        def generate_load():
            for number in range(2000):
                if not stopping.wait(0.1):
                    asked[str(number)] = call_id = wait_until(lambda: request_reply(str(number)))
                    wait_until(lambda: reviewer.post(f"approvals/{call_id}/approve").status_code in (200, 409))

        loading = threading.Thread(target=generate_load)
        loading.start()
        try:
            for process, start in zip(processes, starters, strict=True):
                process.terminate()
                assert process.wait(90) == 0
                start()
                time.sleep(1)
        finally:
            stopping.set()
            loading.join()

        def get_states():
            return {get_state(client.call("countersign_get_call", id=call_id)) for call_id in asked.values()}

        wait_until(lambda: get_states().isdisjoint({"approved", "running"}), 60)
        assert get_states() == {"succeeded"}
        assert len(asked) > len(processes)
        assert Counter(reply["body"] for reply in helpdesk.tickets[0].replies) == Counter(asked.keys())
        assert install.api("operator").get("standing-agents/often").json()["armed"]
        wait_until(lambda: install.command("doctor", check=False).returncode == 0, 60)
