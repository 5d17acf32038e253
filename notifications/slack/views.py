"""The Slack app's settings page, account linking, and the endpoint of the HTTP transport."""

import json

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from slack_sdk.signature import SignatureVerifier

from accounts.permissions import MemberRequest, allow_anonymous, require_roles
from core.exceptions import UserFacingError
from core.forms import catch_form_errors
from core.leases import is_lease_active
from notifications.forms import SlackCredentialsForm
from notifications.models import Channel, SlackApp
from notifications.slack import actions
from notifications.slack.interactions import handle_interaction


@require_roles("admin")
def edit_app(request: MemberRequest) -> HttpResponse:
    app = SlackApp.objects.filter(org=request.org).first()
    transport = "http" if request.GET.get("transport", app and app.transport) == "http" else "socket"
    form = SlackCredentialsForm(request.POST or None)
    del form.fields["app_token" if transport == "http" else "signing_secret"]
    if form.is_valid():
        with catch_form_errors(form):
            app = actions.connect_app(**form.cleaned_data, by=request.member)
            messages.success(request, f"The Slack workspace {app} is connected.")
            return redirect("slack_app")
    context = {
        "app": app,
        "form": form,
        "transport": transport,
        "manifest": json.dumps(actions.build_manifest(request.org, transport), indent=2),
        "is_socket_open": app and is_lease_active(app.lease_expires_at) and not app.connection_error,
        "has_https_url": settings.URL.startswith("https://"),
        "linked_count": app.accounts.count() if app else 0,
        "has_channel": Channel.objects.filter(org=request.org, kind="slack", active=True).exists(),
    }
    return render(request, "notifications/slack_app.html", context)


@require_roles("admin")
@require_POST
def set_decisions_allowed(request: MemberRequest) -> HttpResponse:
    actions.set_decisions_allowed(request.POST.get("allow_decisions") == "on", by=request.member)
    return redirect("slack_app")


@require_roles("admin")
@require_POST
def disconnect_app(request: MemberRequest) -> HttpResponse:
    actions.disconnect_app(by=request.member)
    messages.success(request, "The Slack app is disconnected.")
    return redirect("slack_app")


@require_roles("user")
@require_POST
def request_link(request: MemberRequest) -> HttpResponse:
    actions.send_link_request(request.member)
    messages.success(request, "Countersign has sent you a direct message in Slack. Open the link in it.")
    return redirect("notification_preferences")


@require_roles("user")
def link_account(request: MemberRequest) -> HttpResponse:
    token = request.GET.get("token", "")
    if request.method == "POST":
        actions.link_account(token, by=request.member)
        messages.success(request, "Your Slack account is linked.")
        return redirect("notification_preferences")
    try:
        app, slack_user_id = actions.read_link_token(token, request.member)
    except UserFacingError as error:
        return render(request, "notifications/link_slack_account.html", {"error": error})
    return render(request, "notifications/link_slack_account.html", {"app": app, "slack_user_id": slack_user_id})


@require_roles("user")
@require_POST
def unlink_account(request: MemberRequest) -> HttpResponse:
    actions.unlink_account(request.member, by=request.member)
    messages.success(request, "Your Slack account is unlinked.")
    return redirect("notification_preferences")


@allow_anonymous
@csrf_exempt
@require_POST
def receive_interaction(request: HttpRequest, slug: str) -> HttpResponse:
    app = SlackApp.objects.filter(org__slug=slug, signing_secret__isnull=False).first()
    if app is None or not SignatureVerifier(app.signing_secret).is_valid_request(request.body, dict(request.headers)):
        message = "X-Slack-Signature is invalid, or X-Slack-Request-Timestamp is more than five minutes from now."
        return JsonResponse({"error": {"code": "invalid_slack_signature", "message": message}}, status=401)
    if request.POST.get("ssl_check"):
        return HttpResponse()
    try:
        payload = json.loads(request.POST.get("payload", ""))
    except (ValueError, RecursionError):
        payload = None  # reported like any other malformed payload
    try:
        handle_interaction(app, payload)
    except UserFacingError as error:
        return JsonResponse({"error": {"code": error.code, "message": str(error)}}, status=error.status)
    return HttpResponse()
