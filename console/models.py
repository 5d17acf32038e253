"""Models of the installation itself, which belong to no organization."""

import time
from datetime import timedelta

from django.db import IntegrityError, connection, models, transaction
from django.utils import timezone

from core.fields import EncryptedField


class KeyCheck(models.Model):
    """One encrypted value. A process that cannot read it has the wrong keys."""

    value = EncryptedField(default=True)

    def __str__(self) -> str:
        return "key check"


class WorkerPulse(models.Model):
    name = models.CharField(max_length=300, unique=True)
    at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name


CLAIM_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.1
# A request that is still in progress after this time is assumed to have died with its process.
MAX_PROCESSING_TIME = timedelta(minutes=15)


class Submission(models.Model):
    """A request that only one process may handle. Inserting the row claims `key`."""

    key = models.CharField(max_length=64, primary_key=True)
    # NULL while the request is in progress, then its encrypted response, and "" once that is erased.
    response = models.TextField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    replay_until = models.DateTimeField(null=True, db_index=True)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.key

    @classmethod
    def claim_key(cls, key: str, lifetime: timedelta) -> tuple["Submission", bool]:
        """Return the row of `key`, and whether this call inserted it.

        While another request with `key` is in progress, wait up to `CLAIM_TIMEOUT_SECONDS` for it to store its
        response or delete its row.
        """
        deadline = time.monotonic() + CLAIM_TIMEOUT_SECONDS
        while True:
            existing = cls.objects.filter(key=key).first()
            if existing is None:
                try:
                    with transaction.atomic():
                        return cls.objects.create(key=key, expires_at=timezone.now() + lifetime), True
                except IntegrityError:
                    continue
            is_abandoned = timezone.now() - existing.created_at > MAX_PROCESSING_TIME
            if existing.response is not None or is_abandoned or time.monotonic() > deadline:
                return existing, False
            connection.close()  # waiting requests must not exhaust the connection pool
            time.sleep(POLL_INTERVAL_SECONDS)

    @classmethod
    def delete_expired(cls) -> None:
        """Erase responses past `replay_until`, and delete rows past `expires_at`."""
        now = timezone.now()
        # Read first: on SQLite even a statement that matches no row takes the write lock.
        if (unreplayable := cls.objects.filter(replay_until__lte=now)).exists():
            unreplayable.update(response="", replay_until=None)
        if (expired := cls.objects.filter(expires_at__lte=now)).exists():
            expired.delete()
