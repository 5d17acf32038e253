"""Actions that override tool settings and add roles to permissions."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from accounts.audit import update_and_record
from accounts.models import Member, Organization
from catalog.codes import normalize_code
from catalog.definitions import RetryDefinition, SideEffectsName
from catalog.metadata import ToolMetadata
from catalog.metadata_validation import validate_metadata
from catalog.models import Permission, Server, Tool
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.validation import Name, StrictModel, convert_validation_errors

MAX_OVERRIDE_COUNT = 1000
_ROLES = TypeAdapter(Annotated[list[Name], Field(max_length=100)])


class ToolOverride(StrictModel):
    """Omitted fields keep their values. `null` restores the value that the tool declares."""

    side_effects: SideEffectsName | None = None
    approval_retry: RetryDefinition | None = None
    metadata: ToolMetadata | None = Field(None, description="Replaces all of the tool's `metadata_override`.")


def override_tools(org: Organization, tool_codes: Collection[str], override: ToolOverride, *, by: Member) -> int:
    """Apply `override` to all of `tool_codes` atomically. Return the number of tools that changed."""
    codes = {normalize_code(sanitize_text(code)) for code in tool_codes}
    if not 0 < len(codes) <= MAX_OVERRIDE_COUNT:
        raise UserFacingError(f"Pick at least one tool, and at most {MAX_OVERRIDE_COUNT:,}.", code="invalid_tool_count")
    values: dict[str, Any] = {}
    if "side_effects" in override.model_fields_set:
        values["override_side_effects"] = override.side_effects or ""
    if "approval_retry" in override.model_fields_set:
        values["override_retry"] = override.approval_retry and override.approval_retry.model_dump(exclude_none=True)
    if "metadata" in override.model_fields_set:
        values["override_metadata"] = override.metadata.to_layer() if override.metadata else {}
    if not values:
        raise UserFacingError("Pick the side effects or the retry mode to set.", code="override_empty")
    is_key_in_header = override.approval_retry and override.approval_retry.key_location == "header"
    with org.change_atomically():
        tools = list(Tool.objects.filter(org=org, code__in=codes).prefetch_related("server"))
        if missing_codes := codes - {tool.code for tool in tools}:
            raise UserFacingError(f"There is no tool {min(missing_codes)}.", code="tool_not_found")
        for tool in tools:
            if tool.server.kind == Server.Kind.BUILT_IN:
                raise UserFacingError(f"{tool.code} is built in, so it cannot be overridden.", code="tool_built_in")
            if is_key_in_header and tool.server.kind == Server.Kind.LOCAL:
                raise UserFacingError(
                    f"{tool.code} is on a local command, which has no headers. Send its key as an argument.",
                    code="header_key_not_supported",
                )
        changed_count = sum(update_and_record("tool.overridden", tool, by=by, **values) for tool in tools)
        if override.metadata:
            context_tools = load_context_tools(org, [override.metadata])
            for tool in tools:
                validate_metadata(tool, override.metadata, context_tools)
        return changed_count


def load_context_tools(org: Organization, layers: Iterable[ToolMetadata]) -> dict[str, Tool]:
    """Return the active tools that `layers` name as a review context. If one is missing, return all, as suggestions."""
    codes = {layer.review_context.tool for layer in layers if layer.review_context}
    active_tools = Tool.objects.filter(org=org, active=True)
    tools = {tool.code: tool for tool in active_tools.filter(code__in=codes)}
    return tools if len(tools) == len(codes) else {tool.code: tool for tool in active_tools}


def set_permission_roles(permission: Permission, roles: Sequence[str], *, by: Member) -> None:
    """Set `permission.added_roles`. No file declares that field, so `overridden` stays unchanged."""
    with convert_validation_errors():
        added_roles = sorted(set(_ROLES.validate_python(roles)))
    with permission.org.change_atomically():
        permission.refresh_from_db()
        update_and_record(
            "permission.changed", permission, by=by, added_roles=added_roles, overridden=permission.overridden
        )
