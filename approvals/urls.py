from django.urls import path

from approvals.views import advance_approvals, calls, queue

urlpatterns = [
    path("approvals/ahead/", advance_approvals.list_advance_approvals, name="advance_approvals"),
    path("approvals/ahead/<int:advance_id>/end/", advance_approvals.end_advance_approval, name="end_advance_approval"),
    path("calls/<uuid:call_id>/approve-ahead/", advance_approvals.approve_in_advance, name="approve_ahead"),
    path("calls/<uuid:call_id>/", calls.show_call, name="call"),
    path("calls/<uuid:call_id>/approve/", calls.approve_call, name="approve"),
    path("calls/<uuid:call_id>/edit/", calls.edit_call, name="edit_call"),
    path("calls/<uuid:call_id>/raw/", calls.show_raw_call, name="raw_call"),
    path("calls/<uuid:call_id>/reject/", calls.reject_call, name="reject"),
    path("calls/<uuid:call_id>/cancel/", calls.cancel_call, name="cancel_call"),
    path("calls/<uuid:call_id>/settle/", calls.resolve_unknown_call, name="settle_call"),
    path("approvals/", queue.show_queue, name="queue"),
    path("approvals/changes/", queue.get_queue_changes, name="queue_changes"),
    path("approvals/decide/", queue.decide_selected_calls, name="decide"),
    path("approvals/unknown/", queue.list_unknown_calls, name="unknown_calls"),
]
