import numpy as np
import pytest

from physzoo.sparse.weak_form import WeakForm, bump_length, steps_of

RANDOM = np.random.default_rng(0)
TIMES = [np.cumsum(RANDOM.uniform(0.01, 0.03, rows)) for rows in (80, 3, 120)]


def test_an_equation_holds_for_the_averages_on_uneven_clocks_and_across_runs():
    x, dt = np.concatenate([t**2 + 100 * run for run, t in enumerate(TIMES)]), steps_of(TIMES)
    weak, t = WeakForm(dt, 9), np.concatenate(TIMES)
    assert len(weak.steps) == 71 + 111
    assert weak.rate(x) == pytest.approx(weak.mean(t + np.roll(t, -1)))


def test_a_bump_takes_most_of_the_noise_out_of_a_derivative():
    noise, dt = RANDOM.standard_normal(203), steps_of(TIMES)
    rough, smooth = (WeakForm(dt, length).rate(noise).std() for length in (1, 15))
    assert smooth < 0.05 * rough


def test_a_bump_fits_into_the_runs_however_slow_the_motion():
    assert bump_length(steps_of([np.arange(2.0)] * 5), 1e-6) == 1
    assert bump_length(steps_of(TIMES), 1e-6) == 30
