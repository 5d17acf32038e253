from django.urls import path

from catalog.clients.oauth import CALLBACK_PATH
from catalog.views import credentials, servers

urlpatterns = [
    path("credentials/", credentials.list_credentials, name="credentials"),
    path(f"{CALLBACK_PATH}<str:issuer>", credentials.handle_oauth_callback, name="credential_callback"),
    path("credentials/<str:code>/connect/", credentials.connect_credential, name="connect_credential"),
    path("credentials/<str:code>/disconnect/", credentials.disconnect_credential, name="disconnect_credential"),
    path("servers/", servers.list_servers, name="servers"),
    path("servers/-/add/", servers.add_server, name="new_server"),
    path("servers/<str:code>/", servers.show_server, name="server"),
    path("servers/<str:code>/edit/", servers.edit_server, name="edit_server"),
    path("servers/<str:code>/test/", servers.test_server, name="test_server"),
    path("servers/<str:code>/sync/", servers.sync_server, name="sync_server"),
    path("servers/<str:code>/activate/", servers.set_server_active, {"active": True}, name="activate_server"),
    path("servers/<str:code>/deactivate/", servers.set_server_active, {"active": False}, name="deactivate_server"),
    path("servers/<str:code>/allow/", servers.allow_server, name="allow_server"),
    path("servers/<str:code>/agent/", servers.create_agent, name="make_server_agent"),
    path("servers/<str:code>/profile/", servers.set_profile, name="set_server_profile"),
    path("servers/<str:code>/roles/", servers.edit_permission_roles, name="add_permission_roles"),
    path("servers/<str:code>/changes/", servers.list_tool_changes, name="server_changes"),
    path("servers/<str:code>/changes/<int:change_id>/accept/", servers.accept_changes, name="accept_change"),
    path(
        "servers/<str:code>/changes/<int:change_id>/accept-all/",
        servers.accept_changes,
        {"include_earlier": True},
        "accept_changes",
    ),
]
