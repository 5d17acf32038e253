"""Run the periodic jobs of one area in the calling thread, letting their exceptions propagate."""

from console.tasks import PERIODIC_JOBS


def run_jobs(*names):
    for name in names:
        PERIODIC_JOBS[name].function()


def run_call_jobs():
    run_jobs("enqueue_due_calls", "abandon_expired_attempts", "expire_undecided_calls", "send_call_reminders")


def run_standing_agent_jobs():
    run_jobs("enqueue_arming_retries", "flag_sign_in_changes", "refresh_stale_findings", "send_finding_reminders")


def run_cleanup_jobs():
    run_jobs("delete_expired", "delete_expired_browser_sessions")
