"""A template filter, because the call's page belongs to an app that cannot import runs."""

from django import template

from calls.models import Call
from runs.model_turns import get_earlier_thread_entries
from runs.models import Entry, Run
from runs.redaction import SecretRedactor

register = template.Library()


@register.filter
def get_model_reason(call: Call) -> str:
    """Return the text of the model response that requested `call`, with secrets redacted, or ""."""
    run = Run.objects.filter(pk=call.run_id).first() if call.run_id else None
    if run is None or not (call.step or "").isdecimal():
        return ""
    entries = list(Entry.objects.filter(run=run).order_by("number"))
    responses = [entry for entry in entries if entry.kind == Entry.Kind.MODEL and entry.number < int(call.step or 0)]
    redact = SecretRedactor([*get_earlier_thread_entries(run), *entries])
    return redact(responses[-1].body["text"]) if responses else ""
