from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.exceptions import UserFacingError
from schedules.cron import CronSchedule
from tests.support.errors import raises_error

pytestmark = pytest.mark.unit

NOW = datetime(2027, 1, 1, tzinfo=UTC)
NEW_YORK = "America/New_York"

timings = st.builds(
    CronSchedule,
    st.tuples(
        st.sampled_from(["*", "*/20", "0", "30", "5,35"]),
        st.sampled_from(["*", "*/6", "1", "2", "0-3", "23"]),
        st.sampled_from(["*", "*", "14", "L"]),
        st.just("*"),
        st.sampled_from(["*", "*", "sun", "MON-FRI"]),
    ).map(" ".join),
    st.sampled_from(["UTC", NEW_YORK, "Europe/Berlin", "Asia/Kathmandu", "Australia/Sydney"]),
)
# Within two days before a clock change in New York, Berlin or Sydney.
moments = st.builds(
    lambda day, seconds: datetime(2027, *day, tzinfo=UTC) + timedelta(seconds=seconds),
    st.sampled_from([(3, 13), (3, 27), (4, 2), (10, 30), (11, 6)]),
    st.integers(0, 2 * 86400),
)


def list_fires(timing, start, end):
    return list(takewhile(lambda at: at <= end, timing.iter_fires(start)))


def test_a_daily_time_follows_the_clocks():
    times = CronSchedule("4 16 * * *", NEW_YORK).get_upcoming_fires(datetime(2027, 3, 13, tzinfo=UTC), 2)
    assert [f"{at:%d %H:%M}" for at in times] == ["13 21:04", "14 20:04"]


@pytest.mark.parametrize(("cron", "count"), [("0 * * * *", 25), ("30 1 * * *", 1)])
def test_the_day_that_has_25_hours(cron, count):
    start = datetime(2027, 11, 7, 3, 59, tzinfo=UTC)
    assert len(list_fires(CronSchedule(cron, NEW_YORK), start, start + timedelta(hours=25))) == count


def test_a_day_of_the_month_and_of_the_week_mean_either():
    timing = CronSchedule("0 0 13 * 5", "UTC")
    assert len(list_fires(timing, NOW - timedelta(minutes=1), datetime(2027, 12, 31, 23, tzinfo=UTC))) == 64
    assert timing.description == "At 00:00 on the 13th day of month and on Friday"


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        (("0 13 * * 1-5", "UTC"), ("0 13 * * MON-FRI", "UTC"), True),
        (("0 13 * * 1-5", "UTC"), ("0 13 * * 1-5", "Europe/London"), False),
        (("0 13 * * *", "UTC"), ("0 22 * * *", "Asia/Tokyo"), True),
        (("@daily", "Europe/Paris"), ("0 0 * * mon-sun", "Europe/Berlin"), True),
        (("* * * * *", "UTC"), ("* * * * *", NEW_YORK), True),
        (("0 * * * *", NEW_YORK), ("0 0-23 * * *", NEW_YORK), False),
        (("* * 1-28 2 *", "UTC"), ("* * * 2 *", "UTC"), False),
    ],
)
def test_schedules_are_compared_as_times(one, other, agree):
    assert CronSchedule(*one).agrees_with(CronSchedule(*other), NOW) == agree


@pytest.mark.parametrize(
    ("cron", "expected_text"),
    [
        ("60 * * * *", "bad minute field"),
        ("0 0 * 13 *", "bad month field"),
        ("0 0 * * 1#2/2", "bad day-of-week field"),
        ("0 0 30 2 *", "never fire"),
        ("* * * * * *", "five fields"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(cron, expected_text):
    with raises_error("schedule_invalid", match=expected_text):
        CronSchedule.parse(cron, "UTC", NOW)


def test_stray_spaces_and_letter_case_do_not_matter():
    timing = CronSchedule.parse("\ufeff 0  9 * jan mon-sun\r\n", " america/new york ", NOW)
    assert timing.get_upcoming_fires(NOW) == CronSchedule("0 9 * 1 *", NEW_YORK).get_upcoming_fires(NOW)


@given(
    st.lists(
        st.sampled_from(["*", "*", "1", "L", "LW", "1L", "1#2", "L,1", "*/0", "L/2", "5-1"]), min_size=5, max_size=5
    )
)
def test_whatever_is_accepted_can_be_explained_and_fires(fields):
    with suppress(UserFacingError):
        timing = CronSchedule.parse(" ".join(fields), "UTC", NOW)
        assert timing.description
        assert timing.get_fire_bits(first := timing.get_next_fire(NOW), first) == 1


@given(timings, moments)
def test_counting_by_the_day_finds_the_times_that_walking_does(timing, start):
    first, last = start.replace(second=0), start + timedelta(days=3)
    bits = timing.get_fire_bits(first, last)
    counted = [first + timedelta(minutes=n) for n in range(bits.bit_length()) if bits >> n & 1]
    assert counted == list_fires(timing, first - timedelta(seconds=1), last)
