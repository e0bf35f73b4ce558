import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import physzoo as pz
from physzoo.filtering.phyfilter import PhyFilter, field_residuals
from physzoo.filtering.tuning import best_fade, tune


@pytest.mark.parametrize("order, terms", [(1, 1), (2, 1), (2, 2), (3, 2), (5, 1), (5, 4)])
def test_equals_scipy_on_a_vector_field(order, terms):
    """x' = -x + missed, solved exactly, with omega h = 0.1."""
    bandwidth, t = 10.0, 0.01 * np.arange(600)
    x = 0.5 * (1 - np.exp(-t)) + (np.sin(2 * t) - 2 * np.cos(2 * t) + 2 * np.exp(-t)) / 5
    residuals = field_residuals(lambda x, u: -x, t, x[:, None], np.zeros((600, 0)))
    ours = PhyFilter(bandwidth, order, terms).run(residuals, np.diff(t))[:, 0]
    denominator, fine = np.poly([-bandwidth] * order), 0.002 * np.arange(2996)
    theirs = signal.lsim((denominator[-terms:], denominator), 0.5 + np.sin(2 * fine), fine)[1]
    assert np.abs(ours - theirs[5::5]).max() < 1e-3 * np.abs(theirs).max()


def test_first_order_is_the_disturbance_observer():
    t = 0.01 * np.arange(300)
    x = np.sin(3 * t) + t
    ours = PhyFilter(8.0, order=1).run(np.diff(x) / 0.01 - 0.4, 0.01)
    # estimate' = 0.4 + 8 (x - estimate), with x interpolated linearly
    estimate = signal.lsim(([8], [1, 8]), x + 0.4 / 8, t)[1]
    np.testing.assert_allclose(ours, 8 * (x - estimate)[1:], atol=1e-10)


@given(st.integers(1, 8), st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=40))
def test_any_steps_keep_the_estimate_within_the_residuals(order, dt):
    residuals = np.where(np.arange(len(dt)) % 2, -1.0, 1.0)
    assert np.abs(PhyFilter(3.0, order).run(residuals, dt)).max() <= 1 + 1e-12


def test_cutting_a_step_changes_nothing_and_a_gap_holds_the_estimate():
    filter = PhyFilter([2.0, 5.0], 3, 2)
    whole = filter.run([[1.0, 2.0], [3.0, 4.0]], [0.3, 0.5])
    parts = filter.run([[1.0, 2.0], [np.nan] * 2, [3.0, 4.0], [3.0, 4.0]], [0.3, 9, 0.1, 0.4])
    np.testing.assert_allclose(parts[[0, 1, 3]], whole[[0, 0, 1]])


def test_stepping_equals_running():
    filter, stages = PhyFilter([2.0, 5.0], 3, 2), None
    residuals = np.random.default_rng(0).normal(size=(9, 2))
    residuals[3, 0] = np.nan
    for residual, expected in zip(residuals, filter.run(residuals, 0.1)):
        estimate, stages = filter.step(stages, residual, 0.1)
        np.testing.assert_allclose(estimate, expected)


def test_two_terms_follow_a_ramp():
    t = 0.01 * np.arange(1, 500)
    lags = [t[-1] - PhyFilter(10.0, 2, terms).run(t - 0.005, 0.01)[-1] for terms in (1, 2)]
    np.testing.assert_allclose(lags, [0.2, 0], atol=1e-3)


def noisy_runs(count, seed):
    """Two channels, a slow and a fast one, whose states are measured with noise."""
    random, t = np.random.default_rng(seed), 0.01 * np.arange(501)[:, None]
    phases, speeds = random.uniform(0, 6, (count, 1, 2)), np.array([1.0, 6.0])
    x = np.sin(speeds * t + phases) / speeds + 0.02 * random.standard_normal((count, 501, 2))
    return np.diff(x, axis=1) / 0.01, np.cos(speeds * t + phases)[:, 1:]


@pytest.mark.parametrize("labelled, allowed", [(True, 1.02), (False, 1.06)])
def test_tuning_matches_a_grid_search(labelled, allowed):
    (residuals, labels), (fresh, truth) = noisy_runs(6, 0), noisy_runs(4, 1)

    def error(filter):
        estimates = np.array([filter.run(run, 0.01) for run in fresh])
        return np.sqrt(((estimates - truth) ** 2).mean((0, 1)))

    tuned = tune(PhyFilter(5.0), residuals, [0.01] * 6, labels if labelled else None)
    best = np.min([error(PhyFilter(value)) for value in np.geomspace(3, 200, 40)], 0)
    assert (error(tuned) < allowed * best).all() and (error(PhyFilter(5.0)) > 1.5 * best).all()


def test_tuning_respects_its_cap_and_fading_suits_the_residual():
    residuals, labels = noisy_runs(2, 0)
    capped = tune(PhyFilter(5.0), residuals, [0.01] * 2, labels, max_bandwidth=12)
    assert capped.bandwidth == pytest.approx([12, 12])
    assert best_fade(PhyFilter(40.0), labels[..., 1], [0.01] * 2, 50) < 0.3
    assert best_fade(PhyFilter(40.0), [np.ones(300)], [0.01], 50) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: PhyFilter(0.0),
        lambda: PhyFilter("fast"),
        lambda: PhyFilter(1.0, order=0),
        lambda: PhyFilter(1.0, order=2, terms=3),
        lambda: PhyFilter([1.0, 2.0]).run(np.zeros((5, 3)), 0.1),
        lambda: PhyFilter(1.0).run(np.zeros(5), [0.1, 0.1]),
        lambda: PhyFilter(1.0).run(np.zeros(5), -0.1),
        lambda: tune(PhyFilter(1.0), [np.zeros(5)], [0.1]),
    ],
)
def test_bad_input_is_refused(make):
    with pytest.raises(pz.PhyszooError):
        make()
