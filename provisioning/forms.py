"""The upload form of the publish page."""

from typing import Any

from django import forms

from core.documents import decode_file
from core.exceptions import UserFacingError
from provisioning.importers.skill import SKILL_FILE_NAME
from provisioning.uploads import find_root_file, read_uploaded_files


class MultipleFileInput(forms.FileInput):
    allow_multiple_selected = True


class PublishForm(forms.Form):
    chosen = forms.Field(
        label="Files",
        required=False,
        widget=MultipleFileInput,
        help_text="Choose what belongs together at once: a manifest with its schemas, or SKILL.md with actions.json.",
    )
    text = forms.CharField(
        label="Or paste one",
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 12, "class": "mono", "spellcheck": "false"}),
    )
    server = forms.CharField(
        label="Server code", required=False, help_text="Leave it empty to use the file's name for it."
    )
    address = forms.CharField(
        required=False, max_length=2000, help_text="Where the app listens. It is needed the first time."
    )

    def build_upload(self) -> dict[str, Any]:
        files = read_uploaded_files((file.name, file) for file in self.cleaned_data["chosen"] or ())
        if (text := self.cleaned_data["text"]).strip():
            text = decode_file("The pasted text", text.encode())
            is_skill = text.lstrip().startswith("---\n") and "\n---" in text and "\nschedule:" in text
            files[SKILL_FILE_NAME if is_skill else "The pasted text"] = text
        if not files:
            raise UserFacingError("Choose a file, or paste one.", code="file_required")
        name, is_organization_file = find_root_file(files)
        server, address = self.cleaned_data["server"], self.cleaned_data["address"]
        if is_organization_file and (server or address):
            raise UserFacingError(
                "An organization's file names its own servers. Leave the server code and the address empty.",
                code="server_options_not_allowed",
            )
        return {"files": files, "name": name, "whole": is_organization_file, "server": server, "address": address}
