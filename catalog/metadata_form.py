"""The form for a tool's metadata override. It has one field for each key of `ToolMetadata`."""

import copy
import io
from collections.abc import Mapping
from typing import Any

from django import forms
from pydantic import ValidationError
from ruamel.yaml import YAML

from catalog.actions.tools import load_context_tools
from catalog.metadata import KeyPath, ToolMetadata, merge_layers
from catalog.metadata_validation import find_metadata_errors
from catalog.models import Tool
from core.argument_paths import format_location
from core.documents import Document
from core.exceptions import UserFacingError
from core.forms import EditForm
from core.validation import capitalize_message, format_error_cause

MAX_FIELD_LENGTH = 10_000
EMPTY_TEXT = '""'  # overrides an inherited text with none, since an empty field inherits
MULTILINE_KEYS = ("display", "review_context")
TEXT_KEYS = {key for key, field in ToolMetadata.model_fields.items() if field.annotation is str}


class MetadataForm(EditForm):
    save_button = "save"

    def __init__(self, data: Mapping[str, Any] | None, tool: Tool) -> None:
        super().__init__(data, initial=format_layer(tool.override_metadata, fill_missing=True))
        self.tool = tool
        self.layer: ToolMetadata | None = None  # the override that was entered, if it is valid
        inherited = format_layer(merge_layers(*tool.inherited_layers).to_layer())
        for key, field in ToolMetadata.model_fields.items():
            attributes = {"class": "mono", "placeholder": inherited.get(key, ""), "spellcheck": "false"}
            row_count = max(2, (self.initial[key] or inherited.get(key, "")).count("\n") + 1)
            self.fields[key] = forms.CharField(
                required=False,
                max_length=MAX_FIELD_LENGTH,
                help_text=field.description or "",
                widget=forms.Textarea(attributes | {"rows": row_count})
                if key in MULTILINE_KEYS
                else forms.TextInput(attributes),
            )

    def build_draft(self) -> Tool:
        """Return an unsaved copy of the tool with the entered override, or with the stored one if that is invalid."""
        draft = copy.copy(self.tool)
        if self.layer is not None:
            draft.override_metadata = self.layer.to_layer()
            for cached_name in ("metadata", "schema"):
                vars(draft).pop(cached_name, None)
        return draft

    def clean(self) -> None:
        values: dict[str, Any] = {}
        for key, text in list(self.cleaned_data.items()):
            try:
                values |= {key: _parse_field(key, text)} if text else {}
            except UserFacingError as error:
                self.add_error(key, str(error))
        try:
            self.layer = ToolMetadata.model_validate(values)
        except ValidationError as validation_error:
            for details in validation_error.errors()[:10]:
                self._add_located_error(details["loc"], format_error_cause(details))
            return
        draft = self.build_draft()
        context_tools = load_context_tools(self.tool.org, [self.layer]) | {draft.code: draft}
        for metadata_error in find_metadata_errors(draft, self.layer, context_tools):
            self._add_located_error(metadata_error.key_path, metadata_error.cause)
        if self.errors:
            self.layer = None

    def _add_located_error(self, key_path: KeyPath, cause: str) -> None:
        location = format_location(tuple(segment for segment in key_path[1:] if isinstance(segment, str)))
        self.add_error(str(key_path[0]), f"{location}: {cause}" if location else capitalize_message(cause))


def format_layer(layer: Mapping[str, Any], *, fill_missing: bool = False) -> dict[str, str]:
    """Return the text of each key of `layer`, as the form shows it."""
    texts = {key: _format_value(value) for key, value in layer.items()}
    return dict.fromkeys(ToolMetadata.model_fields, "") | texts if fill_missing else texts


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value or EMPTY_TEXT
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width, yaml.sort_base_mapping_type_on_output = MAX_FIELD_LENGTH, False  # type: ignore[assignment]
    yaml.dump(value, text)
    return text.getvalue().removesuffix("...\n").strip()


def _parse_field(key: str, text: str) -> Any:
    if key in TEXT_KEYS:
        return "" if text == EMPTY_TEXT else text
    is_bare_list = key not in MULTILINE_KEYS and not text.startswith(("[", "{")) and text != "null"
    return Document(key, f"[{text}]" if is_bare_list else text).data
