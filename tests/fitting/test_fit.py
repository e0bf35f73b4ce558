import warnings
from functools import cache

import numpy as np
import pytest
import torch
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.fitting.learning import learn
from physzoo.models.fit_options import FitOptions
from physzoo.models.table import build

KNOWN = {"known": {"w": "-g*sin(q) - c*w + b*u"}, "constants": dict(g=5, c=1, b=2), "learned": []}
UNSEEN = simulate(PENDULUM, pendulum, runs=3, rows=150, seed=9)


def messy(seed=0, runs=5):
    """Noisy, wrapped angles only, on uneven epoch clocks of different lengths."""
    random, kept = np.random.default_rng(seed), []
    for index, (t, x, u) in enumerate(simulate(PENDULUM, pendulum, runs, 400, seed=seed)):
        rows = np.flatnonzero((random.random(400) < 0.8) | (np.arange(400) % 10 == 0))
        rows = rows[: len(rows) - 7 * (index % 5)]
        q = (x[rows, 0] + random.normal(0, 0.01, len(rows))) % (2 * np.pi)
        kept.append((t[rows] + 1.7e9, np.c_[q, q * np.nan], u[rows]))
    return pz.Trajectories(PENDULUM, *zip(*kept))


@cache
def fitted():
    return pz.fit("lnn", messy())


def test_messy_positions_give_the_true_motion():
    assert free_run_error(fitted(), UNSEEN) < 0.02


def test_noise_does_not_bias_the_constants():
    model = pz.fit("ude", simulate(PENDULUM, pendulum, 5, 300, noise=0.1), **KNOWN)
    assert model.constants == pytest.approx({"g": 9.81, "c": 0.2, "b": 1.0}, abs=0.04)


def test_an_unlogged_velocity_is_estimated_from_the_past_alone():
    t, x, u = UNSEEN[0]
    past = np.c_[x[:40, 0] + np.random.default_rng(0).normal(0, 0.01, 40), [np.nan] * 40]
    predicted = fitted().predict(t, past, u)
    assert abs(predicted[39, 1] - x[39, 1]) < 0.05  # differencing would err by 0.7
    changed = np.where(np.arange(len(u))[:, None] >= 60, 0, u)
    np.testing.assert_array_equal(fitted().predict(t, past, changed)[:61], predicted[:61])


def test_bands_hold_their_share_of_unseen_points():
    unseen = messy(seed=1, runs=20)
    shares = [pz.evaluate(fitted(), unseen, horizon=1, level=p).coverage["q"] for p in (0.5, 0.9)]
    assert 0.42 < shares[0] < 0.58 and 0.85 < shares[1] < 0.95
    t, x, u = unseen[0]
    short, long = (pz.band(fitted(), t, x[:past], u) for past in (1, 100))
    assert (short.high - short.low)[120, 0] > 3 * (long.high - long.low)[120, 0] > 0


def test_a_short_pulse_and_a_long_gap_are_integrated():
    t = np.r_[0, 0.1, 0.15, 1.0]
    predicted = fitted().predict(t, [[0.0, 0.0]], [0, 3, 0, 0])
    fine = np.linspace(0, 1, 101)
    pulse = 3.0 * ((fine > 0.095) & (fine < 0.145))
    assert predicted[2, 1] == pytest.approx(0.15, abs=0.01)
    assert predicted[-1] == pytest.approx(fitted().predict(fine, [[0, 0]], pulse)[-1], abs=1e-3)


def test_leaving_the_data_is_named():
    with pytest.warns(pz.FitWarning, match="outside the range of the data: 'u' reaches 9"):
        fitted().predict([0, 0.02, 0.04], [[0.0, 0.0]], [9, 9, 9])


def test_units_do_not_change_the_result():
    system = pz.System([pz.Position("s"), pz.Velocity("v", of="s")], [pz.Input("u")])
    data, results = simulate(system, pendulum, 3, 150, noise=0.01), []
    for length, force in ((1, 1), (1000, 1e-3)):
        x, u = [x * length for x in data.x], [u * force for u in data.u]
        model = pz.fit("node", pz.Trajectories(system, data.t, x, u), width=4, depth=1)
        results.append(model.predict(data.t[0], x[0][:20], u[0]) / length)
    np.testing.assert_allclose(*results, atol=0.01)


def test_a_pause_in_logging_does_not_spoil_the_fit():
    data = simulate(PENDULUM, pendulum, 4, 150)
    t = np.concatenate([t + 500 * index for index, t in enumerate(data.t)])
    joined = pz.Trajectories(PENDULUM, [t], [np.concatenate(data.x)], [np.concatenate(data.u)])
    assert pz.fit("ude", joined, **KNOWN).constants["g"] == pytest.approx(9.81, abs=1e-3)


def test_fitting_a_model_tunes_a_copy():
    def heavy(x, u):
        return pendulum(x, u / 1.3, damping=0.4)

    before = {name: value.clone() for name, value in fitted().state_dict().items()}
    tuned = pz.fit(fitted(), simulate(PENDULUM, heavy, 1, 200, noise=0.005))
    unseen = simulate(PENDULUM, heavy, 3, 150, seed=9)
    assert free_run_error(tuned, unseen) < 0.2 * free_run_error(fitted(), unseen)
    assert all(torch.equal(value, before[name]) for name, value in fitted().state_dict().items())


def test_a_quick_fit_matches_clean_data():
    model = build("lnn", PENDULUM)
    learn(model, simulate(PENDULUM, pendulum), FitOptions(quick=True))
    assert max(model.facts["error"]) < 1e-4 and free_run_error(model, UNSEEN) < 0.01


def test_windows_follow_each_other_without_overlap():
    with warnings.catch_warnings(action="ignore"):
        scores = pz.evaluate(fitted(), UNSEEN, start=0.5, horizon=1.0)
        errors = [
            fitted().predict(t[: a + 51], x[: a + 1], u[: a + 51])[a + 1 :] - x[a + 1 : a + 51]
            for t, x, u in UNSEEN
            for a in (25, 75)
        ]
    assert scores.windows == 6
    assert scores.rmse["q"] == pytest.approx(np.sqrt(np.mean(np.square(errors)[..., 0])), rel=0.02)


def test_a_free_run_that_is_scored_does_not_cross_a_pause_in_logging():
    data = simulate(PENDULUM, pendulum, 3, 100)
    model = pz.fit("ude", data, known={"w": "-9.81*sin(q) - 0.2*w + u"}, learned=[], holdout=0)
    pieces = [data[0], data[1], data[2].rows(0, 3)]
    t = np.concatenate([run.t + 100 * index for index, run in enumerate(pieces)])
    x, u = np.vstack([run.x for run in pieces]), np.vstack([run.u for run in pieces])
    scores = pz.evaluate(model, pz.Trajectories(PENDULUM, [t], [x], [u]), past=5)
    assert scores.windows == 2 and scores.rmse["q"] < 1e-2
