import json
from collections.abc import Mapping
from typing import Any

from django.apps import apps
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models
from django.utils import timezone

from accounts.models import ManagedModel, Member, Organization
from catalog.models import Server
from core.fields import EncryptedField, JSONTextField, generate_uuid7


class Declaration(models.Model):
    """The values that a file last declared for one row, which distinguish file changes from console edits."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    source = models.CharField(max_length=100)
    model_label = models.CharField(max_length=100)
    row_id = models.BigIntegerField()
    stored_values = EncryptedField(default=dict)  # includes a server's secrets
    is_drifted = models.BooleanField(default=False)  # a console edit differs, and is not reconciled yet

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["org", "source", "model_label", "row_id"], name="one_declaration_per_row")
        ]
        indexes = [
            models.Index(fields=["org", "id"], condition=models.Q(is_drifted=True), name="declarations_disputed")
        ]

    def __str__(self) -> str:
        return f"{self.model_label} {self.row_id} in {self.source}"

    @property
    def model_class(self) -> type[models.Model]:
        return apps.get_model(self.model_label)

    @property
    def declared_values(self) -> dict[str, Any]:
        fields = {field.attname: field for field in self.model_class._meta.fields}
        return {name: fields[name].to_python(value) for name, value in self.stored_values.items() if name in fields}

    @declared_values.setter
    def declared_values(self, values: Mapping[str, Any]) -> None:
        self.stored_values = json.loads(json.dumps(values, cls=DjangoJSONEncoder))


class PublishedFile(models.Model):
    """The manifest or OpenAPI document that an HTTP app's tools came from, kept whole for `export`."""

    server = models.OneToOneField(Server, models.CASCADE, related_name="+")
    key = models.CharField(max_length=10)  # "manifest" or "openapi", as in an organization's file
    data = JSONTextField()

    def __str__(self) -> str:
        return f"{self.key} of {self.server}"


class Draft(models.Model):
    """An upload whose diff has been shown and awaits confirmation."""

    id = models.UUIDField(primary_key=True, default=generate_uuid7)
    member = models.ForeignKey(Member, models.CASCADE, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    upload = EncryptedField()
    report = JSONTextField()

    def __str__(self) -> str:
        return f"draft of {self.member}"


class PolicyTest(ManagedModel):
    """An entry of an organization file's `policy_tests`, kept for `export`."""

    name = models.CharField(max_length=200)
    definition = JSONTextField(default=dict)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "name"], name="one_policy_test_per_name")]

    def __str__(self) -> str:
        return self.name
