"""Pages that upload a file, show and confirm its diff, export the organization, and reconcile drift."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from accounts.models import Member
from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from core.exceptions import ConflictError, UserFacingError
from core.forms import catch_form_errors, check_form_not_stale
from core.pagination import paginate_queryset
from provisioning.drift import compute_drift, get_drifted_declarations, reconcile_drift
from provisioning.export import export_organization
from provisioning.forms import PublishForm
from provisioning.models import Declaration, Draft
from provisioning.reports import ChangeReport
from provisioning.uploads import apply_upload, publish_upload

DRAFT_TTL = timedelta(days=1)
MAX_LISTED_NEW_TOOLS = 20  # more are collapsed into one row, to keep the other changes visible


def _process_upload(by: Member, upload: dict[str, Any], **options: Any) -> ChangeReport:
    if upload["whole"]:
        return apply_upload(by, upload["files"], upload["name"], **options)
    return publish_upload(
        by, upload["files"], upload["name"], server=upload["server"], address=upload["address"], **options
    )


@require_roles("admin")
def upload_files(request: MemberRequest) -> HttpResponse:
    form = PublishForm(initial={"server": request.GET.get("server", "")})
    if request.method == "POST" and (form := PublishForm(request.POST, request.FILES)).is_valid():
        with catch_form_errors(form):
            upload = form.build_upload()
            report = _process_upload(request.member, upload, dry_run=True)
            Draft.objects.filter(created_at__lt=timezone.now() - DRAFT_TTL).delete()
            draft = Draft.objects.create(member=request.member, upload=upload, report=report.model_dump())
            return redirect("publish_diff", draft.pk)
    return render(request, "provisioning/publish.html", {"form": form})


@require_roles("admin")
def show_diff(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft = get_object_or_404(Draft, pk=draft_id, member=request.member)
    report = ChangeReport.model_validate(draft.report)
    new_tools = [change for change in report.changes if (change.verb, change.kind) == ("added", "tool")]
    collapsed_tools = new_tools if len(new_tools) > MAX_LISTED_NEW_TOOLS else []
    listed_changes = [
        change for change in report.changes if not (collapsed_tools and (change.verb, change.kind) == ("added", "tool"))
    ]
    context = {"draft": draft, "report": report, "listed_changes": listed_changes, "collapsed_tools": collapsed_tools}
    return render(request, "provisioning/publish_diff.html", context)


@require_roles("admin")
@require_POST
def confirm_publish(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft = get_object_or_404(Draft, pk=draft_id, member=request.member)
    if ChangeReport.model_validate(draft.report).dry_run:
        try:
            report = _process_upload(
                request.member, draft.upload, dry_run=False, expect=request.POST.get("digest") or "none"
            )
            draft.upload = {"name": draft.upload["name"]}  # discard the files, which may contain secrets
            messages.success(request, f"{report.summary} That holds from the next call on.")
        except ConflictError as conflict:
            report = _process_upload(request.member, draft.upload, dry_run=True)
            messages.warning(request, str(conflict))
        draft.report = report.model_dump()
        draft.save()
    return redirect("publish_diff", draft.pk)


@require_roles("admin")
def download_organization_file(request: MemberRequest) -> HttpResponse:
    disposition = {"Content-Disposition": f'attachment; filename="{request.org.slug}.yaml"'}
    return HttpResponse(export_organization(request.org), content_type="application/yaml", headers=disposition)


@require_roles("admin", "operator", "auditor")
def list_file_mismatches(request: MemberRequest) -> HttpResponse:
    page = paginate_queryset(get_drifted_declarations(request.org), "id", request.GET.get("after", ""))
    return render(request, "provisioning/mismatches.html", {"page": page, "mismatches": compute_drift(page.items)})


@require_roles("admin")
@require_POST
@with_organization_lock
def reconcile_file_mismatch(request: MemberRequest, pk: int) -> HttpResponse:
    declaration, keep = get_object_or_404(Declaration, org=request.org, pk=pk), request.POST.get("keep")
    if keep not in ("file", "console"):
        raise UserFacingError("Choose the file's values or the console's.", code="invalid_choice")
    for drift in compute_drift([declaration]):
        check_form_not_stale(request.POST, f"the {drift.subject} or its file", drift.differences)
    mismatch = reconcile_drift(declaration, use_file=keep == "file", by=request.member)
    if keep == "file":
        messages.success(request, f"The {mismatch.subject} now agrees with {mismatch.file}.")
    else:
        messages.success(request, f"{mismatch.detail} That stays. Change the file to agree, or it is raised again.")
    return redirect("file_mismatches")
