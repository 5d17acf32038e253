"""An app with one write for each retry mode. It counts its own effects, and injects the faults in `Bank.plan`."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODES = {
    "keyed": {"mode": "idempotency_key", "key_location": "header", "key_name": "Idempotency-Key"},
    "inherent": {"mode": "inherent"},
    "unsafe": {"mode": "unsafe"},
}
PAYMENT = {
    "type": "object",
    "required": ["ref"],
    "properties": {
        "ref": {"type": "string", "title": "Reference"},
        "amount": {"type": "number"},
        "pin": {"type": "string", "writeOnly": True},
    },
}


class Bank:
    """`plan[ref]` lists the faults for that payment's next requests. Later requests succeed.

    An integer is a status code to return with no effect. "drop" applies the effect and disconnects, "lose" disconnects
    with no effect, and "hang" applies the effect and responds only after `release` is set.
    """

    def __init__(self):
        self.plan, self.keys = defaultdict(list), defaultdict(set)
        self.effects, self.arrivals, self.bodies = Counter(), [], {}
        self.lock, self.release = threading.Lock(), threading.Event()

    def receive(self, mode, key, body):
        ref = body["ref"]
        with self.lock:
            step = self.plan[ref].pop(0) if self.plan[ref] else "answer"
            self.arrivals.append(ref)
            self.bodies[ref] = body
            if step in ("answer", "drop", "hang"):
                is_duplicate = key in self.keys[ref] if mode == "keyed" else mode == "inherent" and self.effects[ref]
                self.effects[ref] += not is_duplicate
                self.keys[ref].add(key)
        if step == "hang":
            self.release.wait(120)
        return step

    @contextmanager
    def serve(self, port=0):
        bank = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with suppress(OSError, ValueError):  # the client process was killed
                    body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    step = bank.receive(self.path[1:], self.headers["Idempotency-Key"], body)
                    if step not in ("drop", "lose"):
                        response_body = json.dumps({"paid": body["ref"]}).encode()
                        self.send_response(step if isinstance(step, int) else 200)
                        self.send_header("Location", self.path)
                        self.send_header("Content-Length", str(len(response_body)))
                        self.end_headers()
                        self.wfile.write(response_body)

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        with Server(("127.0.0.1", port), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield self
            finally:
                self.release.set()
                server.shutdown()

    def build_org_file(self, directory, slug="acme", **server):
        """Return an organization file in which support's payments are held and robot's run without approval."""
        tools = [
            {
                "code": f"bank.{name}",
                "title": f"Pay ({name})",
                "endpoint": {"method": "POST", "path": f"/{name}"},
                "input_schema_ref": "app://bank/schemas/Payment",
                "side_effects": "write",
                "approval_retry": retry,
            }
            for name, retry in MODES.items()
        ]
        agents = [
            {"code": f"bank.{name}", "commit_mode": mode, "tool_codes": ["bank.*"], "expose_to_mcp": True}
            for name, mode in (("clerk", "hitl"), ("machine", "auto"))
        ]
        manifest = directory / "bank.manifest.yaml"
        spec = {"schemas": {"Payment": PAYMENT}, "ai": {"tools": tools, "agents": agents}}
        manifest.write_text(json.dumps({"metadata": {"name": "bank"}, "spec": spec}))
        return {
            "org": slug,
            "servers": [{"code": "bank", "manifest": str(manifest), "address": self.url, **server}],
            "grants": [{"agent": agent["code"], "allowed_tool_codes": ["bank.*"]} for agent in agents],
            "members": [
                {"email": "admin@example.com", "roles": ["admin"]},
                {"email": "reviewer@example.com", "roles": ["reviewer"], "agents": ["bank.clerk"]},
                {"email": "second@example.com", "roles": ["reviewer"]},
                {"email": "support@example.com", "agents": ["bank.clerk"]},
                {"email": "robot@example.com", "agents": ["bank.machine"]},
            ],
        }


def request_payment(api, ref, mode="keyed", agent="bank.clerk", headers=None, **arguments):
    """Request a payment over REST."""
    body = {"agent": agent, "tool": f"bank.{mode}", "arguments": {"ref": ref, **arguments}}
    return api.post("calls", json=body, headers=headers)


def issue_tokens(install, *owners):
    """Return a token for each (org, who, scope) in `owners`. One process issues them all, to save start-up time."""
    script = (
        "from accounts.actions.tokens import issue_token; from accounts.models import Member, TokenScope\n"
        f"for org, who, scope in {owners!r}:\n"
        "    member = Member.objects.get(org__slug=org, name=f'{who}@example.com')\n"
        "    print(issue_token(member, TokenScope(scope), label='Test client', by=None))"
    )
    return install.command("shell", "--no-imports", "-c", script).stdout.split()
