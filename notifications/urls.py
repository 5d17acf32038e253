from django.urls import path

from notifications import views
from notifications.slack import views as slack_views

urlpatterns = [
    path("notifications/", views.list_channels, name="channels"),
    path("notifications/new/", views.add_channel, name="new_channel"),
    path("notifications/channels/<str:name>/", views.edit_channel, name="channel"),
    path("notifications/channels/<str:name>/test/", views.test_channel, name="test_channel"),
    path("notifications/channels/<str:name>/remove/", views.remove_channel, name="remove_channel"),
    path("notifications/deliveries/<uuid:delivery_id>/resend/", views.resend_delivery, name="resend_delivery"),
    path("notifications/escalation/", views.edit_escalation, name="escalation"),
    path("notifications/escalation/disable/", views.disable_escalation, name="disable_escalation"),
    path("notifications/slack/", slack_views.edit_app, name="slack_app"),
    path("notifications/slack/decisions/", slack_views.set_decisions_allowed, name="slack_decisions"),
    path("notifications/slack/disconnect/", slack_views.disconnect_app, name="disconnect_slack"),
    path("account/notifications/", views.edit_preferences, name="notification_preferences"),
    path("account/slack/request/", slack_views.request_link, name="request_slack_link"),
    path("account/slack/link/", slack_views.link_account, name="link_slack_account"),
    path("account/slack/unlink/", slack_views.unlink_account, name="unlink_slack_account"),
    path("slack/<slug:slug>/interactions/", slack_views.receive_interaction, name="slack_interactions"),
]
