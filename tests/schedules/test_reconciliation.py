import pytest

from schedules.models import Schedule
from tests.schedules.test_scheduler import BRIEFING

PATH = "standing-agents/briefing"


@pytest.fixture
def operator(acme):
    """The operator's REST client, after they have moved the briefing to 13:05."""
    acme.apply(standing_agents=[BRIEFING])
    api = acme.api("operator")
    api.patch(f"{PATH}/schedule", json={"cron": "5 13 * * *"}).raise_for_status()
    return api


def get_schedules(api):
    standing_agent = api.get(PATH).json()
    return standing_agent["declared_cron"], standing_agent["cron"], standing_agent["mismatch"]


def test_the_time_shown_is_the_rows_and_a_publish_does_not_move_it(acme, operator):
    acme.apply()

    assert get_schedules(operator) == ("0 13 * * *", "5 13 * * *", True)
    assert operator.get(PATH).json()["next_fire_at"].endswith("T13:05:00Z")
    assert [finding["kind"] for finding in operator.get("findings").json()["items"]] == ["schedule_mismatch"]


def test_using_the_declared_time_moves_the_row(operator):
    operator.post(f"{PATH}/reconcile", json={"keep": "declared"}).raise_for_status()

    assert get_schedules(operator) == ("0 13 * * *", "0 13 * * *", False)
    assert operator.get("findings").json()["items"] == []


def test_keeping_the_time_that_fires_lasts_until_the_file_agrees(acme, operator):
    operator.post(f"{PATH}/reconcile", json={"keep": "scheduler"}).raise_for_status()
    assert get_schedules(operator) == ("5 13 * * *", "5 13 * * *", False)

    acme.apply()
    assert get_schedules(operator) == ("0 13 * * *", "5 13 * * *", True)

    acme.apply(standing_agents=[BRIEFING | {"schedule": "5 13 * * *"}])
    assert not Schedule.objects.get().overridden
