import os
import secrets
from typing import Any

from django.conf import settings
from django.core.management import CommandParser

from accounts.key_rotation import reencrypt_secrets
from calls.admission import renew_deduplication_keys
from calls.effect_keys import renew_effect_digests
from console.management.base import ConsoleCommand
from core.data_directory import KEYS_FILE, lock_data_directory
from core.exceptions import UserFacingError


class Command(ConsoleCommand):
    help = "Change the secret key: `add` a new one, restart, `reencrypt`, and later `retire` the old ones."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("step", choices=["add", "reencrypt", "retire"])

    def handle(self, *, step: str, **options: Any) -> None:
        if step != "reencrypt" and os.environ.get("COUNTERSIGN_SECRET_KEYS"):
            raise UserFacingError(
                "The keys come from COUNTERSIGN_SECRET_KEYS, newest first. Add or remove them there.",
                code="keys_set_by_environment",
            )
        if step == "add":
            self._write_keys([secrets.token_urlsafe(48), settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS])
            self.stdout.write("Added a key. Restart every Countersign process, then run `rotate_keys reencrypt`.")
            return
        for column, count in reencrypt_secrets():  # before retiring too, so that nothing still needs an old key
            self.report_progress(f"{column}: {count:,} done")
        renew_deduplication_keys()
        renew_effect_digests()
        self.stdout.write("Every stored secret is under the newest key.")
        if step == "retire":
            self._write_keys([settings.SECRET_KEY])
            self.stdout.write("The older keys are removed. Backups made before now still need them.")

    def _write_keys(self, keys: list[Any]) -> None:
        path = settings.DATA_DIR / KEYS_FILE
        temporary_path = path.with_suffix(".new")
        with lock_data_directory(settings.DATA_DIR):
            temporary_path.touch(mode=0o600)
            with temporary_path.open("w") as file:
                file.write("".join(f"{key}\n" for key in keys))
                file.flush()
                os.fsync(file)  # a crash must not leave the install without its keys
            temporary_path.replace(path)
