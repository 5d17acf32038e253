"""An organization's settings, and making a further organization."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from accounts.actions.organizations import create_organization, update_organization
from accounts.permissions import MemberRequest, require_roles, with_organization_lock
from console.forms import OrganizationForm, OrganizationSettingsForm
from core.forms import catch_form_errors
from core.organization_urls import build_organization_path


@require_roles("admin")
@with_organization_lock
def edit_organization_settings(request: MemberRequest) -> HttpResponse:
    form = OrganizationSettingsForm(request.org, request.POST or None)
    if form.is_valid():
        update_organization(request.org, by=request.member, **form.cleaned_data)
        messages.success(request, "The settings are saved, and hold from the next call.")
        return redirect("org_settings")
    return render(request, "console/org_settings.html", {"form": form})


@require_roles("user")
def add_organization(request: MemberRequest) -> HttpResponse:
    form = OrganizationForm(request.POST or None)
    if form.is_valid():
        with catch_form_errors(form):
            org = create_organization(**form.cleaned_data, by=request.user)
            return redirect(build_organization_path(org.slug, reverse("members")))
    return render(request, "console/new_organization.html", {"form": form})
