from django.urls import path

from provisioning import views

urlpatterns = [
    path("publish/", views.upload_files, name="publish"),
    path("publish/export/", views.download_organization_file, name="export_organization"),
    path("publish/<uuid:draft_id>/", views.show_diff, name="publish_diff"),
    path("publish/<uuid:draft_id>/confirm/", views.confirm_publish, name="confirm_publish"),
    path("publish/mismatches/", views.list_file_mismatches, name="file_mismatches"),
    path("publish/mismatches/<int:pk>/", views.reconcile_file_mismatch, name="reconcile_file_mismatch"),
]
