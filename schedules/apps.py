from typing import Any

from django.apps import AppConfig

from calls.signals import built_in_tool_called


class SchedulesConfig(AppConfig):
    name = "schedules"

    def ready(self) -> None:
        from policies.actions import suspension_changed

        built_in_tool_called.connect(_execute_built_in_tool)
        suspension_changed.connect(_handle_suspension_change)


# The receivers import their modules on first use, because those load the MCP SDK, which most commands do not need.
def _handle_suspension_change(**arguments: Any) -> None:
    from schedules.policy_findings import handle_suspension_change

    handle_suspension_change(**arguments)


def _execute_built_in_tool(call: Any, **_: Any) -> Any:
    from schedules.built_in_tool import execute_arming_tool

    return execute_arming_tool(call)
