"""Checks of tool metadata against the catalog: its paths name real arguments, and its context is a read."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from catalog.metadata import Constant, KeyPath, ReviewContext, ToolMetadata
from catalog.models import Tool
from catalog.schemas import InputSchema
from core.argument_paths import format_location
from core.documents import Document
from core.exceptions import UserFacingError
from core.validation import suggest_closest_match


class MetadataError(NamedTuple):
    key_path: KeyPath
    cause: str
    code: str


# Checks that need an app above this one, such as compiling `read_when`. That app registers them when it is ready.
metadata_checks: list[Callable[[Tool, ToolMetadata], Iterator[MetadataError]]] = []


def find_metadata_errors(tool: Tool, layer: ToolMetadata, tools: Mapping[str, Tool]) -> Iterator[MetadataError]:
    """Yield the errors of `layer`, which is already set on `tool`. `tools` has the possible context tools, by code."""
    schema = InputSchema(tool.input_schema)
    for key_path, path in layer.iterate_argument_paths():
        is_context = key_path[0] == "review_context"
        if cause := _find_source_error(schema, path) if is_context else schema.find_path_error(path):
            prefix = "review_context_" if is_context else ""
            yield MetadataError(key_path, f"this tool has {cause}", f"{prefix}argument_not_found")
    if layer.review_context:
        yield from _find_context_errors(layer.review_context, tools)
    context = tool.metadata.review_context
    for source in context.arguments.values() if context and context.compare else ():
        # The read gets a placeholder for a secret, so the comparison would be of something else.
        if isinstance(source, str) and source in InputSchema(tool.input_schema, (), tool.metadata.secret).secret_names:
            cause = f"compare cannot use the secret argument {source!r}"
            yield MetadataError(("secret" if layer.secret else "review_context",), cause, "review_context_secret")
    for path, display in layer.display.items():
        if display.against_context and not tool.metadata.review_context:
            cause = "against_context requires a review_context, whose result is the old text"
            yield MetadataError(("display", path), cause, "review_context_required")
    for check in metadata_checks:
        yield from check(tool, layer)


def validate_metadata(tool: Tool, layer: ToolMetadata, tools: Mapping[str, Tool]) -> None:
    for error in find_metadata_errors(tool, layer, tools):
        raise UserFacingError(f"{tool.code}: {format_location(error.key_path)}: {error.cause}", code=error.code)


def validate_file_metadata(
    tool: Tool, layer: ToolMetadata, tools: Mapping[str, Tool], document: Document, key_path: KeyPath
) -> None:
    """Like `validate_metadata`, but name the line of `document`, in which `layer` is at `key_path`."""
    for error in find_metadata_errors(tool, layer, tools):
        with document.locate_errors(*key_path, *error.key_path):
            raise UserFacingError(error.cause, code=error.code)


def _find_source_error(schema: InputSchema, path: str) -> str | None:
    """A review context also accepts a top-level name that contains a dot."""
    return None if path in schema.public_schema.get("properties", {}) else schema.find_path_error(path)


def _find_context_errors(context: ReviewContext, tools: Mapping[str, Tool]) -> Iterator[MetadataError]:
    read_tool = tools.get(context.tool)
    if read_tool is None:
        cause = f"there is no tool {context.tool}.{suggest_closest_match(context.tool, tools)}"
        yield MetadataError(("review_context", "tool"), cause, "review_context_tool_not_found")
        return
    # A tool with a dry-run mode qualifies through `read_when`, which is evaluated again for each read.
    if not (read_tool.is_read or read_tool.metadata.read_when):
        cause = f"{context.tool} is not a read, and opening an approval must change nothing"
        yield MetadataError(("review_context", "tool"), cause, "review_context_not_read")
    schema = InputSchema(read_tool.input_schema)
    for name, source in context.arguments.items():
        key_path = ("review_context", "arguments", name)
        if path_error := _find_source_error(schema, name):
            yield MetadataError(key_path, f"{context.tool} has {path_error}", "review_context_argument_not_found")
        elif isinstance(source, Constant):
            for message in schema.get_errors({name: source.value}):
                if message.startswith((f"{name}:", f"{name}.")):
                    yield MetadataError(key_path, message, "review_context_constant_invalid")
    for name in read_tool.input_schema.get("required", ()):
        if name not in context.arguments:
            cause = f"{context.tool} requires {name!r}. Say which argument fills it, as {name}: <argument>"
            yield MetadataError(("review_context",), cause, "review_context_argument_missing")
