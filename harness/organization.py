"""An organization under test. A `who` parameter is the part of an address before "@example.com"."""

import json
from pathlib import Path
from urllib.parse import urlsplit

from django.conf import settings
from django.test import Client
from django.urls import is_valid_path

from accounts.actions.tokens import issue_token
from accounts.models import Member, Organization, TokenScope
from console import demo
from core.organization_urls import build_organization_path
from harness.clients import McpClient, create_rest_client
from provisioning.apply import apply_file

MANIFEST = Path(demo.__file__).parent / "helpdesk/app.manifest.yaml"


def add_organization_prefix(slug, url):
    """Return `url` under the prefix of `slug` if it is the unprefixed URL of a page for members."""
    parts = urlsplit(url)
    match = is_valid_path(parts.path)
    if match and isinstance(getattr(match.func, "access", None), tuple):
        return parts._replace(path=build_organization_path(slug, parts.path)).geturl()
    return url


class OrganizationClient(Client):
    def __init__(self, slug, **defaults):
        super().__init__(**defaults)
        self.slug = slug

    def generic(self, method, path, *args, **kwargs):
        return super().generic(method, add_organization_prefix(self.slug, str(path)), *args, **kwargs)


class Org:
    def __init__(self, site, directory, file):
        self.site, self.file, self.path = site, file, directory / f"{file['org']}.yaml"
        self._tokens = {}

    @staticmethod
    def standard(slug, helpdesk_url):
        """Return the organization file that most tests start from."""
        assistant = ["helpdesk.assistant"]
        return {
            "org": slug,
            "name": slug.title(),
            "servers": [{"code": "helpdesk", "manifest": str(MANIFEST), "address": helpdesk_url}],
            "grants": [{"agent": "helpdesk.assistant", "allowed_tool_codes": ["helpdesk.*"]}],
            "members": [
                {"email": "admin@example.com", "roles": ["admin"], "agents": assistant},
                {"email": "reviewer@example.com", "roles": ["reviewer"]},
                {"email": "second@example.com", "roles": ["reviewer"]},
                {"email": "operator@example.com", "roles": ["operator"]},
                {"email": "auditor@example.com", "roles": ["auditor"]},
                {
                    "email": "support@example.com",
                    "roles": [{"role": "support", "server": "helpdesk"}],
                    "agents": assistant,
                },
                {"email": "member@example.com", "agents": assistant},
            ],
            "service_accounts": [{"name": "briefings", "roles": ["support"], "agents": assistant}],
        }

    def apply(self, dry_run=False, **sections):
        """Replace some sections of the file, and apply it."""
        self.file |= sections
        self.write()
        return apply_file(self.path, dry_run=dry_run)

    def write(self):
        self.path.write_text(json.dumps(self.file, indent=1))

    @property
    def row(self):
        return Organization.objects.get(slug=self.file["org"])

    def member(self, who):
        return Member.objects.get(org__slug=self.file["org"], name__in=[who, f"{who}@example.com"])

    def token(self, who, scope):
        if (who, scope) not in self._tokens:
            self._tokens[who, scope] = issue_token(self.member(who), TokenScope(scope), label="Test client", by=None)
        return self._tokens[who, scope]

    def mcp(self, who, **options):
        return McpClient(self.site, self.token(who, "mcp"), **options)

    def api(self, who):
        return create_rest_client(self.site, self.token(who, "api"))

    def pages(self, who):
        """Django's test client, signed in. It adds this organization's prefix to a page's path."""
        client = OrganizationClient(self.file["org"])
        client.force_login(self.member(who).user)
        session = client.session
        session["org"] = self.file["org"]
        session.save()
        return client

    def sign_in(self, page, who, path="/"):
        """Sign a browser tab in, and open `path`."""
        session = self.pages(who).cookies[settings.SESSION_COOKIE_NAME].value
        page.context.add_cookies([{"name": settings.SESSION_COOKIE_NAME, "value": session, "url": self.site}])
        page.goto(self.site + add_organization_prefix(self.file["org"], path))
