from django.urls import path

from approvals.views import policies

urlpatterns = [
    path("policies/", policies.list_policies, name="policies"),
    path("policies/new/", policies.edit_policy, name="new_policy"),
    path("policies/<int:policy_id>/", policies.edit_policy, name="policy"),
    path("policies/<int:policy_id>/switch/", policies.set_policy_state, name="switch_policy"),
    path("policies/<int:policy_id>/confirm-tools/", policies.confirm_policy_tools, name="confirm_policy_tools"),
    path("policies/<int:policy_id>/delete/", policies.delete_policy, name="delete_policy"),
    path("policies/proposals/<int:proposal_id>/decline/", policies.decline_proposal, name="decline_proposal"),
    path("calls/<uuid:call_id>/propose-policy/", policies.propose_policy, name="propose_policy"),
    path("servers/<str:code>/suggestions/", policies.accept_suggestion, name="accept_suggestion"),
]
