"""An example app: it verifies the JWT, isolates organizations and honours `Idempotency-Key`."""

import secrets
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

import jwt
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route


@dataclass
class Ticket:
    id: int
    org: str
    customer: str
    subject: str
    total: float = 0
    status: str = "open"
    refunded: float = 0
    replies: list[dict[str, str]] = field(default_factory=list)


class Helpdesk:
    def __init__(self, countersign_url: str, tickets: list[Ticket], server_code: str = "helpdesk") -> None:
        self.issuer, self.audience, self.tickets = countersign_url, server_code, tickets
        self.jwks_client = jwt.PyJWKClient(f"{countersign_url}/.well-known/jwks.json")
        # A real app stores these in the transaction that makes the change, and keeps them for a day.
        self.responses_by_key: dict[tuple[str, str], dict[str, Any]] = {}
        self.page_secrets: defaultdict[str, str] = defaultdict(secrets.token_urlsafe)
        self.app = Starlette(
            routes=[
                Route("/tickets", self.list_tickets),
                Route("/tickets/{id:int}", self.get_ticket),
                Route("/tickets/{id:int}/replies", self.create_reply, methods=["POST"]),
                Route("/tickets/{id:int}/refunds", self.create_refund, methods=["POST"]),
                Route("/desk/{secret}", self.render_page),
            ]
        )

    async def authenticate_caller(self, request: Request) -> dict[str, Any]:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            key = await run_in_threadpool(self.jwks_client.get_signing_key_from_jwt, token)
            return jwt.decode(token, key, ["ES256"], audience=self.audience, issuer=self.issuer)
        except jwt.PyJWTError as error:
            raise HTTPException(401, f"The token was not accepted: {error}") from error

    def find_ticket(self, request: Request, caller: dict[str, Any]) -> Ticket:
        for ticket in self.tickets:
            if (ticket.id, ticket.org) == (request.path_params["id"], caller["org"]):
                return ticket
        raise HTTPException(404, "There is no such ticket.")

    async def list_tickets(self, request: Request) -> Response:
        caller, status = await self.authenticate_caller(request), request.query_params.get("status")
        tickets = [
            asdict(ticket)
            for ticket in reversed(self.tickets)
            if ticket.org == caller["org"] and status in (None, ticket.status)
        ]
        return JSONResponse({"tickets": tickets})

    async def get_ticket(self, request: Request) -> Response:
        return JSONResponse(asdict(self.find_ticket(request, await self.authenticate_caller(request))))

    async def create_reply(self, request: Request) -> Response:
        caller, body = await self.authenticate_caller(request), await request.json()
        ticket, key = self.find_ticket(request, caller), _get_idempotency_key(request, caller)
        if key not in self.responses_by_key:
            ticket.replies.append({"author": caller["sub"], "body": body["body"]})
            self.responses_by_key[key] = {"ticket_id": ticket.id, "replies": len(ticket.replies)}
        return JSONResponse(self.responses_by_key[key], 201)

    async def create_refund(self, request: Request) -> Response:
        caller, body = await self.authenticate_caller(request), await request.json()
        ticket, key = self.find_ticket(request, caller), _get_idempotency_key(request, caller)
        if key not in self.responses_by_key:
            if ticket.refunded + body["amount"] > ticket.total:
                raise HTTPException(422, "That is more than is left of the order's total.")
            ticket.refunded += body["amount"]
            self.responses_by_key[key] = {"ticket_id": ticket.id, "refunded": ticket.refunded}
        return JSONResponse(self.responses_by_key[key], 201)

    async def render_page(self, request: Request) -> Response:
        """Render one organization's tickets. The secret in the URL replaces the app's own authentication."""
        items = [
            f"<h2>#{ticket.id} {escape(ticket.subject)}</h2><p>{escape(ticket.customer)}, {ticket.status}, "
            f"refunded {ticket.refunded:.2f} of {ticket.total:.2f}</p>"
            + "".join(f"<blockquote>{escape(reply['body'])}</blockquote>" for reply in ticket.replies)
            for ticket in self.tickets
            if secrets.compare_digest(self.page_secrets[ticket.org].encode(), request.path_params["secret"].encode())
        ]
        style = "font: 15px system-ui; max-width: 40em; margin: 2em auto"
        return HTMLResponse(
            f'<!doctype html><title>Helpdesk</title><body style="{style}"><h1>Helpdesk</h1>{"".join(items)}'
        )


def _get_idempotency_key(request: Request, caller: dict[str, Any]) -> tuple[str, str]:
    if "Idempotency-Key" not in request.headers:
        raise HTTPException(400, "A write needs an Idempotency-Key header.")
    return caller["org"], request.headers["Idempotency-Key"]
