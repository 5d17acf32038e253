"""Assertions on the stable codes of user-facing errors."""

from contextlib import contextmanager

import pytest

from core.exceptions import UserFacingError


@contextmanager
def raises_error(code, *, match=None, error_class=UserFacingError):
    """Expect an error with `code`. `match` is a pattern for the values that its message must name."""
    with pytest.raises(error_class, match=match) as raised:
        yield raised
    assert raised.value.code == code, str(raised.value)


def get_error_reason(response):
    return response.json()["error"]["reason"]
