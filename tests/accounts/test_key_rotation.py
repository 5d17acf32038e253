import io
import stat

import pytest
from allauth.mfa.recovery_codes.internal.auth import RecoveryCodes
from allauth.mfa.totp.internal.auth import TOTP
from allauth.mfa.utils import decrypt
from cryptography.fernet import InvalidToken
from django.core.management import CommandError, call_command

from catalog.models import Server
from console.operations.startup import replace_secret_keys
from core.crypto import compute_keyed_digest, compute_keyed_digests
from core.data_directory import KEYS_FILE, load_secret_keys

pytestmark = pytest.mark.both_databases


@pytest.fixture
def reload_secret_keys(settings, tmp_path):
    """Return a function that reloads the secret keys from a temporary data directory, as a new process would."""
    settings.DATA_DIR = tmp_path

    def reload_keys(*keys):
        replace_secret_keys(list(keys) or load_secret_keys(tmp_path))

    original_keys = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    yield reload_keys
    replace_secret_keys(original_keys)


def run_rotate_keys(step):
    call_command("rotate_keys", step, stdout=(output := io.StringIO()))
    return output.getvalue()


def test_secrets_outlive_the_key_that_wrote_them(acme, reload_secret_keys, settings, tmp_path):
    old_key, digest = settings.SECRET_KEY, compute_keyed_digest("identity", "a write")
    Server.objects.update(headers={"X-Key": "s3cret"})
    user = acme.member("admin").user
    factor, codes = TOTP.activate(user, "JBSWY3DP").instance, RecoveryCodes.activate(user).get_unused_codes()
    run_rotate_keys("add")
    reload_secret_keys()
    assert compute_keyed_digests("identity", "a write")[1] == digest != compute_keyed_digest("identity", "a write")
    assert "Every stored secret is under the newest key." in run_rotate_keys("retire")
    assert old_key not in load_secret_keys(tmp_path)
    assert stat.S_IMODE((tmp_path / KEYS_FILE).stat().st_mode) == 0o600
    reload_secret_keys()
    assert Server.objects.get().headers == {"X-Key": "s3cret"}
    factor.refresh_from_db()
    assert (decrypt(factor.data["secret"]), RecoveryCodes.activate(user).get_unused_codes()) == ("JBSWY3DP", codes)
    reload_secret_keys(old_key)
    with pytest.raises(InvalidToken):
        Server.objects.get()


def test_no_key_is_retired_while_a_secret_cannot_be_read(acme, reload_secret_keys, tmp_path):
    reload_secret_keys("a key that wrote nothing", "nor did this one")
    with pytest.raises(CommandError, match="No secret key decrypts"):
        run_rotate_keys("retire")
    assert not (tmp_path / KEYS_FILE).exists()


def test_a_repeat_joins_its_call_after_the_old_key_is_retired(acme, reload_secret_keys):
    def request_reply():
        return acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Zoë")

    first = request_reply()
    for step in ("add", "retire"):
        run_rotate_keys(step)
        reload_secret_keys()

    assert request_reply() == first
