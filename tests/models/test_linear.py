"""`linear`, and the `nss` that starts from it."""

import warnings

import numpy as np
import pytest
import torch
from scipy import signal

import physzoo as pz
from physzoo.dynamics.scales import Scales
from physzoo.models.linear.signals import signals_of
from physzoo.models.linear.subspace import Subspace
from physzoo.models.linear.timing import Timing
from physzoo.models.table import build
from physzoo.numerics.matrices import nearest_stable, pulled_inside

SISO = pz.System([pz.Scalar("y")], [pz.Input("u")])
RESONANT = [0, 0.2, 0.1], [1, -1.5, 0.8]


def logged(y, u, step=0.1):
    return pz.Trajectories(SISO, [step * np.arange(len(y))], [y], [u])


def driven(b, a, seed=0, rows=1000, noise=0.02, bend=lambda y: y):
    random = np.random.default_rng(seed)
    u = np.repeat(random.uniform(-1, 1, rows // 2), 2)
    return logged(3 + bend(signal.lfilter(b, a, u)) + noise * random.standard_normal(rows), u + 5)


def under_feedback(pole, gain, seed=0, colour=0.0, rows=1500):
    random, (y, u), push = np.random.default_rng(seed), np.zeros((2, rows + 1)), 0.0
    for k in range(rows):
        u[k] = -gain * y[k] + 0.3 * random.standard_normal()
        push = colour * push + 0.1 * random.standard_normal()
        y[k + 1] = pole * y[k] + 0.5 * u[k] + push
    return logged(y[:-1], u[:-1])


def fitted(family, data, **options):
    with warnings.catch_warnings(action="ignore"):
        return pz.fit(family, data, **options)


@pytest.fixture(scope="module")
def late():
    return pz.fit("linear", driven([0] * 9 + RESONANT[0], RESONANT[1]))


def test_order_delay_and_offset_come_from_the_data(late, tmp_path):
    late.save(tmp_path)
    model, test = pz.load(tmp_path), driven([0] * 9 + RESONANT[0], RESONANT[1], 1)
    assert model.system.delays == pytest.approx([0.9])
    assert np.sort_complex(model.poles) == pytest.approx(
        np.sort_complex(np.roots(RESONANT[1])), abs=0.005
    )
    assert pz.evaluate(model, test).rmse["y"] < 0.022


def test_responses_hold_the_delay_and_agree_with_scipy_and_control(late):
    b, a, hertz = [0] * 9 + RESONANT[0], RESONANT[1], np.array([0.1, 0.9, 3.0])
    step = late.step_response(60)[:, 0, 0]
    assert step == pytest.approx(signal.lfilter(b, a, np.ones(60)), abs=0.02)
    gains = late.frequency_response(hertz)[:, 0, 0]
    assert gains == pytest.approx(signal.freqz(b, a, hertz, fs=10)[1], abs=0.03)
    assert signal.dstep(late.to_scipy(), n=60)[1][0][:, 0] == pytest.approx(step)
    assert late.to_control()(np.exp(0.2j * np.pi * hertz)) == pytest.approx(gains)


def test_feedthrough_is_found():
    model = pz.fit("linear", driven([0.5, -0.2], [1, -0.8]))
    assert model.state_space().D[0, 0] == pytest.approx(0.5, abs=0.01)
    assert pz.evaluate(model, driven([0.5, -0.2], [1, -0.8], 1)).rmse["y"] < 0.022


@pytest.mark.parametrize("seed", range(4))
def test_feedback_is_not_taken_for_feedthrough_or_delay(seed):
    assert Timing.of(under_feedback(0.9, 1.0, seed, colour=0.2 * seed), None) == Timing()


@pytest.mark.parametrize(("pole", "colour", "family"), [(0.9, 0.8, "linear"), (1.1, 0.0, "auto")])
def test_feedback_and_coloured_noise_leave_no_bias(pole, colour, family):
    model = fitted(family, under_feedback(pole, 1.0, colour=colour))
    true = 0.5 / (np.exp(2j * np.pi * 0.1 * np.array([0.3, 1, 3])) - pole)
    assert model.frequency_response([0.3, 1, 3])[:, 0, 0] == pytest.approx(true, rel=0.12)
    assert (np.abs(model.poles[0]) > 1) == (pole > 1)


@pytest.mark.parametrize("seed", range(2))
def test_a_slow_plant_in_a_short_log_stays_stable(seed):
    model = fitted("linear", driven([0, 0.05], [1, -0.999], seed, rows=300, noise=0.05))
    assert np.abs(model.poles).max() < 1


def test_half_steps_agree_with_whole_ones():
    data = driven([0, 0.1], [1, -0.9], noise=0.001)
    model, (t, x, u) = pz.fit("linear", data, order=1), data[0].rows(0, 60)
    halves = model.predict(np.arange(119) * 0.05, x[:1], np.repeat(u, 2, 0)[:119])
    assert halves[::2] == pytest.approx(model.predict(t, x[:1], u), abs=1e-3)


def test_nss_learns_what_the_linear_model_cannot():
    data, test = (driven(*RESONANT, seed, noise=0.01, bend=np.tanh) for seed in (0, 1))
    assert pz.evaluate(fitted("linear", data, order=2), test).rmse["y"] > 0.05
    assert pz.evaluate(fitted("nss", data, order=2, width=4), test).rmse["y"] < 0.014


def test_nss_is_handed_back_with_a_stable_observer():
    """Its gain is fixed while the poles move, which can leave the two unstable together."""
    from physzoo.fitting.cross_validation import CrossValidation
    from physzoo.models.fit_options import FitOptions
    from physzoo.models.table import build

    t, u = np.arange(200.0), np.random.default_rng(0).normal(size=(200, 1))
    y = signal.lfilter([0, 1], [1, -0.8], u, axis=0) + 0.1 * u[::-1]
    data = pz.Trajectories(pz.System([], [pz.Input("u")], outputs=[pz.Output("y")]), [t], [y], [u])
    model = build("nss", data.system, order=1)
    model.adapt(data)
    validation = CrossValidation(model, [(data, None)], FitOptions())
    model.gain.data = -1 / (model.pace * model.surprise * model.output.data)
    assert abs(model.matrices()[1].item()) > 1
    with torch.no_grad():
        validation.conclude(None, data)
    assert abs(model.matrices()[1].item()) < 1


def test_nss_begins_as_good_as_the_linear_model():
    models = [pz.Ensemble.of(name, SISO, 1, order=2).members[0] for name in ("linear", "nss")]
    t, x, u = (data := driven(*RESONANT))[0]
    for model in models:
        model.adapt(data)
    assert models[1].predict(t, x[:50], u) == pytest.approx(models[0].predict(t, x[:50], u))


def test_too_little_data_and_a_still_input_are_named():
    short = logged(np.arange(5.0), np.arange(5.0) ** 2)
    with pytest.raises(pz.PhyszooError, match="too little data"):
        fitted("linear", short)
    with pytest.warns(pz.FitWarning, match="too little data"):
        pz.fit("sindy", short)
    with pytest.warns(pz.FitWarning, match="'u' is unexcited"):
        pz.fit("linear", logged(0.95 ** np.arange(100), np.ones(100)))


@pytest.mark.parametrize("seed", range(5))
def test_only_the_outer_poles_are_mirrored(seed):
    matrix = np.random.default_rng(seed).standard_normal((6, 6)) / 2
    before, after = (np.abs(np.linalg.eigvals(m)) for m in (matrix, pulled_inside(matrix)))
    assert np.sort(after) == pytest.approx(np.sort(np.minimum(before, 1 / before)), 1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_sensitive_pole_is_moved_inside_by_a_small_change(seed):
    basis = np.eye(5) + 5 * np.triu(np.random.default_rng(seed).standard_normal((5, 5)), 1)
    matrix = basis @ np.diag([0.9, 0.5, 1.02, -0.3, 0.97]) @ np.linalg.inv(basis)
    stable = nearest_stable(matrix, np.ones(5))
    assert np.abs(np.linalg.eigvals(stable)).max() < 1
    assert np.linalg.norm(stable - matrix) < 0.2 * np.linalg.norm(pulled_inside(matrix) - matrix)


def test_a_short_regression_with_all_its_states_has_the_poles_of_its_arx_model():
    data = driven(*RESONANT, noise=0.1)
    (scales := Scales(SISO).double()).measure(data)
    found = Subspace(signals_of(data, scales, False), False, lags=2).realised(2)
    y, u = data.x[0][:, 0], data.u[0][:, 0]
    weights = np.linalg.lstsq(np.c_[y[1:-1], y[:-2], u[1:-1], u[:-2], 0 * y[2:] + 1], y[2:])[0]
    assert np.poly(found.step[:, :2])[1:] == pytest.approx(-weights[:2], abs=0.01)
    assert weights[0] < 1.4  # the noise biases it, which a long regression would not show


def test_rssm_starts_from_the_linear_model(tmp_path):
    fitted("rssm", driven(*RESONANT), updates=1).save(tmp_path)
    assert pz.evaluate(pz.load(tmp_path), driven(*RESONANT, 1)).rmse["y"] < 0.025


def test_latent_hnn_starts_from_the_linear_model_on_a_plant_that_loses_energy(tmp_path):
    data, unseen = driven(*RESONANT, rows=400), driven(*RESONANT, seed=1)
    model = fitted("latent-hnn", data, holdout=0.5)
    assert model.family == "latent-hnn" and pz.evaluate(model, unseen).rmse["y"] < 0.025
    model.save(tmp_path / "model")
    t, x, u = unseen[0]
    assert (pz.load(tmp_path / "model").predict(t, x[:20], u) == model.predict(t, x[:20], u)).all()


def test_the_energy_of_latent_hnn_adds_a_gradient_to_the_linear_step():
    model = build("latent-hnn", SISO, order=3)
    state, inputs = torch.randn(1, 3).double(), torch.zeros(1, 1).double()
    assert not model.nonlinear_change(state, inputs).any()
    with torch.no_grad():
        model.bends.normal_()
        model.change.normal_()
    slopes = torch.autograd.functional.jacobian(lambda z: model.nonlinear_change(z, inputs), state)
    hessian = torch.linalg.solve(model.change[:, :3], slopes[0, :, 0]).detach()
    assert hessian.abs().max() > 0.01 and torch.allclose(hessian, hessian.T)


def test_the_estimator_takes_sensor_noise_out_of_a_linear_model_and_follows_process_noise():
    (t, x, u), clean = driven(*RESONANT, 1, noise=0.1)[0], driven(*RESONANT, 1, noise=0).x[0]
    estimator = pz.Estimator(fitted("linear", driven(*RESONANT, noise=0.1), order=2, holdout=0))
    found = np.array([estimator(x[k], u[max(k - 1, 0)])[0] for k in range(300)])
    assert np.std((found - clean[:300])[50:]) < 0.03
    assert np.std((estimator.smooth(t, x, u) - clean)[50:]) < 0.03

    estimator = pz.Estimator(fitted("linear", under_feedback(0.9, 0.5), order=1, holdout=0))
    _, x, u = under_feedback(0.9, 0.5, seed=1)[0]  # its sensor is exact
    found = np.array([estimator(x[k], u[max(k - 1, 0)])[0] for k in range(300)])
    assert np.std(found - x[:300]) < 0.015
