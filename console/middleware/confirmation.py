"""Asks for the confirmation of a change that loosens approvals, on every page and every REST route."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from accounts.confirmation import ConfirmationRequired, ConfirmationScope, Severity, use_scope

DIGEST_HEADER = "Countersign-Confirm"
DIGEST_FIELD = "confirm_loosening"
REFERER_FIELD = "confirm_referer"


class ConfirmationMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with use_scope(partial(_get_scope, request)):
            return self.get_response(request)

    def process_view(self, request: HttpRequest, *view_and_arguments: object) -> None:
        """A view that returns to the referring page has to return to the form, not to the confirmation page."""
        if request.method == "POST" and not _is_api(request) and REFERER_FIELD in request.POST:
            request.META["HTTP_REFERER"] = request.POST[REFERER_FIELD]
            vars(request).pop("headers", None)  # a cached view of META

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, ConfirmationRequired):
            return None
        return _render_api_error(error) if _is_api(request) else _render_page(request, error)


def _is_api(request: HttpRequest) -> bool:
    return request.path.startswith("/api/")


def _get_scope(request: HttpRequest) -> ConfirmationScope:
    member = getattr(request, "member", None)
    if member is None:
        return ConfirmationScope(can_confirm=False)
    if _is_api(request):
        return ConfirmationScope([request.headers.get(DIGEST_HEADER, "")], actor=member)
    return ConfirmationScope(request.POST.getlist(DIGEST_FIELD), Severity.NEW_WRITE, member)


def _render_api_error(error: ConfirmationRequired) -> HttpResponse:
    message = (
        "Nothing was changed, because the calls in `loosened` would need fewer approvals. "
        f"To confirm exactly these, repeat the request with the header `{DIGEST_HEADER}: {error.digest}`."
    )
    loosened = [
        {key: value for key, value in asdict(loosening).items() if key != "severity"} for loosening in error.loosenings
    ]
    body = {"code": "confirmation_required", "message": message, "digest": error.digest, "loosened": loosened}
    return JsonResponse({"error": body}, status=409)


def _render_page(request: HttpRequest, error: ConfirmationRequired) -> HttpResponse:
    referer = request.headers.get("Referer", "")
    excluded_fields = ("csrfmiddlewaretoken", REFERER_FIELD)
    context = {
        "loosenings": error.loosenings,
        "tool_count": len({code for loosening in error.loosenings for code in loosening.tools}),
        "digest": error.digest,
        "is_outdated": DIGEST_FIELD in request.POST,
        "fields": [
            (name, value) for name, values in request.POST.lists() if name not in excluded_fields for value in values
        ],
        "referer": referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else reverse("overview"),
    }
    return render(request, "console/confirm_loosening.html", context, status=409)
