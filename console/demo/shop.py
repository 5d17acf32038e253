"""The demo's second app: help pages, whose changes show as diffs, and invoices, which have a destination."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

RETURNS_PAGE = """Returns and exchanges

You can return unused gear within 30 days of delivery.
Exchanges for another size are free.
We refund to the original payment method within five working days.

Gas cartridges cannot be returned.
"""


def create_shop_app(authenticate_caller: Callable[[Request], Awaitable[object]]) -> Starlette:
    pages = {"returns": RETURNS_PAGE}

    async def handle_page(request: Request) -> Response:
        await authenticate_caller(request)
        if request.method == "PUT":
            pages[request.path_params["page"]] = (await request.json())["text"]
        return PlainTextResponse(pages.get(request.path_params["page"], ""))

    async def send_invoice(request: Request) -> Response:
        await authenticate_caller(request)
        return JSONResponse({"to": (await request.json())["to"], "note": "The demo sends no mail."}, 201)

    return Starlette(
        routes=[
            Route("/pages/{page}", handle_page, methods=["GET", "PUT"]),
            Route("/invoices", send_invoice, methods=["POST"]),
        ]
    )
