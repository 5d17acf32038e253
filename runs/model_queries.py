"""Single model requests outside any run. They block until the model responds, so call them outside a transaction."""

from typing import TypeVar

from django.db import transaction
from django.utils import timezone
from pydantic import BaseModel

from accounts.audit import record_event
from accounts.models import Member
from core.event_loop import run_coroutine
from core.exceptions import UserFacingError
from runs.bindings import select_model
from runs.budget import ModelSelection
from runs.models import Binding, Entry

OutputT = TypeVar("OutputT", bound=BaseModel)

PROBE_TOOL = {
    "name": "confirm",
    "description": "Confirms that the connection works.",
    "parameters_json_schema": {"type": "object", "properties": {}},
}


def request_structured_output(org_id: int, instructions: str, text: str, output_type: type[OutputT]) -> OutputT:
    """Request an `output_type` from the default model, without tools. Raise `UserFacingError` on failure."""
    selection = select_model(org_id)
    from runs.model_client import request_structured_completion

    return run_coroutine(request_structured_completion(selection, instructions, text, output_type))


def probe_binding(binding: Binding, *, by: Member) -> None:
    """Send one short request that offers `PROBE_TOOL`, and store the result in the binding's `test_*` fields."""
    from runs.model_client import INTERACTIVE_LIMITS, request_completion

    prompt = Entry(kind=Entry.Kind.PROMPT, body={"text": "Call the confirm tool."})
    try:
        reply = run_coroutine(
            request_completion(
                ModelSelection(binding, binding.model),
                "This is a test of the connection.",
                [prompt],
                [PROBE_TOOL],
                max_tokens=min(binding.max_output_tokens, 1024),
                limits=INTERACTIVE_LIMITS,
            )
        )
    except UserFacingError as error:
        binding.test_passed, binding.test_detail = False, str(error)
    else:
        suffix = " and called a tool" if reply.tool_calls else ", but did not call the tool that it was asked to"
        binding.test_passed, binding.test_detail = True, f"{binding.model} answered{suffix}."
    binding.tested_at = timezone.now()
    with transaction.atomic():
        binding.save(update_fields=["tested_at", "test_passed", "test_detail"])
        record_event("binding.tested", subject=binding, by=by, passed=binding.test_passed)
