from importlib import import_module

from django.apps import AppConfig


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        # Every app wakes workers through the default Celery app, which this sets.
        import_module("console.celery")
