"""The web process: `/mcp`, `/client/v1/`, static files and probes skip Django's middleware."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.urls import reverse
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.compat import check_library_internals
from core.event_loop import adopt_running_loop


class RevalidatedStaticFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"  # revalidated by ETag, so an upgrade shows at once
        return response


def limit_request_size(app: ASGIApp) -> ASGIApp:
    """Refuse an oversized body before Django spools it to disk."""
    limit = settings.MAX_REQUEST_BYTES
    message = f"The request is over the limit of {limit:,} bytes. A file may be {settings.MAX_FILE_BYTES:,} bytes."
    refusal = JSONResponse({"error": {"code": "request_entity_too_large", "message": message}}, 413)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            received = await receive()
            size += len(received.get("body", b""))
            return received if size <= limit else {"type": "http.disconnect"}

        declared = int(Headers(scope=scope).get("content-length", 0))
        if declared <= limit:
            await app(scope, counted, send)
        if max(declared, size) > limit:
            await refusal(scope, receive, send)

    return guarded


def ignore_form_disconnects(app: ASGIApp) -> ASGIApp:
    """Finish a form's request after the browser cancels it, as the second click of a double click does.

    On a disconnect Django lets the view commit but drops its response, which the repeated submission needs.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_body_complete = False

        async def receive_body() -> Message:
            nonlocal is_body_complete
            if is_body_complete:
                await asyncio.Future()  # Django cancels this wait once it has responded
            message = await receive()
            is_body_complete = not message.get("more_body")
            return message

        is_form = scope["method"] == "POST" and not scope["path"].startswith("/api/")
        await app(scope, receive_body if is_form else receive, send)

    return handle_request


def create_application() -> ASGIApp:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
    pages = limit_request_size(ignore_form_disconnects(cast(ASGIApp, get_asgi_application())))
    check_library_internals()
    # These import models, so Django has to be set up first.
    from console.operations.probes import ROUTES
    from console.operations.startup import finish_startup
    from gateway.client_calls.endpoint import PATH_PREFIX, handle_client_request
    from gateway.mcp.endpoint import McpEndpoint

    mcp = McpEndpoint()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        reverse("overview")  # loads every view now, and not during the first request
        finish_startup()
        async with adopt_running_loop(), mcp.run_session_manager():
            yield

    assets = RevalidatedStaticFiles(directory=settings.ASSETS_DIR / "static", packages=[("django_htmx", "static")])
    rest = Starlette(routes=[Mount("/static", GZipMiddleware(assets)), *ROUTES], lifespan=lifespan)

    probe_paths = {probe.path for probe in ROUTES}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == "/mcp" or path.startswith("/mcp/"):
            await mcp(scope, receive, send)
        elif scope["type"] == "http" and path.startswith(PATH_PREFIX):
            await handle_client_request(scope, receive, send)
        elif scope["type"] == "http" and not path.startswith("/static/") and path not in probe_paths:
            if settings.IS_PUBLIC:
                scope["scheme"] = "https"  # TLS ends at the proxy, which need not say so
            await pages(scope, receive, send)
        else:
            await rest(scope, receive, send)

    return route
