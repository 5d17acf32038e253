from tests.support.people import mailbox

__all__ = ["mailbox"]
