"""An OAuth client that is driven one request at a time, and raw requests to `/mcp`."""

import hashlib
from base64 import urlsafe_b64encode
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2

CALLBACK = "https://client.example/callback"
VERIFIER = "v" * 43
CHALLENGE = urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}


def send_request(method, url, **options):
    return httpx2.request(method, url, trust_env=False, verify=False, timeout=60, **options)


def send_rpc(url, token, method="tools/list", params=None, headers=None, **options):
    """Send a JSON-RPC request of the handshake protocols."""
    options = options or {"json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}}
    bearer = {"Authorization": f"Bearer {token}"} if token else {}
    return send_request("POST", url, headers=ACCEPT | bearer | (headers or {}), **options)


def parse_query(url):
    return dict(parse_qsl(urlsplit(url).query))


def register_client(site, **metadata):
    defaults = {"client_name": "Desk", "redirect_uris": [CALLBACK], "token_endpoint_auth_method": "none"}
    return send_request("POST", f"{site}/oauth/register", json=defaults | metadata)


class OAuthClient:
    """A public client, registered dynamically on construction."""

    def __init__(self, org, **metadata):
        self.org, self.site = org, org.site
        self.registered = register_client(self.site, **metadata).json()
        self.id, self.callback = self.registered["client_id"], self.registered["redirect_uris"][0]

    def consent_path(self, **changes):
        query = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self.callback,
            "state": "s1",
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
            "resource": f"{self.site}/mcp",
        }
        return "/oauth/authorize?" + urlencode({name: value for name, value in (query | changes).items() if value})

    def code(self, who="member", form=None, **changes):
        response = self.org.pages(who).post(self.consent_path(**changes), {"allow": "", **(form or {})})
        return parse_query(response["Location"])["code"]

    def post(self, route, **form):
        return send_request("POST", f"{self.site}/oauth/{route}", data={"client_id": self.id} | form)

    def exchange(self, code, **changes):
        form = {"code": code, "code_verifier": VERIFIER, "redirect_uri": self.callback}
        return self.post("token", **{"grant_type": "authorization_code"} | form | changes)

    def refresh(self, tokens, **form):
        return self.post("token", grant_type="refresh_token", refresh_token=tokens["refresh_token"], **form)

    def connect(self, who="member", form=None, **changes):
        response = self.exchange(self.code(who, form, **changes))
        assert response.status_code == 200, response.text
        return response.json()

    def status(self, tokens, path="/mcp"):
        return send_rpc(self.site + path, tokens["access_token"]).status_code
