"""The OAuth consent page."""

from urllib.parse import urlsplit

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from accounts.permissions import MemberRequest, require_roles
from core.exceptions import UserFacingError
from gateway.actions import can_approve_own_calls, opt_in_for_new_connection
from gateway.mcp.listing import get_available_agents
from gateway.oauth.consent import AuthorizationRequest, AuthorizationRequestError
from policies.snapshot import get_snapshot


@require_roles("user")
@never_cache
def show_consent(request: MemberRequest) -> HttpResponse:
    try:
        authorization = AuthorizationRequest.from_query(request.GET)
    except AuthorizationRequestError as error:
        return render(request, "gateway/consent_refused.html", {"error": error}, status=400)
    if request.method == "POST":
        location = (
            _grant_consent(request, authorization) if "allow" in request.POST else authorization.deny_authorization()
        )
        return HttpResponse(status=303, headers={"Location": location})
    snapshot = get_snapshot(request.org.pk)
    context = {
        "authorization": authorization,
        "available_agents": get_available_agents(snapshot, request.member.pk),
        "can_approve_own_calls": can_approve_own_calls(snapshot, request.member),
    }
    response = render(request, "gateway/consent.html", context)
    # Browsers also apply the CSP `form-action` directive to the redirect that follows a form submission.
    response.form_action = f"{urlsplit(authorization.redirect_uri).scheme}:"  # type: ignore[attr-defined]
    return response


def _grant_consent(request: MemberRequest, authorization: AuthorizationRequest) -> str:
    member, snapshot = request.member, get_snapshot(request.org.pk)
    available_agents = {available.agent.code: available for available in get_available_agents(snapshot, member.pk)}
    selected_codes = set(request.POST.getlist("agents"))
    if (
        not selected_codes and "has_agent_selection" not in request.POST
    ):  # the 0.1.0 form omits the agents already opted into
        selected_codes = {code for code, available in available_agents.items() if available.opted_in}
    if unavailable_codes := selected_codes - available_agents.keys():
        raise UserFacingError(
            f"{min(unavailable_codes)} is not open to you any more, so nothing was connected. Check the list again.",
            code="agent_unavailable",
        )
    new_codes = [
        code for code in selected_codes if not available_agents[code].opted_in
    ]  # opting in again would widen a narrowed grant
    if new_codes:
        opt_in_for_new_connection(member, new_codes)
    approves_in_client = "approves_in_client" in request.POST and can_approve_own_calls(snapshot, member)
    return authorization.grant_authorization(
        member, agent_codes=sorted(selected_codes), approves_in_client=approves_in_client
    )
