from django.apps import AppConfig


class NotificationsConfig(AppConfig):
    name = "notifications"

    def ready(self) -> None:
        from notifications.models import Channel
        from schedules.choices import register_channel_name_provider

        register_channel_name_provider(
            lambda org_id: Channel.objects.filter(org_id=org_id, active=True).values_list("name", flat=True)
        )
