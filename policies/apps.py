from django.apps import AppConfig


class PoliciesConfig(AppConfig):
    name = "policies"

    def ready(self) -> None:
        from accounts.models import change_guards
        from catalog.metadata_validation import metadata_checks
        from policies.change_guard import guard_change
        from policies.metadata_checks import find_read_when_errors

        change_guards.append(guard_change)
        metadata_checks.append(find_read_when_errors)
