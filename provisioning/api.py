"""REST routes that publish, apply and export files, and reconcile drift."""

from typing import Any, Literal

from django.http import Http404
from django.shortcuts import get_object_or_404
from ninja import Field, File, Form, Query, Router, Schema, UploadedFile

from accounts.permissions import RoleTokenAuth, TokenRequest
from core.pagination import PageOut, PaginationParams, paginate_queryset
from provisioning.drift import Drift, FieldDrift, compute_drift, get_drifted_declarations, reconcile_drift
from provisioning.export import export_organization
from provisioning.models import Declaration
from provisioning.reports import ChangeReport
from provisioning.uploads import apply_upload, publish_upload, read_uploaded_files

router = Router(tags=["files"])


class ApplyIn(Schema):
    dry_run: bool = False
    expect: str = Field(
        "", description="The `digest` of a dry run. If the diff is no longer that one, the answer is 409."
    )


class PublishIn(ApplyIn):
    server: str = ""
    address: str = ""


class ExportOut(Schema):
    file: str


class MismatchOut(Schema):
    id: int = Field(validation_alias="declaration.pk")
    subject: str
    file: str
    differences: list[FieldDrift]


class ReconcileFileIn(Schema):
    keep: Literal["file", "console"]


def _read_request_files(request: TokenRequest, file: UploadedFile) -> tuple[dict[str, str], str]:
    name = file.name or "file"
    attachments = ((path, upload) for path, uploads in request.FILES.lists() if path != "file" for upload in uploads)
    return read_uploaded_files([(name, file), *attachments]), name


@router.post("publish", auth=RoleTokenAuth("admin"), response=ChangeReport)
def publish_uploaded_file(request: TokenRequest, file: File[UploadedFile], options: Form[PublishIn]) -> ChangeReport:
    """Send each file that `file` refers to as a further part, named with its path."""
    return publish_upload(request.member, *_read_request_files(request, file), **options.dict())


@router.post("apply", auth=RoleTokenAuth("admin"), response=ChangeReport)
def apply_uploaded_file(request: TokenRequest, file: File[UploadedFile], options: Form[ApplyIn]) -> ChangeReport:
    """Send each file that `file` refers to as a further part, named with its path."""
    return apply_upload(request.member, *_read_request_files(request, file), **options.dict())


@router.get("export", auth=RoleTokenAuth("admin"), response=ExportOut)
def get_organization_file(request: TokenRequest) -> dict[str, str]:
    return {"file": export_organization(request.org)}


@router.get("file-mismatches", auth=RoleTokenAuth("admin", "operator", "auditor"), response=PageOut[MismatchOut])
def list_file_mismatches(request: TokenRequest, paging: Query[PaginationParams]) -> dict[str, Any]:
    page = paginate_queryset(get_drifted_declarations(request.org), "id", paging.after, paging.limit)
    return {"items": compute_drift(page.items), "next": page.next}


@router.get("file-mismatches/{int:pk}", auth=RoleTokenAuth("admin", "operator", "auditor"), response=MismatchOut)
def get_file_mismatch(request: TokenRequest, pk: int) -> Drift:
    if not (drifts := compute_drift(get_drifted_declarations(request.org).filter(pk=pk))):
        raise Http404
    return drifts[0]


@router.post("file-mismatches/{int:pk}/reconcile", auth=RoleTokenAuth("admin"), response=MismatchOut)
def reconcile_file_mismatch(request: TokenRequest, pk: int, body: ReconcileFileIn) -> Drift:
    declaration = get_object_or_404(Declaration, org=request.org, pk=pk)
    return reconcile_drift(declaration, use_file=body.keep == "file", by=request.member)
