"""The `/o/<slug>/` prefix by which a URL names its organization.

The prefix is Django's script prefix for the duration of a request. URL patterns therefore omit it, and `reverse()`,
`redirect()` and `{% url %}` add it. Absolute URLs are built by `build_organization_url`.
"""

import re
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import get_script_prefix, reverse, set_script_prefix

PREFIX_PATTERN = re.compile(r"/o/(?P<slug>[A-Za-z0-9_-]{1,50})(?=/|\Z)")


def split_organization_path(path: str) -> tuple[str, str]:
    """Return the slug in `path` ("" if it has no prefix) and the remainder of `path`."""
    match = PREFIX_PATTERN.match(path)
    return (match["slug"], path[match.end() :]) if match else ("", path)


def remove_organization_prefix(path: str) -> str:
    return split_organization_path(path)[1]


def build_organization_path(slug: str, path: str) -> str:
    """Return `path` under the prefix of `slug`, replacing any prefix that it has."""
    return f"/o/{slug}{remove_organization_prefix(path)}"


def build_organization_url(slug: str, path: str) -> str:
    """Return the absolute URL of `path` in the organization `slug`, for mail, webhooks and MCP results."""
    return settings.URL + build_organization_path(slug, path)


def reverse_unprefixed(url_name: str, *args: Any) -> str:
    """Reverse `url_name` without the current request's prefix, for public pages and stored paths."""
    return remove_organization_prefix(reverse(url_name, args=args))


def get_url_slug(request: HttpRequest) -> str:
    """Return the slug in the URL of `request`, or "" if it has no prefix."""
    return split_organization_path(request.path)[0]


class OrganizationPrefixMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        slug, path = split_organization_path(request.path_info)
        if not slug:
            return self.get_response(request)
        if not path:
            return HttpResponseRedirect(request.get_full_path(force_append_slash=True))
        previous_prefix = get_script_prefix()
        request.path_info = path
        set_script_prefix(build_organization_path(slug, "/"))
        try:
            return self.get_response(request)
        finally:
            set_script_prefix(previous_prefix)

    def process_view(self, request: HttpRequest, view: Callable[..., Any], *_: Any) -> HttpResponse | None:
        """Serve only views for signed-in users under a prefix."""
        if not get_url_slug(request):
            return None
        access = getattr(view, "access", None)
        if access is None:
            raise Http404  # REST takes its organization from the token, which a prefix could contradict
        if access == "public":
            return HttpResponseRedirect(request.get_full_path_info(), preserve_request=True)
        return None
