"""Filters and tags that every template has."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from django import template
from django.template.defaultfilters import pluralize
from django.utils import dateformat, timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from accounts.models import Member
from approvals.renderers.invisible import escape_visibly
from core.forms import render_version_field
from core.organization_urls import build_organization_path
from schedules.cron import UTC_TIME_FORMAT

register = template.Library()


@register.filter
def format_dollars(amount: Decimal | None) -> str:
    if amount is None:
        return "—"
    return "under $0.0001" if 0 < amount < Decimal("0.0001") else f"${amount:,.{4 if 0 < amount < 1 else 2}f}"


@register.filter
def format_seconds(length: float | None) -> str:
    if length is None:
        return "—"
    if length < 1:
        return f"{length * 1000:.0f} ms"
    if length < 90:
        return f"{length:.1f} s"
    return f"{length / 60:.0f} min" if length < 5400 else f"{length / 3600:.1f} h"


register.simple_tag(render_version_field, name="version_field")
register.simple_tag(build_organization_path, name="organization_path")

TONES = {
    "good": {"succeeded", "ok", "enabled", "active", "agrees", "up", "fired", "delivered"},
    "wait": {"held", "waiting", "write", "mismatch", "no_tool_calls", "skipped", "changed", "new", "late"},
    "busy": {"approved", "running", "queued"},
    "bad": {"failed", "unknown", "refused", "rejected", "destructive", "over_budget", "missed", "down", "deny"},
}
MINUTE, HOUR, DAY = 60, 3600, 86400
# (name, length in seconds, shortest duration that uses the unit)
UNITS = [
    ("year", 365 * DAY, 700 * DAY),
    ("month", 30.4 * DAY, 60 * DAY),
    ("day", DAY, 23.5 * HOUR),
    ("hour", HOUR, 59.5 * MINUTE),
    ("minute", MINUTE, 0),
]
UTC_TIME = re.compile(r"\d\d [A-Z][a-z]{2} 2\d{3} \d\d:\d\d UTC")


@register.filter
def get_status_class(state: str) -> str:
    return next((name for name, states in TONES.items() if state in states), "plain")


@register.simple_tag
def badge(state: str, label: str = "") -> SafeString:
    """Render `state` as a badge with text, a shape and a colour."""
    return format_html(
        '<span class="badge {}">{}</span>', get_status_class(state), label or state.replace("_", " ").capitalize()
    )


@register.filter
def has_role(member: Member, roles: str) -> bool:
    return member.has_role(*roles.split())


@register.filter
def format_datetime(timestamp: datetime | None, zone: str = "") -> str:
    """A time in the viewer's zone, or in the one given."""
    if not timestamp:
        return "—"
    local = timezone.localtime(timestamp, ZoneInfo(zone) if zone else None)
    day = "D j M" if local.year == timezone.now().year else "j M Y"
    return format_html(
        '<time datetime="{}">{}</time>', timestamp.isoformat(), dateformat.format(local, f"{day}, H:i T")
    )


@register.filter
def format_relative_time(timestamp: datetime | None) -> str:
    """ "5 minutes ago" or "in 2 days", with the exact time on hover."""
    if not timestamp:
        return "—"
    seconds = (timestamp - timezone.now()).total_seconds()
    if abs(seconds) < 60:
        text = "just now" if seconds <= 0 else "in under a minute"
    else:
        text = f"{_format_span(-seconds)} ago" if seconds < 0 else f"in {_format_span(seconds)}"
    exact = dateformat.format(timezone.localtime(timestamp), "j M Y, H:i:s T")
    return format_html('<time datetime="{}" title="{}">{}</time>', timestamp.isoformat(), exact, text)


def _format_span(seconds: float) -> str:
    """Format `seconds` rounded to the nearest unit, so that just under 72 hours is still 3 days."""
    unit, length = next((unit, length) for unit, length, threshold in UNITS if seconds >= threshold)
    count = round(seconds / length)
    return f"{count}\N{NO-BREAK SPACE}{unit}{pluralize(count)}"


@register.filter
def format_inline_code(text: str) -> SafeString:
    """Escape `text`, and wrap its backtick-quoted parts in `<code>`."""
    return mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


@register.filter
def localize_times(text: str) -> SafeString:
    """Escape `text`, and convert the UTC times in it to the viewer's time zone."""
    return mark_safe(UTC_TIME.sub(_localize_match, escape(text)))


def _localize_match(match: re.Match[str]) -> str:
    try:
        return format_datetime(datetime.strptime(match[0], UTC_TIME_FORMAT).replace(tzinfo=UTC))
    except ValueError:  # the text may include tool output that only resembles a time
        return match[0]


@register.filter
def insert_word_breaks(code: str) -> SafeString:
    """Escape `code`, and allow a line break after each dot, slash, underscore and @."""
    return mark_safe("<wbr>".join(map(escape, re.split(r"(?<=[./_@])(?=\w)", code))))


register.filter("mark_invisible_characters", escape_visibly)
