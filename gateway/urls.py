from django.urls import path, re_path

from gateway.views import calls, connect, consent, oauth

urlpatterns = [
    path("calls/<uuid:call_id>/context/", calls.show_review_context, name="call_context"),
    path("calls/<uuid:call_id>/ask-again/", calls.resubmit_call, name="ask_again"),
    path("connect/", connect.show_connect_page, name="connect"),
    path("connect/<int:token_id>/revoke/", connect.revoke_connection, name="revoke_connection"),
    path("connect/<int:token_id>/approving/", connect.edit_client_approval, name="connection_approving"),
    path("connect/<int:token_id>/waiting/", connect.edit_decision_waiting, name="connection_waiting"),
    path("connect/<int:token_id>/agents/", connect.set_agents, name="connection_agents"),
    path("oauth/authorize", consent.show_consent, name="consent"),
    path(".well-known/oauth-protected-resource", oauth.get_resource_metadata),
    re_path(r"^\.well-known/oauth-protected-resource(?P<resource>/.+)$", oauth.get_resource_metadata),
    path(".well-known/oauth-authorization-server", oauth.get_server_metadata),
    path("oauth/register", oauth.register_client, name="oauth_register"),
    path("oauth/token", oauth.issue_token, name="oauth_token"),
    path("oauth/revoke", oauth.revoke_token, name="oauth_revoke"),
]
