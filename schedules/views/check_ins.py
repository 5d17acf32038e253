"""The check-in endpoint. It follows Healthchecks' pinging API, so that existing wrappers work."""

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods

from accounts.permissions import allow_anonymous
from core.exceptions import UserFacingError
from schedules.external.check_ins import CheckInRateLimitError, find_schedule_by_token, parse_check_in, record_check_in

MAX_BODY_BYTES = 2 * 2**20  # a longer body is a job's output, and is ignored


@allow_anonymous
@csrf_exempt
@require_http_methods(["GET", "HEAD", "POST", "PUT"])
def receive_check_in(request: HttpRequest, token: str, suffix: str = "") -> HttpResponse:
    schedule = find_schedule_by_token(token)
    if schedule is None:
        return _build_response("No external schedule has this check-in URL. It may have been rotated.", 404)
    try:
        record_check_in(schedule, parse_check_in(suffix, request.GET.get("rid", ""), request.read(MAX_BODY_BYTES)))
    except UserFacingError as error:
        response = _build_response(str(error), error.status)
        if isinstance(error, CheckInRateLimitError):
            response["Retry-After"] = 60 - timezone.now().second
        return response
    return _build_response("OK", 200)


def _build_response(text: str, status: int) -> HttpResponse:
    return HttpResponse(text, status=status, content_type="text/plain; charset=utf-8")
