"""Access checks and scoped querysets for runs, threads and provider bindings."""

from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from accounts.models import Member
from runs.models import Binding, Run, Thread


def get_visible_runs(member: Member) -> QuerySet[Run]:
    if member.has_role("admin", "operator", "auditor"):
        return Run.objects.filter(org_id=member.org_id)
    return Run.objects.filter(member=member)


def get_visible_run(member: Member, run_id: UUID) -> Run:
    return get_object_or_404(get_visible_runs(member).select_related("member"), pk=run_id)


def can_read_transcript(member: Member, run: Run) -> bool:
    return run.member_id == member.pk or (run.member.is_service_account and member.has_role("admin", "operator"))


def describe_transcript_readers(run: Run) -> str:
    return "admins and operators" if run.member.is_service_account else run.member.name


def can_stop_run(member: Member, run: Run) -> bool:
    return run.member_id == member.pk or member.has_role("admin", "operator")


def get_own_threads(member: Member) -> QuerySet[Thread]:
    return Thread.objects.filter(member=member)


def get_own_thread(member: Member, thread_id: UUID) -> Thread:
    return get_object_or_404(get_own_threads(member), pk=thread_id)


def get_provider_binding(member: Member, code: str) -> Binding:
    return get_object_or_404(Binding, org_id=member.org_id, code=code.lower())
