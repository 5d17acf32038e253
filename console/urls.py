from django.urls import include, path

from console.rest import api
from console.views import access_review, api_docs, members, organizations, overview, runs, tool_metadata, tools

urlpatterns = [
    path("", include("accounts.urls")),
    path("", include("catalog.urls")),
    path("", include("policies.urls")),
    path("", include("calls.urls")),
    path("", include("approvals.urls")),
    path("", include("approvals.policy_urls")),
    path("", include("gateway.urls")),
    path("", include("runs.urls")),
    path("", include("schedules.urls")),
    path("", include("notifications.urls")),
    path("", include("provisioning.urls")),
    path("account/", members.show_account, name="account"),
    path("tokens/<int:pk>/revoke/", members.revoke_token, name="revoke_token"),
    path("members/<int:pk>/", members.show_member, name="member"),
    path("members/<int:pk>/take-role/", members.revoke_member_role, name="take_role"),
    path("members/<int:pk>/suspend/", members.offboard_member, {"is_removal": False}, name="suspend_member"),
    path("members/<int:pk>/remove/", members.offboard_member, {"is_removal": True}, name="remove_member"),
    path("members/<int:pk>/reinstate/", members.reinstate_member, name="reinstate_member"),
    path("access-review/", access_review.show_access_review, name="access_review"),
    path("access-review/narrow/", access_review.narrow_access, name="narrow_access"),
    path("settings/", organizations.edit_organization_settings, name="org_settings"),
    path("organizations/new/", organizations.add_organization, name="new_organization"),
    path("tools/", tools.list_tools, name="tools"),
    path("tools/-/override/", tools.override_tools, name="override_tools"),
    path("tools/-/metadata/<path:code>/", tool_metadata.edit_tool_metadata, name="tool_metadata"),
    path("tools/<path:code>/", tools.show_tool, name="tool"),
    path("runs/", runs.list_runs, name="runs"),
    path("runs/runs.jsonl", runs.export_runs, name="runs_export"),
    path("runs/<uuid:run_id>/", runs.show_run, name="run"),
    path("runs/<uuid:run_id>/stop/", runs.stop_run, name="stop_run"),
    path("api/v1/docs", api_docs.show_api_docs, name="api_docs"),
    path("api/v1/openapi.json", api_docs.serve_openapi_document, name="openapi"),
    path("", overview.show_overview, name="overview"),
    path("counts/", overview.show_counts, name="counts"),
    path("search/", overview.show_search_results, name="search"),
    path("status/", overview.show_status, name="status"),
    path("api/v1/", api.urls),
]
handler400 = "console.views.errors.handle_bad_request"
handler403 = "console.views.errors.handle_forbidden"
handler404 = "console.views.errors.handle_not_found"
handler500 = "console.views.errors.handle_server_error"
