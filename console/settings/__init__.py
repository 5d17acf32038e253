"""Every setting comes from the environment; docs/settings.md lists them."""

from console.settings.base import *  # noqa: F403
from console.settings.crontab import *  # noqa: F403
from console.settings.oauth import *  # noqa: F403
from console.settings.sign_in import *  # noqa: F403
