"""A loopback server for the parts of Slack's Web API and Socket Mode that the app uses, with their limits."""

import hashlib
import hmac
import itertools
import json
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

import httpx2
from starlette.requests import Request
from starlette.responses import JSONResponse
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from harness.concurrency import wait_until
from harness.servers import serve_asgi

BOT_TOKEN, APP_TOKEN, SIGNING_SECRET = "xoxb-loopback", "xapp-loopback", "loopback-signing-secret"
TEAM_ID = "T0ACME"
BLOCK_TYPES = {"rich_text", "section", "context", "actions", "header", "divider"}


class ApiError(Exception):
    pass


@dataclass
class Message:
    channel: str
    ts: str
    versions: list  # the arguments of `chat.postMessage`, then those of each `chat.update`

    @property
    def text(self):
        """All text of the current version."""
        return "\n".join(node["text"] for node in iterate_nodes(self.versions[-1]) if isinstance(node.get("text"), str))

    def get_buttons(self, version=-1):
        nodes = iterate_nodes(self.versions[version])
        return {node["action_id"]: node for node in nodes if node.get("type") == "button"}


def iterate_nodes(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from iterate_nodes(child)


def get_user_id(who):
    return f"U{who.upper()}"


def validate_content(arguments):
    blocks = arguments.get("blocks", [])
    if not arguments.get("text") and not blocks:
        raise ApiError("no_text")
    if len(arguments.get("text", "")) > (4000 if "ts" in arguments else 40_000):
        raise ApiError("msg_too_long")
    is_valid = len(blocks) <= 50 and all(block["type"] in BLOCK_TYPES for block in blocks)
    for node in iterate_nodes(blocks):
        is_valid &= node.get("elements") != [] and node.get("text") != ""
        is_valid &= not isinstance(node.get("text"), str) or len(node["text"]) <= 3000
        if node.get("type") == "button":
            is_valid &= len(node["text"]["text"]) <= 75 and len(node.get("value", "")) <= 2000
    if not is_valid:
        raise ApiError("invalid_blocks")


class SlackServer:
    """`faults[method]` lists the (status, body, headers) of that method's next responses."""

    def __init__(self):
        self.messages, self.replies, self.calls, self.faults = [], [], [], defaultdict(list)
        self.channels, self.team_id = {"CFINANCE", "CGENERAL"}, TEAM_ID
        self.sockets, self.acknowledged_ids, self.sequence = [], set(), itertools.count(1)

    @contextmanager
    def serve(self):
        with serve_asgi(self) as url, serve(self._handle_socket, "127.0.0.1", 0) as socket_server:
            self.api_url = f"{url}/api/"
            self.socket_url = f"ws://127.0.0.1:{socket_server.socket.getsockname()[1]}/link/?ticket=1"
            threading.Thread(target=socket_server.serve_forever, daemon=True).start()
            yield self

    def get_messages(self, channel):
        return [message for message in self.messages if message.channel == channel]

    def build_click(self, message, action_id, who, version=-1):
        """Return the `block_actions` payload of a click on a button of that version of `message`."""
        action = message.get_buttons(version)[action_id] | {"action_ts": f"{time.time():.0f}.{next(self.sequence):06}"}
        return {
            "type": "block_actions",
            "team": {"id": self.team_id, "domain": "acme"},
            "user": {"id": get_user_id(who), "username": who, "team_id": self.team_id},
            "container": {"type": "message", "message_ts": message.ts, "channel_id": message.channel},
            "channel": {"id": message.channel},
            "actions": [action],
        }

    def post_interaction(self, url, payload, secret=SIGNING_SECRET, age_seconds=0):
        body, timestamp = urlencode({"payload": json.dumps(payload)}), str(int(time.time()) - age_seconds)
        signature = hmac.new(secret.encode(), f"v0:{timestamp}:{body}".encode(), hashlib.sha256).hexdigest()
        headers = {"X-Slack-Request-Timestamp": timestamp, "X-Slack-Signature": f"v0={signature}"}
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        return httpx2.post(url, content=body, headers=headers, trust_env=False, timeout=30)

    def send_envelope(self, payload):
        """Send `payload` over the newest socket, and wait for its acknowledgement."""
        wait_until(lambda: self.sockets)
        envelope_id = f"envelope-{next(self.sequence)}"
        envelope = {"type": "interactive", "envelope_id": envelope_id, "accepts_response_payload": False}
        self.sockets[-1].send(json.dumps(envelope | {"payload": payload}))
        wait_until(lambda: envelope_id in self.acknowledged_ids)

    def _handle_socket(self, socket):
        socket.send(json.dumps({"type": "hello", "num_connections": len(self.sockets) + 1}))
        self.sockets.append(socket)
        with suppress(ConnectionClosed):
            for text in socket:
                self.acknowledged_ids.add(json.loads(text)["envelope_id"])
        self.sockets.remove(socket)

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request, method = Request(scope, receive), scope["path"].removeprefix("/api/")
        body, is_json = await request.body(), request.headers.get("content-type", "").startswith("application/json")
        # Methods that only read ignore a JSON body.
        arguments = json.loads(body) if is_json and method.startswith("chat.") else dict(parse_qsl(body.decode()))
        self.calls.append(method)
        if self.faults[method]:
            status, result, headers = self.faults[method].pop(0)
            await JSONResponse(result, status, headers)(scope, receive, send)
            return
        try:
            token = APP_TOKEN if method == "apps.connections.open" else BOT_TOKEN
            if request.headers.get("authorization") != f"Bearer {token}":
                raise ApiError("invalid_auth")
            result = {"ok": True} | self._call_method(method, arguments)
        except ApiError as error:
            result = {"ok": False, "error": str(error)}
        await JSONResponse(result)(scope, receive, send)

    def _call_method(self, method, arguments):
        if method == "auth.test":
            return {"team": "Acme", "team_id": self.team_id, "user_id": "UBOT"}
        if method == "apps.connections.open":
            return {"url": self.socket_url}
        if method == "users.lookupByEmail":
            who, _, domain = arguments.get("email", "").partition("@")
            if domain != "example.com" or who == "auditor":
                raise ApiError("users_not_found")
            return {"user": {"id": get_user_id(who)}}
        if method not in ("chat.postMessage", "chat.update", "chat.postEphemeral"):
            raise ApiError("unknown_method")
        channel = arguments["channel"]
        if method == "chat.postMessage" and channel.startswith("#"):  # the other methods take only an ID
            channel = f"C{channel[1:].upper()}"
        if channel not in self.channels and not channel.startswith("U"):
            raise ApiError("channel_not_found")
        validate_content(arguments)
        if method == "chat.postEphemeral":
            self.replies.append((arguments["user"], arguments["text"]))
            return {}
        if method == "chat.postMessage":
            message = Message(channel, f"1700000000.{next(self.sequence):06}", [arguments])
            self.messages.append(message)
        elif message := next((item for item in self.get_messages(channel) if item.ts == arguments["ts"]), None):
            message.versions.append(arguments)
        else:
            raise ApiError("message_not_found")
        return {"channel": channel, "ts": message.ts}
