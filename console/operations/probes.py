"""Health and metrics endpoints. They bypass Django, because probes use plain HTTP and any Host header."""

from django.conf import settings
from django.db import Error
from django.utils.crypto import constant_time_compare
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from console.models import KeyCheck
from console.operations.metrics import render_metrics
from core import event_loop

DATABASE_DOWN_MESSAGE = "The database is not answering.\n"


async def check_liveness(request: Request) -> Response:
    return PlainTextResponse("ok\n")


async def check_readiness(request: Request) -> Response:
    """Check the database only. Without Redis, calls are still decided and recorded, and are only delayed."""
    try:
        await event_loop.run_in_thread(KeyCheck.objects.exists)
    except Error:
        return PlainTextResponse(DATABASE_DOWN_MESSAGE, 503)
    return PlainTextResponse("ok\n")


async def serve_metrics(request: Request) -> Response:
    authorization = request.headers.get("authorization", "")
    if not settings.METRICS_TOKEN or not constant_time_compare(authorization, f"Bearer {settings.METRICS_TOKEN}"):
        return PlainTextResponse("Send COUNTERSIGN_METRICS_TOKEN as a bearer token.\n", 401)
    try:
        return PlainTextResponse(await event_loop.run_in_thread(render_metrics))
    except Error:
        return PlainTextResponse(DATABASE_DOWN_MESSAGE, 503)


ROUTES = [Route("/healthz", check_liveness), Route("/readyz", check_readiness), Route("/metrics", serve_metrics)]
