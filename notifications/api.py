"""REST endpoints for notification channels and deliveries."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status
from pydantic import AwareDatetime

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.durations import format_duration
from core.pagination import Page, PageOut, PaginationParams, paginate_queryset
from core.validation import convert_validation_errors
from notifications import actions
from notifications.actions import create_channel, delete_channel, send_test_message, update_channel
from notifications.backends import CHANNEL_BACKENDS
from notifications.definitions import EscalationDefinition
from notifications.models import Channel, Delivery, Escalation, SlackApp
from notifications.slack import actions as slack_actions

router = Router(tags=["notifications"])


class ChannelOut(Schema):
    name: str
    kind: str
    host: str
    events: list[str]
    tool_codes: list[str]
    agents: list[str]
    rules: list[str]
    show_arguments: bool
    active: bool
    disabled_reason: str


class AddedChannelOut(ChannelOut):
    secret: str | None = Field(description="A webhook's signing secret. It is not shown again.")


class ChannelIn(Schema):
    name: str
    kind: Literal[*CHANNEL_BACKENDS]  # type: ignore[valid-type]
    url: str = Field("", max_length=2000, description="Required for every kind except slack.")
    slack_channel: str = Field("", max_length=100, description="For the kind slack: a channel's ID or #name.")
    events: list[str] = Field([], max_length=100)
    tool_codes: list[str] = []
    agents: list[str] = []
    rules: list[str] = []
    show_arguments: bool = False


class ChannelUpdateIn(Schema):
    events: list[str] | None = Field(None, max_length=100)
    tool_codes: list[str] | None = None
    agents: list[str] | None = None
    rules: list[str] | None = None
    show_arguments: bool | None = None
    active: bool | None = None


class EscalationSchema(Schema):
    after: str | None = Field(None, description="A duration such as 30m or 4h. Null switches escalation off.")
    role: str | None = None
    channel: str | None = None


class PreferencesOut(Schema):
    medium: str
    frequency: str
    away_until: datetime | None


class PreferencesIn(Schema):
    medium: Literal["mail", "slack"] | None = None
    frequency: Literal["immediate", "digest"] | None = None
    away_until: AwareDatetime | None = Field(None, description="Null ends the absence.")


class SlackAppOut(Schema):
    workspace: str | None = Field(None, description="Null if the app is not connected.")
    transport: str | None = None
    allow_decisions: bool = False


class SlackCredentialsIn(Schema):
    bot_token: str = Field(max_length=500)
    app_token: str = Field("", max_length=500, description="For Socket Mode.")
    signing_secret: str = Field("", max_length=500, description="For HTTP.")


class SlackAppUpdateIn(Schema):
    allow_decisions: bool | None = None


class DeliveryOut(Schema):
    id: UUID
    action: str
    channel: str | None = Field(None, validation_alias="channel.name")
    member: str | None = Field(None, validation_alias="member.name")
    state: str
    attempts: int
    detail: str
    created_at: datetime


@router.get("channels", auth=RoleTokenAuth("admin"), response=PageOut[ChannelOut])
def list_channels(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Channel]:
    return paginate_queryset(Channel.objects.filter(org=request.org), "name", paging.after, paging.limit)


@router.post("channels", auth=RoleTokenAuth("admin"), response={201: AddedChannelOut})
def add_channel(request: TokenRequest, body: ChannelIn) -> Status[Channel]:
    return Status(201, create_channel(**body.model_dump(), by=request.member))


@router.get("channels/{name}", auth=RoleTokenAuth("admin"), response=ChannelOut)
def get_channel(request: TokenRequest, name: str) -> Channel:
    return get_object_or_404(Channel, org=request.org, name=name)


@router.patch("channels/{name}", auth=RoleTokenAuth("admin"), response=ChannelOut)
def edit_channel(request: TokenRequest, name: str, body: ChannelUpdateIn) -> Channel:
    channel = get_object_or_404(Channel, org=request.org, name=name)
    update_channel(channel, **body.model_dump(exclude_none=True), by=request.member)
    return channel


@router.delete("channels/{name}", auth=RoleTokenAuth("admin"), response={204: None})
def remove_channel(request: TokenRequest, name: str) -> Status[None]:
    delete_channel(get_object_or_404(Channel, org=request.org, name=name), by=request.member)
    return Status(204, None)


@router.post("channels/{name}/test", auth=RoleTokenAuth("admin"), response=DeliveryOut)
def test_channel(request: TokenRequest, name: str) -> Delivery:
    return send_test_message(get_object_or_404(Channel, org=request.org, name=name), by=request.member)


@router.get("deliveries", auth=RoleTokenAuth("admin"), response=PageOut[DeliveryOut])
def list_deliveries(request: TokenRequest, paging: Query[PaginationParams]) -> Page[Delivery]:
    deliveries = Delivery.objects.filter(org=request.org).select_related("channel", "member")
    return paginate_queryset(deliveries, "-id", paging.after, paging.limit)


@router.post("deliveries/{uuid:delivery_id}/resend", auth=RoleTokenAuth("admin"), response=DeliveryOut)
def resend_delivery(request: TokenRequest, delivery_id: UUID) -> Delivery:
    delivery = get_object_or_404(Delivery, org=request.org, pk=delivery_id)
    actions.resend_delivery(delivery, by=request.member)
    return delivery


@router.get("escalation", auth=RoleTokenAuth("admin"), response=EscalationSchema)
def get_escalation(request: TokenRequest) -> EscalationSchema:
    row = Escalation.objects.filter(org=request.org, active=True).first()
    if row is None:
        return EscalationSchema(after=None)
    return EscalationSchema(after=format_duration(row.after), role=row.role or None, channel=row.channel or None)


@router.put("escalation", auth=RoleTokenAuth("admin"), response=EscalationSchema)
def set_escalation(request: TokenRequest, body: EscalationSchema) -> EscalationSchema:
    if values := body.model_dump(exclude_none=True):
        with convert_validation_errors():
            actions.set_escalation(EscalationDefinition(**values), by=request.member)
    else:
        actions.disable_escalation(by=request.member)
    return get_escalation(request)


@router.get("me/notifications", auth=RoleTokenAuth("user"), response=PreferencesOut)
def get_preferences(request: TokenRequest) -> dict[str, Any]:
    return actions.get_preferences(request.member)


@router.patch("me/notifications", auth=RoleTokenAuth("user"), response=PreferencesOut)
def edit_preferences(request: TokenRequest, body: PreferencesIn) -> dict[str, Any]:
    changes = body.model_dump(exclude_none=True) | body.model_dump(include={"away_until"}, exclude_unset=True)
    actions.update_preferences(**actions.get_preferences(request.member) | changes, by=request.member)
    return actions.get_preferences(request.member)


@router.get("slack", auth=RoleTokenAuth("admin"), response=SlackAppOut)
def get_slack_app(request: TokenRequest) -> dict[str, Any]:
    if (app := SlackApp.objects.filter(org=request.org).first()) is None:
        return {}
    return {"workspace": app.team_name, "transport": app.transport, "allow_decisions": app.allow_decisions}


@router.post("slack", auth=RoleTokenAuth("admin"), response=SlackAppOut)
def connect_slack_app(request: TokenRequest, body: SlackCredentialsIn) -> dict[str, Any]:
    slack_actions.connect_app(**body.model_dump(), by=request.member)
    return get_slack_app(request)


@router.patch("slack", auth=RoleTokenAuth("admin"), response=SlackAppOut)
def edit_slack_app(request: TokenRequest, body: SlackAppUpdateIn) -> dict[str, Any]:
    if body.allow_decisions is not None:
        slack_actions.set_decisions_allowed(body.allow_decisions, by=request.member)
    return get_slack_app(request)


@router.delete("slack", auth=RoleTokenAuth("admin"), response={204: None})
def disconnect_slack_app(request: TokenRequest) -> Status[None]:
    slack_actions.disconnect_app(by=request.member)
    return Status(204, None)


@router.get("slack/manifest", auth=RoleTokenAuth("admin"), response=dict[str, Any])
def get_slack_manifest(request: TokenRequest, transport: Literal["socket", "http"] = "socket") -> dict[str, Any]:
    return slack_actions.build_manifest(request.org, transport)
