"""Creating and updating organizations, and creating the first account of a new installation."""

from typing import Any

from django.conf import settings
from django.db import IntegrityError, transaction
from django.urls import reverse
from django.utils.text import slugify

from accounts.actions.invitations import reset_account
from accounts.actions.members import add_member
from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization, User
from core.crypto import compute_keyed_digest
from core.exceptions import ConflictError, ForbiddenError
from core.validation import validate_name

FOUNDER_ROLES = ("admin", "reviewer", "operator")
MAX_RETENTION_DAYS = 36_500


def create_organization(name: str, slug: str, *, by: User | None) -> Organization:
    """Create an organization whose first admin is `by`, who must be the host's operator."""
    if by is None or not by.is_superuser:
        raise ForbiddenError("Only the host's operator can make an organization.", code="host_operator_required")
    slug = validate_name(slug, "an organization")
    try:
        with transaction.atomic():
            org = Organization.objects.create(name=name, slug=slug)
            record_event("organization.made", subject=org, by=add_member(org, by, FOUNDER_ROLES, by=None))
    except IntegrityError:
        raise ConflictError(
            f"There is an organization {slug} already. Pick another short name.", code="organization_slug_taken"
        ) from None
    return org


def update_organization(org: Organization, *, by: Member, **values: Any) -> None:
    if "features" in values:
        values["features"] = list(dict.fromkeys(values["features"]))
    with org.change_atomically():
        org.refresh_from_db()
        update_and_record("organization.changed", org, by=by, **values)


def needs_first_account() -> bool:
    return not User.objects.filter(is_superuser=True).exists()


def get_first_account_secret() -> str:
    return compute_keyed_digest("first account", "")[:40]


def get_first_account_url() -> str:
    return settings.URL + reverse("first_account", args=[get_first_account_secret()])


def create_first_account(email: str, password: str, org_name: str) -> User:
    """Create the host's operator with `FOUNDER_ROLES` in every organization. Create `org_name` if there is none."""
    with transaction.atomic():
        if not needs_first_account():
            raise ConflictError(
                "The first account has been made already. Sign in instead.", code="first_account_exists"
            )
        user = User.objects.get_or_create_by_email(email)
        if user.unproven:  # an admin may have claimed the account and added a second factor and tokens
            reset_account(user.email)
        user.is_superuser, user.unproven, user.provider_signed_in_at = True, False, None
        user.set_password(password)
        user.save()
        orgs = list(Organization.objects.all())
        for org in orgs:
            add_member(org, user, FOUNDER_ROLES, by=None)
        if not orgs:
            create_organization(org_name, slugify(org_name)[:50] or "main", by=user)
    return user
