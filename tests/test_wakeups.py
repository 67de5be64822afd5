"""Writers signal at once under light traffic, and seldom under a flood."""

import pytest

from dostavka.wakeups import Pace


def pause_after_two_seconds(pace, rate):
    now = 1000.0
    while now < 1002:
        pause = pace.after(now, int(now * rate))
        now += max(pause, 1 / rate)
    return pause


@pytest.mark.parametrize(
    ("rate", "pause"), [(1, 0.004), (100, 0.004), (250, 0.004), (400, 0.25), (10_000, 0.25)]
)
def test_signals_are_held_back_above_300_messages_a_second(rate, pause):
    assert pause_after_two_seconds(Pace(), rate) == pause


def test_a_signal_for_a_subscription_ends_the_holding_back():
    pace = Pace()
    pause_after_two_seconds(pace, 10_000)
    assert [pace.after(1002.5, 0), pace.after(1002.6, 10_026_000)] == [0.004, 0.004]
