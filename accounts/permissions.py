"""Access control. Every route declares its access with `require_roles`, `allow_anonymous` or `RoleTokenAuth`."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import unquote, urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from allauth.mfa.utils import is_mfa_enabled
from django.contrib import messages
from django.contrib.auth import logout
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import clear_script_prefix, reverse
from django.utils import timezone
from django.utils.encoding import escape_uri_path
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect, HttpResponseClientRefresh
from django_htmx.middleware import HtmxDetails
from ninja.security import HttpBearer

from accounts.actions import tokens
from accounts.actions.tokens import LAST_USED_PRECISION, is_sign_in_expired, record_token_use
from accounts.models import Member, Organization, Token, TokenScope, User
from core.exceptions import ForbiddenError, UserFacingError
from core.organization_urls import build_organization_path, get_url_slug, reverse_unprefixed

SAFE_METHODS = ("GET", "HEAD")

P = ParamSpec("P")
View = TypeVar("View", bound=Callable[..., Any])


class MemberRequest(HttpRequest):
    user: User
    member: Member
    org: Organization
    memberships: list[Member]
    htmx: HtmxDetails


class TokenRequest(HttpRequest):
    auth: Token
    member: Member
    org: Organization


def allow_anonymous(view: View) -> View:
    view.access = "public"  # type: ignore[attr-defined]
    return view


def require_roles(
    *roles: str,
    get_default_slug: Callable[[HttpRequest], str] = lambda request: "",
) -> Callable[[Callable[Concatenate[MemberRequest, P], HttpResponseBase]], Callable[..., HttpResponseBase]]:
    """Restrict a view to signed-in members who have any of `roles`. Every member has the role "user".

    The view runs only under an organization's URL prefix. A GET without one is redirected to the organization that
    `get_default_slug` returns, or else to the last one opened.

    A `UserFacingError` raised by a POST is shown as a message on the referring page.
    """

    def decorate_view(
        view: Callable[Concatenate[MemberRequest, P], HttpResponseBase],
    ) -> Callable[..., HttpResponseBase]:
        @wraps(view)
        def check_access(http_request: HttpRequest, /, *args: P.args, **kwargs: P.kwargs) -> HttpResponseBase:
            request = cast(MemberRequest, http_request)
            if http_request.user.is_authenticated and is_sign_in_expired(request.user):
                logout(request)
            if not http_request.user.is_authenticated:
                return _redirect_with_next(request, reverse_unprefixed("account_login"))
            _attach_membership(request, _get_requested_slug(request) or get_default_slug(request))
            if response := _redirect_to_organization(request):
                return response
            if not request.member.has_role(*roles):
                raise PermissionDenied(_format_missing_role_error(roles))
            if response := get_second_factor_redirect(request, request.member):
                return response
            _remember_organization(request)
            _activate_viewer_timezone(request)
            try:
                return view(request, *args, **kwargs)
            except UserFacingError as error:
                if request.method != "POST":
                    raise PermissionDenied(str(error)) from error
                messages.error(request, str(error))
                return redirect_back(request)

        check_access.access = roles  # type: ignore[attr-defined]
        return check_access

    return decorate_view


def with_organization_lock(
    view: Callable[Concatenate[MemberRequest, P], HttpResponse],
) -> Callable[Concatenate[MemberRequest, P], HttpResponse]:
    """Run a POST under the organization's row lock, so that an `EditForm`'s check and save are atomic.

    The view must make no network request.
    """

    @wraps(view)
    def run_with_lock(request: MemberRequest, /, *args: P.args, **kwargs: P.kwargs) -> HttpResponse:
        if request.method != "POST" or request.htmx:
            return view(request, *args, **kwargs)
        with transaction.atomic():
            request.org.lock_row()
            request.org.refresh_from_db()
            return view(request, *args, **kwargs)

    return run_with_lock


class RoleTokenAuth(HttpBearer):
    """Restricts a REST route to `api` tokens whose member has any of `roles`."""

    def __init__(self, *roles: str) -> None:
        super().__init__()
        self.access = roles

    def authenticate(self, request: HttpRequest, secret: str) -> Token | None:
        token = tokens.find_token(secret, TokenScope.API)
        if token is not None:
            if not token.member.has_role(*self.access):
                raise ForbiddenError(_format_missing_role_error(self.access), code="role_required")
            token_request = cast(TokenRequest, request)
            token_request.member, token_request.org = token.member, token.member.org
            token_request.member.route, token_request.member.issuer = "api", token.issuer
            if token.last_used_at is None or token.last_used_at < timezone.now() - LAST_USED_PRECISION:
                record_token_use([token.pk])
        return token


def redirect_back(request: MemberRequest) -> HttpResponse:
    """Redirect to the referring page, or refresh the page for an htmx request."""
    if request.htmx:
        return HttpResponseClientRefresh()
    referer = request.headers.get("Referer", "")
    return redirect(referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else "overview")


def get_second_factor_redirect(request: MemberRequest, member: Member) -> HttpResponse | None:
    """Return a redirect to second-factor setup if `member.org` requires a second factor and the user has none."""
    if member.org.require_second_factor and not is_mfa_enabled(request.user):
        return _redirect_with_next(request, reverse_unprefixed("mfa_activate_totp"))
    return None


def _format_missing_role_error(roles: tuple[str, ...]) -> str:
    return f"This needs the {' or '.join(roles)} role. An admin can give it to you."


def _redirect_with_next(request: MemberRequest, url: str) -> HttpResponse:
    """Redirect the browser tab to `url`, with the current page as the `next` parameter."""
    overview_path = reverse("overview")
    if request.htmx:
        is_same_host = url_has_allowed_host_and_scheme(request.htmx.current_url, {request.get_host()})
        current_path = (
            urlsplit(request.htmx.current_url or "")._replace(scheme="", netloc="").geturl()
            if is_same_host
            else overview_path
        )
        return HttpResponseClientRedirect(redirect_to_login(current_path, url).url)
    return redirect_to_login(request.get_full_path() if request.method == "GET" else overview_path, url)


def _attach_membership(request: MemberRequest, slug: str) -> None:
    """Set `request.member` to the membership in `slug`, or in the last organization opened if `slug` is empty."""
    request.memberships = list(request.user.get_memberships().select_related("org").order_by("org__name"))
    if not request.memberships:
        raise PermissionDenied("You are not an active member of any organization. Ask an admin to invite you.")
    by_slug = {member.org.slug: member for member in request.memberships}
    if slug and slug not in by_slug:
        clear_script_prefix()  # the error page must not link back into this organization
        raise PermissionDenied("You are not an active member of the organization in this URL.")
    member = by_slug.get(slug or request.session.get("org", ""), request.memberships[0])
    member.route = "console"
    request.member, request.org = member, member.org


def _get_requested_slug(request: HttpRequest) -> str:
    """Return the slug in `?org=` (links of release 0.1.0 and the organization selector), or else in the path."""
    return (request.GET.get("org", "") if request.method in SAFE_METHODS else "") or get_url_slug(request)


def _redirect_to_organization(request: MemberRequest) -> HttpResponse | None:
    """Return a redirect to the same page under the prefix of `request.org`, or None if the URL already has it."""
    if get_url_slug(request) == request.org.slug:
        return None
    # The page that sent a fragment request or a form may show a different organization than `request.org`.
    if request.htmx:
        return HttpResponseClientRefresh()
    if request.method not in SAFE_METHODS:
        raise PermissionDenied("This form's URL names no organization, so nothing was changed. Go back and reload.")
    query = request.GET.copy()
    query.pop("org", None)
    path = build_organization_path(request.org.slug, escape_uri_path(request.path))
    return redirect(f"{path}?{query.urlencode()}" if query else path)


def _remember_organization(request: MemberRequest) -> None:
    """Record where URLs without a prefix redirect to. Polling by a background tab does not count."""
    if request.method == "GET" and not request.htmx and request.session.get("org") != request.org.slug:
        request.session["org"] = request.org.slug


def _activate_viewer_timezone(request: HttpRequest) -> None:
    timezone.deactivate()
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        timezone.activate(ZoneInfo(unquote(request.COOKIES.get("countersign_zone", "UTC"))))
