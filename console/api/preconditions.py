"""`ETag` and `If-Match` for every REST route.

A route's resource is its own path if that answers GET, and otherwise the nearest such parent:
`PUT agents/x/grant` is conditional on `GET agents/x`.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from pathlib import PurePosixPath
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import Resolver404, resolve
from django.utils.cache import set_response_etag
from django.utils.http import parse_etags

from accounts.permissions import TokenRequest
from console.models import MAX_PROCESSING_TIME, Submission
from core.compat import set_request_body
from core.exceptions import ConflictError, UserFacingError


class PreconditionFailedError(UserFacingError):
    status = 412
    code = "precondition_failed"


def add_etag(run: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    """Decorate a route so that a successful GET has an `ETag`."""

    @wraps(run)
    def run_with_etag(request: HttpRequest, **parameters: Any) -> HttpResponseBase:
        response = run(request, **parameters)
        if request.method == "GET" and response.status_code == 200:
            set_response_etag(response)
        return response

    return run_with_etag


@contextmanager
def check_if_match(request: TokenRequest) -> Iterator[None]:
    """Run the block only if `If-Match` is absent or names the current version of the request's resource.

    Conditional requests for one resource run one at a time. They claim a row and hold no transaction, because
    some routes use the network.
    """
    if request.method == "GET" or "If-Match" not in request.headers:
        yield
        return
    path, _ = _get_resource(request)
    key = hashlib.sha256(f"{request.org.pk} {path}".encode()).hexdigest()
    claim, is_claimed = Submission.claim_key(key, MAX_PROCESSING_TIME)
    if not is_claimed:
        raise ConflictError(
            f"Nothing was changed: another conditional request for {path} is still in progress.",
            code="conditional_request_in_progress",
        )
    try:
        # Compression marks an ETag as weak, here or in a proxy, though it still names one exact version.
        expected = {etag.removeprefix("W/") for etag in parse_etags(request.headers["If-Match"])}
        if not expected & {"*", _get_resource(request)[1]}:
            raise PreconditionFailedError(f"Nothing was changed: If-Match is not the current ETag of GET {path}.")
        yield
    finally:
        claim.delete()


def _get_resource(request: HttpRequest) -> tuple[str, str]:
    """The path and the current ETag of the resource that `request` changes."""
    own_path = PurePosixPath(request.path_info)
    for path in map(str, (own_path, *own_path.parents)):
        response = _send_get(request, path, keep_query=path == str(own_path))
        if response is None or response.status_code == 405:
            continue
        if response.status_code != 200:
            raise PreconditionFailedError(f"Nothing was changed: GET {path} answers {response.status_code}.")
        if json.loads(response.content).keys() != {"items", "next"}:
            return path, response["ETag"]
    raise PreconditionFailedError("Nothing was changed: If-Match needs a route that changes a single existing object.")


def _send_get(request: HttpRequest, path: str, *, keep_query: bool) -> HttpResponse | None:
    try:
        match = resolve(path)
    except Resolver404:
        return None
    if match.namespace != "api":
        return None
    subrequest = HttpRequest()
    subrequest.method, subrequest.path, subrequest.path_info = "GET", path, path
    subrequest.META = copy(request.META)
    set_request_body(subrequest, b"")
    if keep_query:
        subrequest.GET = request.GET
    response: HttpResponse = match.func(subrequest, **match.kwargs)
    return response
