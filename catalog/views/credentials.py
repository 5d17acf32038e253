"""Pages on which a member connects and disconnects their credentials for servers."""

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from mcp.client.oauth import PendingAuthorization

from accounts.models import Member
from accounts.permissions import MemberRequest, require_roles
from catalog.actions import credentials
from catalog.actions.credentials import (
    finish_sign_in,
    get_servers_requiring_credentials,
    pair_with_credentials,
    save_pasted_token,
)
from catalog.clients.oauth import start_authorization
from catalog.models import Server
from catalog.views.servers import sync_and_redirect
from core.crypto import get_cipher
from core.event_loop import run_coroutine
from core.exceptions import UserFacingError
from core.pagination import paginate_queryset

PENDING_SIGN_IN_KEY = "pending_sign_in"  # a session key, which binds the callback to the browser


@require_roles("user")
def list_credentials(request: MemberRequest) -> HttpResponse:
    page = paginate_queryset(
        get_servers_requiring_credentials(request.member), "code", request.GET.get("after", ""), 100
    )
    context = {"page": page, "rows": pair_with_credentials(page.items, request.member)}
    return render(request, "catalog/credentials.html", context)


@require_roles("user")
@require_POST
def connect_credential(request: MemberRequest, code: str) -> HttpResponse:
    server = get_object_or_404(get_servers_requiring_credentials(request.member), code=code)
    if server.member_auth == Server.MemberAuth.TOKEN:
        save_pasted_token(server, request.POST.get("token", ""), by=request.member)
        return _redirect_after_connect(request, server)
    pending = run_coroutine(start_authorization(server))
    encrypted_state = get_cipher().encrypt(pending.model_dump_json().encode()).decode()
    request.session[PENDING_SIGN_IN_KEY] = [request.member.pk, server.pk, server.fingerprint, encrypted_state]
    # Not a redirect: the `form-action` directive of the content security policy allows only this origin.
    response = render(request, "catalog/credential_redirect.html", {"server": server, "url": pending.url})
    response["Refresh"] = f"0; url={pending.url}"
    return response


def _get_pending_slug(request: HttpRequest) -> str:
    """Return the slug of the organization that started the sign-in: the registered callback URL has no prefix."""
    member_id = request.session.get(PENDING_SIGN_IN_KEY, [None])[0]
    return Member.objects.filter(pk=member_id).values_list("org__slug", flat=True).first() or ""


@require_roles("user", get_default_slug=_get_pending_slug)
def handle_oauth_callback(request: MemberRequest, issuer: str) -> HttpResponse:
    member_id, server_id, fingerprint, encrypted_state = request.session.pop(PENDING_SIGN_IN_KEY, [None] * 4)
    server = get_servers_requiring_credentials(request.member).filter(pk=server_id).first()
    try:
        if server is None or (member_id, fingerprint) != (request.member.pk, server.fingerprint):
            raise UserFacingError(
                "That sign-in was not started here, or its server has changed since. Start it again.",
                code="sign_in_not_started",
            )
        pending = PendingAuthorization.model_validate_json(get_cipher().decrypt(encrypted_state))
        finish_sign_in(server, pending, settings.URL + request.get_full_path_info(), by=request.member)
        return _redirect_after_connect(request, server)
    except UserFacingError as error:
        messages.error(request, str(error))
        return redirect("credentials")


@require_roles("user")
@require_POST
def disconnect_credential(request: MemberRequest, code: str) -> HttpResponse:
    credentials.disconnect_credential(get_object_or_404(Server, org=request.org, code=code), by=request.member)
    messages.success(request, f"Your account on {code} is disconnected.")
    return redirect("credentials")


def _redirect_after_connect(request: MemberRequest, server: Server) -> HttpResponse:
    messages.success(request, f"Your account on {server.code} is connected.")
    if server.is_mcp and server.listed_by_id in (None, request.member.pk) and request.member.has_role("admin"):
        return sync_and_redirect(request, server)  # listing its tools requires this credential
    return redirect("credentials")
