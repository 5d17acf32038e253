"""Error pages. Under /api/ the same errors are returned in the REST error format."""

from django.conf import settings
from django.core.exceptions import DisallowedHost, TooManyFieldsSent, TooManyFilesSent
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string

from console.rest import build_error_response

WRONG_HOST_ADVICE = (
    "Open the address that you were given. If it is this one, the host has to set COUNTERSIGN_URL to it."
)


def handle_bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, DisallowedHost):
        return render_error_page(request, 400, "Countersign is not at this address", WRONG_HOST_ADVICE)
    if isinstance(exception, TooManyFieldsSent):
        return _render_limit_error(request, settings.DATA_UPLOAD_MAX_NUMBER_FIELDS, "fields")
    if isinstance(exception, TooManyFilesSent):
        return _render_limit_error(request, settings.DATA_UPLOAD_MAX_NUMBER_FILES, "files")
    return render_error_page(
        request, 400, "That request cannot be read", "Nothing was changed. Go back and send it again."
    )


def _render_limit_error(request: HttpRequest, limit: int, item_name: str) -> HttpResponse:
    return render_error_page(
        request, 400, f"That is too many {item_name}", f"Nothing was changed. A request takes at most {limit:,}."
    )


def handle_forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error_page(request, 403, "You cannot open this", str(exception))


def handle_csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    if reason.startswith(("Origin checking", "Referer checking")):
        return render_error_page(
            request, 403, "That form came from another address", f"Nothing was changed. {WRONG_HOST_ADVICE}"
        )
    advice = "Nothing was changed. You signed in again after opening it: go back and reload."
    return render_error_page(request, 403, "That page was out of date", advice)


def handle_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error_page(
        request, 404, "Nothing is here", "Check the address, and that you are in the right organization."
    )


def handle_server_error(request: HttpRequest) -> HttpResponse:
    return render_error_page(
        request, 500, "Something broke", "The fault is ours, and is in the server's log. Try again shortly."
    )


def render_database_outage(request: HttpRequest) -> HttpResponse:
    return render_error_page(request, 503, "The database is not answering", "Nothing was changed. Try again shortly.")


def render_error_page(request: HttpRequest, status: int, title: str, advice: str) -> HttpResponse:
    if request.path.startswith("/api/"):
        return build_error_response(status, f"{title}. {advice}")
    # Rendered without the request, so that it needs no database.
    return HttpResponse(render_to_string("console/error.html", {"title": title, "advice": advice}), status=status)
