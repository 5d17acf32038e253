from approvals.dispatcher import claim_next_call
from calls.attempts import perform_attempt
from core.event_loop import run_coroutine


def dispatch_approved_calls(call):
    """Send every due call of `call.server` from this thread, in place of a worker."""
    while claimed := claim_next_call(call.org_id, call.server):
        run_coroutine(perform_attempt(*claimed))
