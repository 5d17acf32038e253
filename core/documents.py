"""Parses YAML and JSON files, with errors that name the file, the line and the key path."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

from django.conf import settings
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from core.exceptions import TooLargeError, UserFacingError
from core.validation import format_error_cause

ModelT = TypeVar("ModelT", bound=BaseModel)
KeyPath = tuple[str | int, ...]

MAX_DEPTH = 100
# Line numbers need the YAML parser, which takes seconds per megabyte. Errors in larger JSON name only the key path.
MAX_JSON_CHARS_WITH_LINE_NUMBERS = 200_000
JSON_STRING_PATTERN = r'("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)'


class DocumentError(UserFacingError):
    """An error whose message already names its file."""

    code = "invalid_document"


class DocumentTooLargeError(DocumentError, TooLargeError):
    code = "document_too_large"


class _JSONValueConstructor(SafeConstructor):
    """Constructs timestamps and a bare `=` as strings."""


for _tag in ("timestamp", "value"):
    _JSONValueConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def check_file_size(name: str, size: int, qualifier: str = "") -> None:
    if size > settings.MAX_FILE_BYTES:
        raise DocumentTooLargeError(f"{name} is over the limit of {settings.MAX_FILE_BYTES:,} bytes{qualifier}.")


def decode_file(name: str, content: bytes) -> str:
    """Decode `content`, normalizing its line endings and removing trailing whitespace from each line."""
    check_file_size(name, len(content))
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DocumentError(
            f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.", code="invalid_encoding"
        ) from error
    return "\n".join(line.rstrip(" \t") for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))


class Document:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self._parent: tuple[Document, KeyPath] | None = None
        try:
            self.data: Any = self._load_data()
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise DocumentError(
                f"{name}, line {line}: {error.problem}{self._get_no_break_space_hint()}", code="invalid_syntax"
            ) from error
        except RecursionError as error:
            raise self._build_depth_error() from error
        except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise DocumentError(
                f"{name}: this cannot be read as YAML or JSON ({cause})", code="invalid_syntax"
            ) from error

    def create_subdocument(self, data: Any, *key_path: str | int) -> "Document":
        """Return `data`, the value at `key_path`, as a document whose errors name the lines of this document."""
        subdocument = Document(self.name, "{}")
        subdocument.data, subdocument._parent = data, (self, key_path)
        return subdocument

    def parse(self, model_class: type[ModelT]) -> ModelT:
        try:
            return model_class.model_validate(self.data)
        except ValidationError as validation_error:
            lines = [
                self.format_error(error["loc"], _format_document_error(error))
                for error in validation_error.errors()[:20]
            ]
            raise DocumentError("\n".join(lines) + self._get_no_break_space_hint()) from validation_error

    @contextmanager
    def locate_errors(self, *key_path: str | int) -> Iterator[None]:
        """Prefix a `UserFacingError` raised in this block with the location of `key_path`. Keep its status and code."""
        try:
            yield
        except DocumentError:
            raise
        except UserFacingError as error:
            located_error = DocumentError(self.format_error(key_path, str(error)), code=error.code)
            located_error.status = error.status
            raise located_error from error

    def format_error(self, key_path: KeyPath, cause: str) -> str:
        if self._parent:
            return self._parent[0].format_error((*self._parent[1], *key_path), cause)
        path = "".join(f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in key_path).lstrip(
            "."
        )
        line = f", line {self._find_line(key_path)}" if self._root else ""
        return f"{self.name}{line}: {f'{path}: ' if path else ''}{cause}"

    def _load_data(self) -> Any:
        if self.name.lower().endswith((".json", ".jsonc")):
            return self._normalize_data(self._parse_json())
        if self.text.lstrip().startswith("{"):
            with suppress(DocumentError):  # the text may be a YAML flow mapping
                return self._normalize_data(self._parse_json())
        yaml = _create_yaml_parser()
        root = self.__dict__["_root"] = yaml.compose(self.text)
        if root is None:
            return None
        self._measure_node(root, {})
        return self._normalize_data(yaml.constructor.construct_document(root))

    def _parse_json(self) -> Any:
        with suppress(json.JSONDecodeError):
            return json.loads(self.text, object_pairs_hook=self._build_object)
        # Editor settings files allow comments and trailing commas. Remove them, preserving line numbers.
        original_text = self.text
        for pattern in (r"//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)", r",(?=\s*[}\]])"):
            self.text = re.sub(
                f"{JSON_STRING_PATTERN}|{pattern}", lambda match: match[1] or "\n" * match[0].count("\n"), self.text
            )
        try:
            return json.loads(self.text, object_pairs_hook=self._build_object)
        except json.JSONDecodeError as error:
            self.text = original_text  # in YAML, `//` and `/*` can be parts of URLs and globs
            raise DocumentError(
                f"{self.name}, line {error.lineno}: this is not valid JSON: {error.msg}", code="invalid_syntax"
            ) from error

    def _build_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            if self._root:
                self._measure_node(self._root, {})
            raise DocumentError(
                f"{self.name}: {_format_duplicate_key_error(Counter(key for key, _ in pairs).most_common(1)[0][0])}",
                code="duplicate_key",
            )
        return mapping

    def _measure_node(self, node: Node, sizes: dict[int, int | None]) -> int:
        """Estimate the size of `node` in bytes with aliases expanded. `sizes` memoizes it by node id."""
        if not isinstance(node, MappingNode | SequenceNode):
            return len(node.value) + 2
        if id(node) in sizes:
            if (cached_size := sizes[id(node)]) is None:
                raise DocumentError(
                    f"{self.name}, line {node.start_mark.line + 1}: an alias refers to a value that holds it",
                    code="recursive_alias",
                )
            return cached_size
        sizes[id(node)], children = None, node.value
        if isinstance(node, MappingNode):
            children, seen_keys = [child for pair in node.value for child in pair], set()
            for key, _ in node.value:
                if not isinstance(key.value, str):
                    raise DocumentError(
                        f"{self.name}, line {key.start_mark.line + 1}: a key has to be text. Quote it.",
                        code="invalid_key_type",
                    )
                if key.value in seen_keys:
                    raise DocumentError(
                        f"{self.name}, line {key.start_mark.line + 1}: {_format_duplicate_key_error(key.value)}",
                        code="duplicate_key",
                    )
                seen_keys.add(key.value)
        size = sizes[id(node)] = 2 + sum(self._measure_node(child, sizes) for child in children)
        check_file_size(self.name, size, " once its aliases are expanded")
        return size

    def _normalize_data(self, data: Any) -> Any:
        """Round-trip `data` through JSON: string keys, finite numbers, no lone surrogates and no shared references."""
        level = [data]
        for _ in range(MAX_DEPTH):
            containers = (
                value.values() if isinstance(value, dict) else value
                for value in level
                if isinstance(value, dict | list)
            )
            level = [child for children in containers for child in children]
        if level:
            raise self._build_depth_error()
        return json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode())

    def _get_no_break_space_hint(self) -> str:
        """Return a hint if a no-break space is used as syntax. Text copied from web pages often contains them."""
        match = re.search(r"(?m)(?:^[ -]*|:)\xa0", self.text)
        line = self.text.count("\n", 0, match.end()) + 1 if match else 0
        return f"\n{self.name}, line {line}: replace the no-break space (U+00A0) with a plain one." if line else ""

    def _build_depth_error(self) -> DocumentTooLargeError:
        return DocumentTooLargeError(
            f"{self.name} is nested deeper than the limit of {MAX_DEPTH} levels.", code="document_too_deep"
        )

    @cached_property
    def _root(self) -> Node | None:
        """The YAML node tree of JSON text, composed only when an error needs a line number."""
        with suppress(YAMLError, RecursionError):
            if len(self.text) <= MAX_JSON_CHARS_WITH_LINE_NUMBERS:
                root: Node = _create_yaml_parser().compose(self.text.replace("\t", " "))
                return root
        return None

    def _find_line(self, key_path: KeyPath) -> int:
        node: Any = self._root
        line = 0
        for segment in key_path:
            if isinstance(node, MappingNode):
                key, node = next((pair for pair in node.value if pair[0].value == segment), (None, node))
                line = key.start_mark.line if key else line
            elif isinstance(node, SequenceNode) and isinstance(segment, int) and segment < len(node.value):
                node = node.value[segment]
                line = node.start_mark.line
        return line + 1


def _create_yaml_parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _JSONValueConstructor
    return yaml


def _format_duplicate_key_error(key: str) -> str:
    return f"duplicate key {key!r}. Remove one of its occurrences."


def _format_document_error(error: Any) -> str:
    if error["type"].endswith("_type") and error["input"] is None:
        return "this is empty. Give it a value, or remove the key"
    if error["type"] in ("model_type", "dict_type"):
        return "expected keys and values here"
    return format_error_cause(error)
