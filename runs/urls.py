from django.urls import path

from runs.views import bindings, chat

urlpatterns = [
    path("models/", bindings.list_bindings, name="bindings"),
    path("models/+/", bindings.add_binding, name="new_binding"),
    path("models/<slug:code>/", bindings.edit_binding, name="binding"),
    path("models/<slug:code>/prices/", bindings.set_price, name="binding_price"),
    path("models/<slug:code>/switch/", bindings.set_binding_state, name="binding_switch"),
    path("models/<slug:code>/test/", bindings.probe_provider_binding, name="binding_test"),
    path("chat/", chat.list_threads, name="chat"),
    path("chat/<uuid:thread_id>/", chat.show_thread, name="thread"),
    path("chat/<uuid:thread_id>/delete/", chat.delete_thread, name="delete_thread"),
]
