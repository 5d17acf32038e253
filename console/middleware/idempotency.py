"""Makes every form idempotent: a repeated submission gets the first one's response, and its view does not run again.

Django masks the CSRF token afresh for each rendering of a page. That token, the URL and the posted data therefore
identify one submission, with no markup in any template. The stored response is encrypted with a key derived from the
same three, none of which is stored, so the database and the secret keys together cannot reveal a new token in it.
"""

import base64
import hashlib
import hmac
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from http import HTTPStatus

from cryptography.fernet import Fernet
from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils import timezone

from console.models import Submission
from console.views.errors import render_database_outage, render_error_page

log = logging.getLogger(__name__)

REPLAY_WINDOW = timedelta(minutes=2)
TOKEN_FIELD = "csrfmiddlewaretoken"


@dataclass(frozen=True)
class SubmissionKeys:
    lookup_key: str
    cipher: Fernet


class IdempotencyMiddleware:
    """It wraps the session and CSRF middleware, because signing in replaces the cookies that they check."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if not _is_form_submission(request):
            return self.get_response(request)
        keys = _derive_keys(request)
        try:
            submission, is_first = Submission.claim_key(keys.lookup_key, timedelta(seconds=settings.SESSION_COOKIE_AGE))
        except (OperationalError, InterfaceError):
            return render_database_outage(request)
        if not is_first:
            return _replay_response(request, submission, keys.cipher)
        response = self.get_response(request)
        try:
            _store_response(request, response, submission, keys.cipher)
        except (OperationalError, InterfaceError) as error:
            log.warning("The response to a form submission was not stored for replay: %s", error)
        return response


def _is_form_submission(request: HttpRequest) -> bool:
    return (
        request.method == "POST"
        and settings.CSRF_COOKIE_NAME in request.COOKIES
        # htmx posts only previews, which have no effect and have to reflect the current state.
        and "HX-Request" not in request.headers
        # An unmasked token, which a script copies from the cookie, is the same for every rendering.
        and len(request.POST.get(TOKEN_FIELD, "")) == CSRF_TOKEN_LENGTH
    )


def _derive_keys(request: HttpRequest) -> SubmissionKeys:
    files = []
    for field, uploads in request.FILES.lists():
        for upload in uploads:
            checksum = hashlib.sha256()
            for chunk in upload.chunks():
                checksum.update(chunk)
            upload.seek(0)
            files.append((field, upload.name, checksum.hexdigest()))
    content = json.dumps([request.get_full_path(), sorted(request.POST.lists()), files])
    digest = hmac.digest(request.POST[TOKEN_FIELD].encode(), content.encode(), "sha512")
    return SubmissionKeys(digest[:32].hex(), Fernet(base64.urlsafe_b64encode(digest[32:])))


def _get_credentials(cookies: dict[str, str]) -> list[str]:
    return [cookies.get(name, "") for name in (settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME)]


def _store_response(request: HttpRequest, response: HttpResponse, submission: Submission, cipher: Fernet) -> None:
    status = response.status_code
    if HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.SERVICE_UNAVAILABLE:
        submission.delete()  # the request was refused, so it may be retried
        return
    new_cookies = {name: cookie.value for name, cookie in response.cookies.items()}
    stored = {
        "status": status,
        "headers": dict(response.headers),
        "cookies": {name: [cookie.value, dict(cookie)] for name, cookie in response.cookies.items()},
        "body": "" if response.streaming else response.content.decode("latin-1"),
        "form_action": getattr(response, "form_action", ""),
        # The browser repeats the request with its old cookies or, if this response reached it, with the new ones.
        "credentials": [_get_credentials(request.COOKIES), _get_credentials(request.COOKIES | new_cookies)],
    }
    replay_until = timezone.now() + REPLAY_WINDOW
    # Anyone can submit a public form, so those rows are not kept for the length of a session.
    is_signed_in = hasattr(request, "user") and request.user.is_authenticated
    Submission.objects.filter(pk=submission.pk).update(
        response="" if response.streaming else cipher.encrypt(json.dumps(stored).encode()).decode(),
        replay_until=replay_until,
        expires_at=submission.expires_at if is_signed_in else replay_until,
    )


def _replay_response(request: HttpRequest, submission: Submission, cipher: Fernet) -> HttpResponse:
    if submission.response is None:
        advice = "It is still being processed, or was interrupted. Check its result before you submit it again."
        return render_error_page(request, 409, "This form was already submitted", advice)
    if submission.response and submission.replay_until and timezone.now() < submission.replay_until:
        stored = json.loads(cipher.decrypt(submission.response))
        if _get_credentials(request.COOKIES) in stored["credentials"]:
            response = HttpResponse(
                stored["body"].encode("latin-1"), status=stored["status"], headers=stored["headers"]
            )
            for name, (value, attributes) in stored["cookies"].items():
                response.cookies[name] = value
                response.cookies[name].update(attributes)
            response.form_action = stored["form_action"]  # type: ignore[attr-defined]
            return response
    advice = "Nothing was changed this time. To submit it again, open its page again."
    return render_error_page(request, 409, "This form was already submitted", advice)
