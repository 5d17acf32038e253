from typing import TYPE_CHECKING, Any

from django.apps import AppConfig

from calls.signals import call_ended, pre_send_checks

if TYPE_CHECKING:
    from calls.models import Call
    from policies.snapshot import PolicySnapshot


class GatewayConfig(AppConfig):
    name = "gateway"

    def ready(self) -> None:
        call_ended.connect(_delete_readings)
        pre_send_checks.append(_compare_before_send)


# These import on first use: the modules load the MCP SDK, which most commands do not need.
def _delete_readings(call: "Call", **_: Any) -> None:
    from gateway.context_readings import delete_readings

    delete_readings(call)


async def _compare_before_send(snapshot: "PolicySnapshot", call: "Call") -> str | None:
    from gateway.context_comparison import compare_before_send

    return await compare_before_send(snapshot, call)
