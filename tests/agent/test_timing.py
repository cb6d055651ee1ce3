import itertools

import numpy as np
import pytest

from bench.agent import timing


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
    assert (series.converged, len(series.samples)) == (True, 100)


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
    assert len(timing.measure(device.sample, 1, 2, device.clock).samples) == 5


def test_warm_up_outlasts_a_slow_start():
    device = Device(1 + 20 * 0.9**step for step in itertools.count())
    assert timing.warm_up(device.sample, 5, device.clock) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("count", [6, 10, 11, 25, 200])
def test_the_interval_holds_the_true_median_95_times_in_100(count):
    draws = np.random.default_rng(count).lognormal(size=(4000, count))
    intervals = [timing.median_interval(row) for row in draws.tolist()]
    assert 0.94 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.995
