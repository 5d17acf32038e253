"""Organizations, users, memberships, roles, tokens, invitations and audit events."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import ClassVar

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models, transaction
from django.urls import reverse
from django.utils import timezone
from django.utils.dateformat import format as format_date
from django.utils.functional import cached_property

from core.fields import JSONTextField

# Context managers around each `Organization.change_atomically()`. Higher apps add theirs in `AppConfig.ready()`.
change_guards: list[Callable[["Organization", bool], AbstractContextManager[None]]] = []


def generate_revision() -> int:
    # Random instead of sequential, so that a revision discarded by a rollback or a restore is never reused.
    return secrets.randbits(62)


class Organization(models.Model):
    class WithoutPrompt(models.TextChoices):
        QUEUE = "queue", "List them; they wait in the queue"
        WITHHOLD = "withhold", "Withhold them"

    slug = models.SlugField(unique=True)
    name = models.CharField(max_length=200)
    revision = models.BigIntegerField(default=generate_revision)
    features = models.JSONField(default=list, blank=True)
    clients_without_prompt = models.CharField(max_length=10, choices=WithoutPrompt, default=WithoutPrompt.QUEUE)
    second_person = models.BooleanField(default=False)
    members_confirm_own = models.BooleanField(default=False)
    expires_after = models.DurationField(default=timedelta(hours=72))
    writes_stopped = models.BooleanField(default=False)
    require_second_factor = models.BooleanField(default=False)
    retention_days = models.PositiveIntegerField(null=True, blank=True)
    trusted_destinations = models.JSONField(default=list, blank=True)

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def change_atomically(self, *, check_loosening: bool = True) -> Iterator[None]:
        """Open a transaction for a change to anything that the preflight reads.

        The transaction sets a new `revision`, which invalidates every process's cached policy snapshot, and it
        serializes such changes. A change that loosens approvals is rolled back unless it is confirmed
        (`accounts.confirmation`). `check_loosening=False` skips that check, in nested blocks too.
        """
        with transaction.atomic(), ExitStack() as guards:
            for guard in change_guards:
                guards.enter_context(guard(self, check_loosening))
            self._bump_revision()
            yield
            self._bump_revision()

    def lock_row(self) -> None:
        """Lock this row until the transaction ends, without changing `revision`."""
        Organization.objects.select_for_update(no_key=True).values("pk").get(pk=self.pk)

    def _bump_revision(self) -> None:
        self.revision = generate_revision()
        Organization.objects.filter(pk=self.pk).update(revision=self.revision)


class ManagedModel(models.Model):
    """A row created by a file or by a member. It is deactivated instead of deleted, to preserve history."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    active = models.BooleanField(default=True)
    # The creator: "" for the console, "file" for the organization file, "server:<code>" for a publication.
    source = models.CharField(max_length=100, blank=True)
    # A member edited a row that a file created. `apply` leaves the row unchanged and reports the mismatch.
    overridden = models.BooleanField(default=False)

    class Meta:
        abstract = True


class UserManager(BaseUserManager["User"]):
    def get_by_natural_key(self, username: str | None) -> "User":
        return self.get(email=(username or "").strip().lower())

    def get_or_create_by_email(self, email: str) -> "User":
        """Return the user with `email`. A newly created user has an unusable password."""
        return self.get_or_create(email=email.strip().lower(), defaults={"password": "!"})[0]


class User(AbstractBaseUser):
    email = models.EmailField(unique=True)
    is_superuser = models.BooleanField("the host's operator", default=False)
    # The password was set through a link that an admin saw, so that admin may control the account.
    unproven = models.BooleanField(default=False)
    provider_signed_in_at = models.DateTimeField(null=True)

    objects: ClassVar[UserManager] = UserManager()
    USERNAME_FIELD = "email"

    @property
    def uses_provider(self) -> bool:
        """Whether this user can sign in only through the identity provider."""
        return bool(settings.OIDC_ISSUER and self.provider_signed_in_at)

    @property
    def is_claimed(self) -> bool:
        return self.has_usable_password() or self.provider_signed_in_at is not None

    def get_memberships(self) -> "models.QuerySet[Member]":
        """Return the active memberships. An `unproven` user gets only those whose invitation they accepted."""
        memberships = self.members.filter(active=True)
        return memberships.filter(accepted=True) if self.unproven else memberships


class Member(ManagedModel):
    """A user's membership of one organization, or a service account, which has no `user` and cannot sign in."""

    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="members")
    name = models.CharField(max_length=254)  # a person's email address, in lower case
    accepted = models.BooleanField(default=False)  # the user accepted this organization's invitation
    removed = models.BooleanField(default=False)  # distinguishes removed from suspended; both are inactive
    from_groups = models.BooleanField(default=False)  # managed by the identity provider's groups
    away_until = models.DateTimeField(null=True, blank=True)  # the member gets no notices until then

    # The entry point of the current request ("console", "api", "mcp", "slack"), for the audit log.
    route = ""
    # For a service account, the member who issued the current request's token.
    issuer: "Member | None" = None

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "name"], name="one_member_per_name")]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("member", args=[self.pk])

    @property
    def state(self) -> str:
        return "active" if self.active else "removed" if self.removed else "suspended"

    @property
    def is_away(self) -> bool:
        return self.away_until is not None and self.away_until > timezone.now()

    @property
    def name_with_absence(self) -> str:
        if self.away_until is None or not self.is_away:
            return self.name
        return f"{self.name} (away until {format_date(timezone.localtime(self.away_until), 'j M, H:i T')})"

    @property
    def can_sign_in(self) -> bool:
        return self.user is not None and self.user.is_claimed and (self.accepted or not self.user.unproven)

    @property
    def active_roles(self) -> list["Role"]:
        return sorted((role for role in self.roles.all() if role.active), key=lambda role: (role.server, role.name))

    @property
    def is_service_account(self) -> bool:
        return self.user_id is None

    @property
    def author(self) -> "Member":
        """The member responsible for the current request, who cannot be the second person for its results."""
        return self.issuer or self

    @property
    def is_host_operator(self) -> bool:
        return self.user is not None and self.user.is_superuser

    @cached_property
    def role_names(self) -> frozenset[str]:
        """The names of the member's organization-wide roles."""
        return frozenset(["user", *(role.name for role in self.roles.all() if role.active and not role.server)])

    def lock_row(self) -> None:
        """Lock this row until the transaction ends, which serializes the member's requests."""
        Member.objects.select_for_update(no_key=True).values("pk").get(pk=self.pk)

    def has_role(self, *roles: str) -> bool:
        return not self.role_names.isdisjoint(roles)


class Role(ManagedModel):
    CONSOLE = ("admin", "reviewer", "operator", "auditor")

    member = models.ForeignKey(Member, models.CASCADE, related_name="roles")
    name = models.CharField(max_length=64)
    server = models.CharField(max_length=64, blank=True)  # a server's code, or "" for the whole organization
    from_groups = models.BooleanField(default=False)  # managed by the identity provider's groups

    class Meta:
        constraints = [models.UniqueConstraint(fields=["member", "name", "server"], name="one_role_per_scope")]

    def __str__(self) -> str:
        return f"{self.name}{f' on {self.server}' if self.server else ''} for {self.member}"


class TokenScope(models.TextChoices):
    MCP = "mcp", "MCP"
    API = "api", "REST API"


class Token(models.Model):
    """A bearer token. Only the hash of its secret is stored."""

    member = models.ForeignKey(Member, models.CASCADE, related_name="tokens")
    # For a service account's token, the member who saw its secret. Null if the command line issued it.
    issuer = models.ForeignKey(Member, models.PROTECT, null=True, related_name="+")
    label = models.CharField(max_length=100)
    scope = models.CharField(max_length=3, choices=TokenScope)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    last_used_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)
    oauth = models.BooleanField(default=False)  # represents an OAuth connection; revoking it ends its OAuth tokens

    def __str__(self) -> str:
        return f"{self.label} ({self.scope}) of {self.member}"

    @property
    def org_id(self) -> int:
        return self.member.org_id


class Invitation(models.Model):
    """A single-use link. Only its hash is stored, and the row is deleted when it is accepted or withdrawn."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+")
    email = models.EmailField()
    roles = models.JSONField(default=list)
    digest = models.CharField(max_length=64, unique=True)
    # The link was mailed to `email` or created by the host's operator, so no organization admin has seen it.
    proves_address = models.BooleanField()
    invited_by = models.ForeignKey(Member, models.CASCADE, null=True, related_name="+")
    expires_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["org", "email"], name="one_invitation_per_address")]

    def __str__(self) -> str:
        return self.email

    @property
    def is_open(self) -> bool:
        """False after `expires_at`, or once `invited_by` is not an active admin and could use it to regain access."""
        inviter = self.invited_by
        return self.expires_at > timezone.now() and (inviter is None or (inviter.active and inviter.has_role("admin")))


class AuditEvent(models.Model):
    """One change. Names are denormalized, so that the event stays readable after its subject is deleted."""

    org = models.ForeignKey(Organization, models.CASCADE, related_name="+", db_index=False)
    at = models.DateTimeField(default=timezone.now)
    action = models.CharField(max_length=64)
    actor = models.CharField(max_length=254, blank=True)  # "" if no member made the change
    route = models.CharField(max_length=20, blank=True)
    subject_type = models.CharField(max_length=40)
    subject_id = models.CharField(max_length=40)
    subject = models.CharField(max_length=400)
    data = JSONTextField(default=dict)
    is_notified = models.BooleanField(default=False)  # notifications have been created for this event

    class Meta:
        indexes = [
            models.Index(fields=["org", "id"], name="events_of_org"),
            models.Index(fields=["org", "at", "id"], name="events_by_time"),
            models.Index(fields=["org", "action", "at", "id"], name="events_by_action"),
            models.Index(fields=["org", "actor", "at", "id"], name="events_by_actor"),
            models.Index(fields=["subject_id", "id"], name="events_of_subject"),
            models.Index(fields=["id"], condition=models.Q(is_notified=False), name="events_to_announce"),
        ]

    def __str__(self) -> str:
        return f"{self.action} {self.subject}"
