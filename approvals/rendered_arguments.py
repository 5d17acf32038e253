"""Renders a call's arguments as its tool's metadata specifies. templates/approvals/arguments.html shows the result."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from approvals.renderers import Rendering, RenderOptions, RenderWarning, infer_display, render_value
from approvals.renderers.inference import EDIT_KEYS
from catalog.metadata import Display, ToolMetadata
from core.argument_paths import find_values, format_location, parse_path, replace_values
from policies.sensitive_data import find_spans

MAX_TOTAL_BYTES = 60_000
MAX_BLOCK_COUNT = 60  # further values share one JSON block
MAX_INLINE_LENGTH = 120
MAX_LABEL_LENGTH = 200
MIN_BLOCK_BYTES = 200
MARKUP_FACTOR = 3  # a preview and its source, or both sides of a diff, cost a multiple of the value's length
NESTED_PLACEHOLDER = "(shown separately)"


@dataclass(frozen=True)
class RenderedArgument:
    path: str
    title: str
    description: str
    rendering: Rendering
    is_inline: bool  # short enough for a row of a definition list


@dataclass(frozen=True)
class RenderedArguments:
    items: list[RenderedArgument]

    @property
    def inline_items(self) -> list[RenderedArgument]:
        return [item for item in self.items if item.is_inline]

    @property
    def block_items(self) -> list[RenderedArgument]:
        """The values that need the full width, diffs first."""
        blocks = (item for item in self.items if not item.is_inline)
        return sorted(blocks, key=lambda item: not item.rendering.kind.endswith("diff"))

    @property
    def warnings(self) -> list[RenderWarning]:
        return [
            replace(warning, message=f"{item.title}: {warning.message}")
            for item in self.items
            for warning in item.rendering.warnings
        ]


@dataclass(frozen=True)
class _Block:
    path: str
    value: Any
    kind: str
    options: RenderOptions


def render_arguments(
    arguments: Mapping[str, Any],
    metadata: ToolMetadata,
    schema: Mapping[str, Any] | None = None,
    *,
    context_text: str | None = None,
    max_bytes: int = MAX_TOTAL_BYTES,
) -> RenderedArguments:
    """Render every value of `arguments` within a total of `max_bytes`.

    `schema` is the tool's input schema. `context_text` is the result of its `review_context`, if that has been read.
    """
    properties = (schema or {}).get("properties")
    fields = properties if isinstance(properties, dict) else {}
    fields = {name: field for name, field in fields.items() if isinstance(field, dict)}
    blocks = list(_split_into_blocks(dict(arguments), metadata, fields, context_text))
    if len(blocks) > MAX_BLOCK_COUNT:
        remaining_values = {block.path: block.value for block in blocks[MAX_BLOCK_COUNT:]}
        blocks[MAX_BLOCK_COUNT:] = [_Block("Other arguments", remaining_values, "json", RenderOptions())]
    texts = [_serialize_value(block.value) for block in blocks]
    sizes = [len(text) + len(block.options.old_text or "") for block, text in zip(blocks, texts, strict=True)]
    return RenderedArguments(
        [
            _render_block(block, text, fields.get(block.path, {}), budget)
            for block, text, budget in zip(blocks, texts, divide_budget(sizes, max_bytes), strict=True)
        ]
    )


def divide_budget(sizes: list[int], total_bytes: int) -> list[int]:
    """Return a byte budget for each of `sizes`. The larger values share equally what the smaller ones do not need."""
    budgets = [0] * len(sizes)
    for position, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        budgets[index] = max(total_bytes // (len(sizes) - position), MIN_BLOCK_BYTES)
        total_bytes -= min(budgets[index], MARKUP_FACTOR * sizes[index] + MIN_BLOCK_BYTES)
    return budgets


def _split_into_blocks(
    arguments: dict[str, Any], metadata: ToolMetadata, fields: Mapping[str, Any], context_text: str | None
) -> Iterator[_Block]:
    nested_displays = {
        path: display for path, display in metadata.display.items() if path not in arguments and "." in path
    }
    old_text_names = _find_old_text_names(arguments, metadata)
    for name, value in arguments.items():
        if display := metadata.display.get(name):
            yield _build_block(name, value, display, arguments, context_text)
        elif name not in old_text_names:
            remainder, nested_blocks = {name: value}, []
            for path, display in nested_displays.items():
                if parse_path(path)[0] == name:
                    nested_blocks += [
                        _build_block(format_location(location), item, display, arguments, context_text)
                        for location, item in find_values(remainder, path)
                    ]
                    remainder = replace_values(remainder, path, lambda _: NESTED_PLACEHOLDER)
            yield _Block(name, remainder[name], *infer_display(name, remainder[name], fields.get(name), arguments))
            yield from nested_blocks


def _find_old_text_names(arguments: dict[str, Any], metadata: ToolMetadata) -> set[str]:
    """Return the top-level arguments that are shown as the old side of another argument's diff."""
    if len(arguments) > MAX_BLOCK_COUNT:  # the diff may be among the values that share one JSON block
        return set()
    pairs = [(old, new) for old, new in EDIT_KEYS if new not in metadata.display]
    pairs += [(display.against, new) for new, display in metadata.display.items() if display.against]
    return {old for old, new in pairs if isinstance(arguments.get(old), str) and isinstance(arguments.get(new), str)}


def _build_block(
    path: str, value: Any, display: Display, arguments: dict[str, Any], context_text: str | None
) -> _Block:
    options = RenderOptions(**display.resolve_options(arguments, context_text))
    is_context_missing = display.against_context and context_text is None
    return _Block(path, value, "code" if is_context_missing else display.kind, options)


def _render_block(block: _Block, text: str, field: Mapping[str, Any], budget: int) -> RenderedArgument:
    kind, value = block.kind, block.value
    is_short = len(text) <= MAX_INLINE_LENGTH and "\n" not in text
    if kind in ("text", "json") and is_short:
        kind, value = "text", text
    highlights = [text[start:end] for start, end, _ in find_spans(text)]
    # JSON escapes the line breaks of a private key, and a renderer shows them unescaped.
    highlights += [line for highlight in highlights if "\\n" in highlight for line in highlight.split("\\n")]
    rendering = render_value(kind, value, replace(block.options, max_bytes=budget, highlight_texts=highlights))
    return RenderedArgument(
        block.path,
        str(field.get("title") or block.path)[:MAX_LABEL_LENGTH],
        str(field.get("description", ""))[:MAX_LABEL_LENGTH],
        rendering,
        is_inline=is_short and rendering.kind in ("text", "amount"),
    )


def _serialize_value(value: Any) -> str:
    """Return a non-blank string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
