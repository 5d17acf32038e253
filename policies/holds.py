"""The approval requirement of a held call."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Hold:
    seconds: float
    role: str = "reviewer"
    quorum: int = 1
    second_person: bool = False
    own_confirmation: bool = False  # the requester may decide without holding `role`
    rule: str = ""  # the rule's name and text; both are "" for a write under `hitl`
    rule_text: str = ""

    @property
    def duration(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    def select_deciders(
        self, role_holder_ids: Iterable[int], requesters: Collection[int], person_id: int | None
    ) -> set[int]:
        """Return the IDs of eligible deciders. `person_id` is the requester, or None for a service account."""
        if self.second_person:
            return set(role_holder_ids).difference(requesters)
        return {*role_holder_ids, person_id} if self.own_confirmation and person_id else set(role_holder_ids)
