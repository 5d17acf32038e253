"""The check of a tool's `read_when`, which the catalog cannot compile."""

from collections.abc import Iterator

from catalog.metadata import ToolMetadata
from catalog.metadata_validation import MetadataError
from catalog.models import Tool
from catalog.schemas import InputSchema
from core.exceptions import UserFacingError
from policies.conditions import check_return_type, get_referenced_fields


def find_read_when_errors(tool: Tool, layer: ToolMetadata) -> Iterator[MetadataError]:
    if not layer.read_when:
        return
    try:
        check_return_type(layer.read_when, number=False)
    except UserFacingError as error:
        yield MetadataError(("read_when",), str(error), error.code)
        return
    fields, schema = get_referenced_fields(layer.read_when), InputSchema(tool.input_schema)
    for root, *names in sorted(fields.read | fields.tested):
        if root == "args" and names and all(names) and (cause := schema.find_path_error(".".join(names))):
            yield MetadataError(("read_when",), f"this tool has {cause}", "argument_not_found")
