"""Adds the content security policy to every Django response, and renders database and method errors."""

from collections.abc import Callable

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse

from console.rest import STORAGE_ERROR_MESSAGE, STORAGE_ERRORS, build_error_response
from console.views.errors import render_database_outage, render_error_page

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; frame-ancestors 'none'; form-action 'self'"
)


class ResponsePolicyMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            response = render_error_page(request, 400, "That address cannot be read", "It holds a NUL character.")
        else:
            response = self.get_response(request)
        if response.status_code == 405 and request.path.startswith("/api/"):
            allowed_methods = response["Allow"]
            response = build_error_response(405, f"This route takes {allowed_methods}.")
            response["Allow"] = allowed_methods
        # A view whose form ends in a redirect to another site names that site as `response.form_action`.
        response.headers.setdefault(
            "Content-Security-Policy", f"{CONTENT_SECURITY_POLICY} {getattr(response, 'form_action', '')}".strip()
        )
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, OperationalError | InterfaceError):
            return render_database_outage(request)
        if isinstance(error, STORAGE_ERRORS):
            return render_error_page(request, 422, "That cannot be stored", STORAGE_ERROR_MESSAGE)
        return None
