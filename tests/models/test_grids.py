import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.data.simulated_fields import burgers, navier_stokes, random_fields
from physzoo.data.simulated_graphs import runge_kutta
from physzoo.data.windows import Windows
from physzoo.models.table import build

RING = pz.System([pz.Scalar("u")], domain=pz.Grid((32,), (1.0,)))


def error(model, data):
    gaps = [model.predict(run.t, run.x[:1], run.u) - run.x for run in data]
    return np.linalg.norm(gaps) / np.linalg.norm(data.x)


def drifting(runs, seed, noise=0.0):
    t, waves = 0.02 * np.arange(31), 2j * np.pi * np.arange(17)
    starts = np.fft.rfft(random_fields(runs, (32,), seed, reach=4))[:, None]
    x = np.fft.irfft(starts * np.exp(t[:, None] * (0.005 * waves**2 - 0.7 * waves)))
    x += noise * np.random.default_rng(seed).standard_normal(x.shape)
    return pz.Trajectories(RING, [t] * runs, list(x))


@pytest.fixture(scope="module")
def model():
    return pz.fit("pde", drifting(6, 0))


def test_a_linear_field_is_found_and_needs_no_network(model):
    assert error(model, drifting(2, 1)) < 2e-3
    assert set(model.terms()["u"]) - {"1"} == {"u_x", "laplacian(u)"} and model.network is None


def test_auto_keeps_the_terms_alone_where_they_leave_only_noise():
    noisy = pz.fit("auto", drifting(6, 0, noise=0.03))
    assert error(noisy, drifting(2, 1)) < 0.02 and noisy.family == "pde"
    assert "fno" not in str(noisy.facts["ranking"])


def test_fno_holds_and_uses_a_network_by_default():
    data = burgers(4, rows=12, points=16, viscosity=0.03)
    fitted, (t, x, _) = pz.fit("fno", data, width=8, depth=1, updates=100), data[0]
    predicted, fitted.network = fitted.predict(t, x[:1]), None
    assert np.abs(predicted - x).max() < 0.1
    assert not np.array_equal(copy.deepcopy(fitted).predict(t, x[:1]), predicted)


def test_burgers_runs_at_a_resolution_it_never_saw():
    settings = {"rows": 16, "viscosity": 0.03}
    fitted = pz.fit("pde", burgers(5, points=32, **settings))
    assert max(error(fitted, burgers(2, points=n, seed=1, **settings)) for n in (32, 64)) < 5e-3


def test_vorticity_in_two_dimensions():
    settings = {"rows": 9, "points": 24, "viscosity": 4e-3}
    fitted = pz.fit("pde", navier_stokes(5, **settings))
    assert error(fitted, navier_stokes(1, seed=1, **settings)) < 0.01


def test_another_extent_is_refused(model):
    with pytest.raises(pz.PhyszooError, match="extent"):
        model.on(replace(RING.domain, extent=(2.0,)))


def test_a_heated_rod_keeps_its_ends_and_follows_its_input():
    places, random = np.linspace(0, 1, 17), np.random.default_rng(0)
    u, x = (
        random.uniform(-1, 1, (21, 6, 1)),
        [random_fields(6, (17,), 0, 2) * np.sin(np.pi * places)],
    )
    x[0] += 1 + places
    heater = np.exp(-(((places - 0.3) / 0.15) ** 2))
    for held in u[:-1]:

        def rate(z, heating=held * heater):
            return np.pad(10 * np.diff(z, 2) + 3 * heating[:, 1:-1], ((0, 0), (1, 1)))

        x.append(runge_kutta(rate, x[-1], 0.05, 4))
    system = pz.System([pz.Scalar("T")], [pz.Input("power")], pz.Grid((17,), (1.0,), False))
    runs = pz.Trajectories(system, [0.05 * np.arange(21)] * 6, np.stack(x, 1), u.swapaxes(0, 1))
    fitted, (t, truth, power) = pz.fit("pde", runs.from_runs(system, list(runs)[:5])), runs[5]
    predicted = fitted.predict(t, truth[:1], power)
    assert np.abs(predicted - truth).max() < 0.01
    assert (predicted[:, [0, -1]] == truth[0, [0, -1]]).all()


def test_the_network_alone_learns_and_reloads_exactly(tmp_path):
    test, options = drifting(1, 1), {"path": False, "width": 8, "depth": 1, "modes": 6}
    fitted, run = (
        pz.fit("fno", drifting(12, 0), updates=120, holdout=0, **options),
        test[0].rows(0, 4),
    )
    predicted = fitted.predict(run.t, run.x[:1])
    assert np.linalg.norm(predicted - run.x) < 0.4 * np.linalg.norm(run.x[:1] - run.x)
    fitted.save(tmp_path)
    assert np.array_equal(pz.load(tmp_path).predict(run.t, run.x[:1]), predicted)


@torch.no_grad()
def test_the_equation_in_the_loss_tells_a_right_model_from_a_wrong_one(model):
    batch, losses = Windows(drifting(2, 1)).cut(np.array([0, 5, 40]), 1), []
    for speed in (0.7, 0.5):
        informed = build("fno", RING, known={"u": f"0.005*u_xx - {speed}*u_x"})
        informed.facts.update(model.facts)
        informed.load_state_dict(model.state_dict())
        losses.append(float(informed.loss(batch)["equation"]))
    assert losses[0] < 1e-3 * losses[1]


def test_the_wrappers_serve_a_field(model):
    from physzoo.constraints import Conserved

    run = drifting(1, 1, noise=0.01)[0]
    guarded = pz.Projected(pz.Filtered(model), [Conserved("u")])
    predicted = guarded.predict(run.t, run.x[:5])
    assert np.abs(predicted - run.x).max() < 0.5 and np.ptp(predicted[5:].sum(1)) < 1e-9


def test_penalties_are_refused_where_no_network_would_heed_them():
    data = burgers(runs=2, rows=8, points=16, viscosity=0.05)
    with pytest.raises(pz.PhyszooError, match="network=True"):
        pz.fit("pde", data, penalties=[pz.InvariantPenalty("u")])
