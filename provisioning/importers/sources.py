"""Sources of referenced files and variables: the host for a command, and the attached files for an upload."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

from catalog.clients.connections import resolve_program
from catalog.locations import mask_address, mask_arguments
from core.documents import Document, decode_file
from core.exceptions import ForbiddenError, UserFacingError

VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]+)(?::-([^}]*)|(:[^}]*))?\}")


@dataclass(frozen=True)
class DiskSource:
    path: Path

    def get_display_name(self, relative_path: str) -> str:
        return str(self.path / relative_path)

    def has_file(self, relative_path: str) -> bool:
        return os.path.isfile(self.path / relative_path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)

    def read_text(self, relative_path: str) -> str:
        try:
            with (self.path / relative_path).open("rb") as file:
                return decode_file(self.get_display_name(relative_path), file.read(settings.MAX_FILE_BYTES + 1))
        except OSError as error:
            raise UserFacingError(
                f"{self.get_display_name(relative_path)} cannot be read: {error.strerror}.", code="file_unreadable"
            ) from error

    def get_sibling_source(self, relative_path: str) -> "DiskSource":
        return DiskSource((self.path / relative_path).parent)

    def expand_variables(self, text: str) -> str:
        def resolve_variable(match: re.Match[str]) -> str:
            name, default, editor_input = match.groups()
            if editor_input:
                raise UserFacingError(
                    f"{match[0]} is filled in by an editor. Use an environment variable, as ${{NAME}}",
                    code="editor_variable",
                )
            if name not in os.environ and default is None:
                raise UserFacingError(f"the environment variable {name} is not set", code="variable_not_set")
            return os.environ.get(name) or default or ""

        return VARIABLE.sub(resolve_variable, text)

    def resolve_program(self, name: str) -> str:
        return resolve_program(str(self.path / name) if "/" in name else name)

    def resolve_directory(self, relative_path: str) -> str:
        return str((self.path / relative_path).resolve())


@dataclass(frozen=True)
class UploadSource:
    """Uploaded file contents by path. A lookup falls back to the base name, which is all that a browser sends."""

    files: Mapping[str, str]
    path: str = ""

    def get_display_name(self, relative_path: str) -> str:
        full_path = posixpath.normpath(posixpath.join(self.path, relative_path))
        return full_path if full_path in self.files else posixpath.basename(full_path)

    def has_file(self, relative_path: str) -> bool:
        return self.get_display_name(relative_path) in self.files

    def read_text(self, relative_path: str) -> str:
        if not self.has_file(relative_path):
            raise ForbiddenError(
                f"{relative_path} was not sent along, and only the command line reads the host's files",
                code="file_not_uploaded",
            )
        return self.files[self.get_display_name(relative_path)]

    def get_sibling_source(self, relative_path: str) -> "UploadSource":
        return UploadSource(self.files, posixpath.dirname(posixpath.join(self.path, relative_path)))

    def expand_variables(self, text: str) -> str:
        if match := VARIABLE.search(text):
            raise ForbiddenError(
                f"{match[0]} is resolved on the command line only. Put its value in its place",
                code="variable_in_upload",
            )
        return text

    def resolve_program(self, name: str) -> str:
        return name

    def resolve_directory(self, relative_path: str) -> str:
        return "" if relative_path == "." else relative_path


FileSource = DiskSource | UploadSource


def get_display_values(values: Sequence[str], *, is_address: bool = False, is_public: bool = False) -> list[str]:
    """Return `Server.as_written` for an address or a command's arguments: `values` with variables unexpanded."""
    if not any(map(VARIABLE.search, values)):
        return []
    if is_public:
        return list(values)
    return [mask_address(values[0])] if is_address else mask_arguments(values)


def read_document(file_source: FileSource, relative_path: str) -> Document:
    return Document(file_source.get_display_name(relative_path), file_source.read_text(relative_path))
