from django.urls import path

from accounts.permissions import require_roles
from policies.views import agents, destinations, grants

urlpatterns = [
    path("agents/", agents.list_agents, name="agents"),
    path("agents/-/new/", agents.add_agent, name="new_agent"),
    path("agents/<str:code>/edit/", agents.edit_agent, name="edit_agent"),
    path("agents/<str:code>/", grants.show_agent, name="agent"),
    path("agents/<str:code>/own/", require_roles("user")(grants.edit_user_grant), name="own_tools"),
    path("agents/<str:code>/members/", grants.list_agent_members, name="agent_members"),
    path("agents/<str:code>/opt-in/", grants.opt_in, name="opt_in"),
    path("agents/<str:code>/opt-out/", grants.opt_out, name="opt_out"),
    path("destinations/", destinations.list_known_destinations, name="known_destinations"),
    path("destinations/<int:destination_id>/forget/", destinations.forget_known_destination, name="forget_destination"),
]
