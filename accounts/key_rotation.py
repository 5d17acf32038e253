"""Re-encryption of all stored secrets with the newest key."""

from collections.abc import Iterator
from typing import Any

from allauth.mfa.models import Authenticator
from cryptography.fernet import InvalidToken
from django.apps import apps
from django.db import transaction
from django.db.models import QuerySet, TextField, Value
from django.db.models.functions import Cast

from core.crypto import get_cipher
from core.exceptions import UserFacingError
from core.fields import EncryptedField

BATCH_SIZE = 500


def reencrypt_secrets() -> Iterator[tuple[str, int]]:
    """Re-encrypt each encrypted column, yielding its name and row count. An interrupted run can be repeated."""
    for model in apps.get_models():
        for field in model._meta.local_concrete_fields:
            if isinstance(field, EncryptedField):
                rows = model._base_manager.filter(**{f"{field.name}__isnull": False})
                yield str(field), _reencrypt_column(rows.annotate(ciphertext=Cast(field.name, TextField())), field)
    yield "second factors", _reencrypt_second_factors()


def _reencrypt_column(rows: QuerySet[Any], field: EncryptedField) -> int:
    row_count, remaining_rows = 0, rows
    while batch := list(remaining_rows.order_by("pk").values_list("pk", "ciphertext")[:BATCH_SIZE]):
        with transaction.atomic():
            for pk, ciphertext in batch:
                rotated = _rotate_ciphertext(ciphertext, f"{field} of row {pk}")
                # A value that was changed concurrently is already encrypted with the newest key.
                rows.filter(pk=pk, ciphertext=ciphertext).update(**{field.name: Value(rotated, TextField())})
        row_count, remaining_rows = row_count + len(batch), rows.filter(pk__gt=batch[-1][0])
    return row_count


def _reencrypt_second_factors() -> int:
    """Re-encrypt the secrets that allauth stores, through `SecondFactorAdapter`, inside a JSON column."""
    ids = list(Authenticator.objects.values_list("pk", flat=True))
    for pk in ids:
        with transaction.atomic():
            for factor in Authenticator.objects.select_for_update().filter(pk=pk):
                for name in factor.data.keys() & {"secret", "seed"}:
                    factor.data[name] = _rotate_ciphertext(factor.data[name], f"the second factor of {factor.user}")
                factor.save(update_fields=["data"])
    return len(ids)


def _rotate_ciphertext(ciphertext: str, description: str) -> str:
    try:
        return get_cipher().rotate(ciphertext).decode()
    except InvalidToken as error:
        raise UserFacingError(
            f"No secret key decrypts {description}. Restore the key that encrypted it.", code="decryption_failed"
        ) from error
