"""An `mcp.json`, as Claude, Cursor and VS Code write it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from catalog.definitions import slugify_server_code
from catalog.models import Server
from core.documents import Document
from core.exceptions import UserFacingError
from core.http_client import parse_origin
from core.validation import Lowercased, Text
from provisioning.importers.file_kinds import find_client_entries_path
from provisioning.importers.sources import FileSource, get_display_values


class ClientConfigEntry(BaseModel):
    model_config = ConfigDict(extra="allow", str_strip_whitespace=True, coerce_numbers_to_str=True)

    type: Annotated[Literal["", "stdio", "http", "streamable-http", "streamablehttp", "sse"], Lowercased] = ""
    url: Text = Field("", max_length=2000, validation_alias=AliasChoices("url", "serverUrl"))
    headers: dict[Text, Text] = {}
    command: Text = ""
    args: list[Text] = []
    cwd: Text = ""
    env: dict[Text, Text] = {}
    oauth: Any = None
    disabled: bool = False


@dataclass
class ImportedServers:
    values: dict[str, dict[str, Any]] = field(default_factory=dict)  # field values by server code
    names: dict[str, str] = field(default_factory=dict)  # entry names by server code
    notes: list[str] = field(default_factory=list)


def get_config_entries(document: Document) -> dict[str, Any]:
    entries = document.data
    for key in find_client_entries_path(entries) or ():
        entries = entries[key]
    return dict(entries)


def read_client_config(document: Document, file_source: FileSource) -> ImportedServers:
    imported = ImportedServers()
    for name, raw_entry in get_config_entries(document).items():
        code = slugify_server_code(name)
        try:
            if not code or code in imported.values:
                raise UserFacingError(
                    f"an earlier entry has the code {code}" if code else "its name has no a-z or 0-9",
                    code="invalid_entry_name",
                )
            entry = ClientConfigEntry.model_validate(raw_entry)
            imported.values[code], imported.names[code] = _build_server_values(entry, file_source), name
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            imported.notes.append(
                f"Left out {name}: {'.'.join(map(str, error['loc'])) or 'the entry'}: {error['msg']}."
            )
        except UserFacingError as entry_error:
            imported.notes.append(f"Left out {name}: {str(entry_error).rstrip('.')}.")
        else:
            if entry.model_extra:
                imported.notes.append(f"Skipped {', '.join(entry.model_extra)} of {name}: only its client reads that.")
    return imported


def _build_server_values(entry: ClientConfigEntry, file_source: FileSource) -> dict[str, Any]:
    if entry.disabled:
        raise UserFacingError("it is disabled", code="entry_disabled")
    if bool(entry.url) == bool(entry.command):
        raise UserFacingError(
            "it has both a url and a command" if entry.url else "it has no address and no command",
            code="invalid_entry_location",
        )
    if entry.url:
        parse_origin(address := file_source.expand_variables(entry.url))
        headers = {name: file_source.expand_variables(value) for name, value in entry.headers.items()}
        auth = {"member_auth": Server.MemberAuth.OAUTH.value} if entry.oauth else {}
        location = {"address": address, "as_written": get_display_values([entry.url], is_address=True)}
        return {"kind": Server.Kind.REMOTE.value, **location, "headers": headers, **auth}
    return {
        "kind": Server.Kind.LOCAL.value,
        "command": [
            file_source.resolve_program(file_source.expand_variables(entry.command)),
            *map(file_source.expand_variables, entry.args),
        ],
        "as_written": get_display_values(entry.args),
        "cwd": file_source.resolve_directory(file_source.expand_variables(entry.cwd or ".")),
        "env": {name: file_source.expand_variables(value) for name, value in entry.env.items()},
    }
