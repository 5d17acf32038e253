"""What the arguments of a call contain that a reviewer should see: new destinations and sensitive data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from accounts.models import Organization
from catalog.models import Tool
from catalog.schemas import SECRET_PLACEHOLDER
from core.fields import sanitize_text
from policies.conditions import build_call_variable
from policies.identifiers import MAX_IDENTIFIER_LENGTH, Destination, extract_destinations, is_trusted
from policies.sensitive_data import find_sensitive_data, mask_text


@dataclass
class CallInspection:
    """Each result is computed on first use, so that a read which no rule inspects costs nothing."""

    org: Organization
    tool: Tool
    arguments: Mapping[str, Any]
    known_keys: Collection[str] = frozenset()  # the `Destination.key` of the destinations that are known

    @cached_property
    def destinations(self) -> list[Destination]:
        return extract_destinations(self.arguments, self.tool.metadata.destinations or ())

    @cached_property
    def untrusted_destinations(self) -> list[Destination]:
        return [item for item in self.destinations if not is_trusted(item, self.org.trusted_destinations)]

    @cached_property
    def new_destinations(self) -> list[Destination]:
        return [item for item in self.untrusted_destinations if item.key not in self.known_keys]

    @cached_property
    def sensitive_data(self) -> list[str]:
        """The distinct kinds of sensitive data, such as "card_number"."""
        return sorted({match.kind.value for match in find_sensitive_data(self.arguments)})

    def build_call_variable(self) -> dict[str, Any]:
        return build_call_variable(self.list_new_values(), self.sensitive_data)

    def list_new_values(self) -> list[str]:
        return [destination.value for destination in self.new_destinations]

    def list_masked_new_values(self) -> list[str]:
        """Return `list_new_values()` in the form that is stored and shown, without secrets or sensitive data."""
        if not self.new_destinations:
            return []
        public_arguments = self.tool.schema.mask_secrets(dict(self.arguments))
        public = self if public_arguments == self.arguments else CallInspection(self.org, self.tool, public_arguments)
        public_values = {destination.value for destination in public.destinations}
        values = (
            sanitize_text(mask_text(value), MAX_IDENTIFIER_LENGTH) if value in public_values else SECRET_PLACEHOLDER
            for value in self.list_new_values()
        )
        return list(dict.fromkeys(values))
