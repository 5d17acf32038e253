from django.apps import AppConfig
from django.db.models.signals import post_delete


class ProvisioningConfig(AppConfig):
    name = "provisioning"

    def ready(self) -> None:
        from accounts.audit import row_edited
        from notifications.models import Channel
        from provisioning.signal_receivers import (
            backfill_declared_schedule,
            delete_reused_declarations,
            delete_row_declarations,
            record_drift,
        )
        from schedules.signals import standing_agent_codes_reused, standing_agent_updating

        row_edited.connect(record_drift)
        post_delete.connect(delete_row_declarations, sender=Channel)
        standing_agent_updating.connect(backfill_declared_schedule)
        standing_agent_codes_reused.connect(delete_reused_declarations)
