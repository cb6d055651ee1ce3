import itertools

import numpy as np
import pytest

from bench.agent import timing
from bench.running.noise import may_next_stop_early


class Device:
    """Gives the listed times, and keeps the clock that they add up to."""

    def __init__(self, times):
        self._times, self.now = iter(times), 0.0

    def sample(self, count):
        taken = list(itertools.islice(self._times, count))
        self.now += sum(taken) / 1000
        return taken

    def clock(self):
        return self.now


def noisy(spread):
    return Device(np.random.default_rng(0).normal(1, spread, 10**5))


def test_steady_times_stop_early():
    device = noisy(0.002)
    series = timing.measure(device.sample, 10, 2, device.clock)
    assert (series.converged, len(series.times_ms)) == (True, 100)


def test_one_process_of_several_stops_once_it_is_steady_and_an_extra_one_does_not():
    def samples_taken(process, usual):
        device, is_pooled = noisy(0.03), may_next_stop_early([{}] * (process - 1), usual)
        return len(timing.measure(device.sample, 5, 2, device.clock, is_pooled).times_ms)

    assert samples_taken(1, 7) == samples_taken(7, 7) <= 60
    assert samples_taken(1, 1) == samples_taken(8, 7) > 150


def test_noisy_times_stop_at_the_cap():
    device = noisy(0.2)
    assert not timing.measure(device.sample, 10, 0.5, device.clock).converged
    assert device.now == pytest.approx(0.5, abs=0.02)


def test_drift_that_neighbours_share_is_not_taken_for_precision():
    levels = np.random.default_rng(0).normal(1, 0.03, 100)
    device = Device(np.repeat(levels, 50))
    assert not timing.measure(device.sample, 50, 1, device.clock).converged


def test_a_slow_net_still_gets_five_samples():
    device = Device([3000] * 9)
    assert len(timing.measure(device.sample, 1, 2, device.clock).times_ms) == 5


@pytest.mark.parametrize(("times", "count"), [([200, 201, 199], 3), ([200, 260, 199, 201, 202], 5)])
def test_a_slow_net_in_one_process_of_several_gets_three_samples_only_if_they_agree(times, count):
    device = Device(times + [200] * 9)
    assert len(timing.measure(device.sample, 1, 0.5, device.clock, is_pooled=True).times_ms) == count


def test_warm_up_outlasts_a_slow_start():
    device = Device(1 + 20 * 0.9**step for step in itertools.count())
    assert timing.warm_up(device.sample, 5, device.clock) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("count", [6, 10, 11, 25, 200])
def test_the_interval_holds_the_true_median_95_times_in_100(count):
    draws = np.random.default_rng(count).lognormal(size=(4000, count))
    intervals = [timing.median_interval(row) for row in draws.tolist()]
    assert 0.94 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.995
