"""Errors whose message is shown unchanged by pages, the REST API and commands."""


class UserFacingError(Exception):
    """An error that the user can act on.

    `code` is a stable snake_case identifier of the cause, for programs and tests. The message may change between
    releases. `status` is the HTTP status of the REST response.
    """

    status = 422
    code = "invalid_input"

    def __init__(self, message: str = "", *, code: str = "") -> None:
        super().__init__(message)
        self.code = code or self.code


class ForbiddenError(UserFacingError):
    status = 403
    code = "forbidden"


class ConflictError(UserFacingError):
    """The request contradicts the current state, usually because of a concurrent change."""

    status = 409
    code = "conflict"


class TooLargeError(UserFacingError):
    status = 413
    code = "limit_exceeded"
