"""The pages for channels, deliveries, escalation and a member's preferences."""

from uuid import UUID

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from accounts.permissions import MemberRequest, redirect_back, require_roles, with_organization_lock
from core.durations import format_duration
from core.forms import catch_form_errors
from core.pagination import paginate_queryset
from core.validation import convert_validation_errors
from notifications import actions
from notifications.actions import create_channel, delete_channel, send_test_message, update_channel
from notifications.backends import CHANNEL_BACKENDS
from notifications.definitions import EscalationDefinition
from notifications.forms import ChannelEditForm, ChannelForm, EscalationForm, PreferencesForm
from notifications.models import Channel, Delivery, Escalation, SlackAccount, SlackApp
from notifications.routing import list_unmatched_filters
from policies.snapshot import get_snapshot


@require_roles("admin")
def list_channels(request: MemberRequest) -> HttpResponse:
    deliveries = Delivery.objects.filter(org=request.org).select_related("channel", "member")
    escalation = Escalation.objects.filter(org=request.org, active=True).first()
    context = {
        "slack_app": SlackApp.objects.filter(org=request.org).first(),
        "escalation": escalation,
        "escalation_delay": escalation and format_duration(escalation.after),
        "channels": Channel.objects.filter(org=request.org).order_by("name"),
        "mail_is_set": settings.MAIL_IS_SET,
        "page": paginate_queryset(deliveries, "-id", request.GET.get("after", "")),
    }
    return render(request, "notifications/channels.html", context)


@require_roles("admin")
def add_channel(request: MemberRequest) -> HttpResponse:
    form = ChannelForm(request.POST or None, initial={"kind": request.GET.get("kind")})
    if form.is_valid():
        with catch_form_errors(form):
            channel = create_channel(**form.cleaned_data, by=request.member)
            return render(request, "notifications/channel_added.html", {"channel": channel})
    return render(request, "notifications/new_channel.html", {"form": form})


@require_roles("admin")
@with_organization_lock
def edit_channel(request: MemberRequest, name: str) -> HttpResponse:
    channel = get_object_or_404(Channel, org=request.org, name=name)
    form = ChannelEditForm(request.POST or None, initial=actions.get_channel_settings(channel))
    if form.is_valid():
        with catch_form_errors(form):
            update_channel(channel, **form.cleaned_data, by=request.member)
            messages.success(request, f"{channel} is saved.")
            return redirect(channel)
    page = paginate_queryset(channel.deliveries.all(), "-id", request.GET.get("after", ""))
    return render(
        request,
        "notifications/channel.html",
        {
            "channel": channel,
            "kind_label": CHANNEL_BACKENDS[channel.kind].label,
            "form": form,
            "page": page,
            "unmatched_filters": list_unmatched_filters(get_snapshot(request.org.pk), channel),
        },
    )


@require_roles("admin")
@require_POST
def test_channel(request: MemberRequest, name: str) -> HttpResponse:
    channel = get_object_or_404(Channel, org=request.org, name=name)
    send_test_message(channel, by=request.member)
    return redirect(channel)


@require_roles("admin")
@require_POST
def remove_channel(request: MemberRequest, name: str) -> HttpResponse:
    delete_channel(get_object_or_404(Channel, org=request.org, name=name), by=request.member)
    messages.success(request, f"{name} is removed.")
    return redirect("channels")


@require_roles("admin")
@require_POST
def resend_delivery(request: MemberRequest, delivery_id: UUID) -> HttpResponse:
    actions.resend_delivery(get_object_or_404(Delivery, org=request.org, pk=delivery_id), by=request.member)
    return redirect_back(request)


@require_roles("admin")
@with_organization_lock
def edit_escalation(request: MemberRequest) -> HttpResponse:
    saved = Escalation.objects.filter(org=request.org, active=True).values("after", "role", "channel").first()
    channel_names = Channel.objects.filter(org=request.org).order_by("name").values_list("name", flat=True)
    initial = dict(saved or {"after": "4h", "role": "admin", "channel": ""})
    form = EscalationForm(request.POST or None, initial=initial, channel_names=channel_names)
    if form.is_valid():
        values = {name: value or None for name, value in form.cleaned_data.items()}
        with catch_form_errors(form), convert_validation_errors():
            definition = EscalationDefinition(**values | {"after": format_duration(form.cleaned_data["after"])})
            actions.set_escalation(definition, by=request.member)
            messages.success(request, "The escalation is saved.")
            return redirect("channels")
    return render(request, "notifications/escalation.html", {"form": form, "is_active": saved is not None})


@require_roles("admin")
@require_POST
def disable_escalation(request: MemberRequest) -> HttpResponse:
    actions.disable_escalation(by=request.member)
    messages.success(request, "Escalation is switched off.")
    return redirect("channels")


@require_roles("user")
@with_organization_lock
def edit_preferences(request: MemberRequest) -> HttpResponse:
    form = PreferencesForm(request.POST or None, initial=actions.get_preferences(request.member))
    if form.is_valid():
        with catch_form_errors(form):
            actions.update_preferences(**form.cleaned_data, by=request.member)
            messages.success(request, "Your notification preferences are saved.")
            return redirect("notification_preferences")
    context = {
        "form": form,
        "mail_is_set": settings.MAIL_IS_SET,
        "slack_app": SlackApp.objects.filter(org=request.org).first(),
        "slack_account": SlackAccount.objects.filter(member=request.member).first(),
    }
    return render(request, "notifications/preferences.html", context)
