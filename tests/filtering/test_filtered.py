import numpy as np
import pytest
import rigs
import torch

import physzoo as pz
from physzoo.compile.kernel import Kernel
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.prediction import follow
from physzoo.filtering import records
from physzoo.models.table import build

LOAD = 1.5


class Pendulum(pz.Flow):
    family = "pendulum"

    def derivative(self, x, u):
        q, w = x.T
        return torch.stack([w, -9.81 * q.sin() - 0.2 * w + u[:, 0]], 1)


def loaded(runs=1, rows=160, load=LOAD, **options):
    field = lambda x, u: rigs.pendulum(x, u + load)  # noqa: E731
    return rigs.simulate(rigs.PENDULUM, field, runs, rows, **options)


@pytest.fixture(scope="module")
def model():
    model = Pendulum(rigs.PENDULUM).double()
    model.adapt(loaded(load=0))
    return model


def error(model, run, known=80):
    return np.abs(model.predict(run.t, run.x[:known], run.u) - run.x)[known:].mean()


@pytest.mark.parametrize("noise, gain", [(0, 50), (0.01, 4)])
def test_a_load_seen_in_the_past_corrects_the_free_run(model, noise, gain):
    run = loaded(noise=noise)[0]
    assert error(pz.Projected(pz.Filtered(model)), run) < error(model, run) / gain


def test_with_one_row_or_no_load_it_is_the_model(model):
    run, filtered = loaded(load=0)[0], pz.Filtered(model)
    assert error(filtered, run, 1) == pytest.approx(error(model, run, 1))
    assert error(filtered, run) < 1e-5


@pytest.mark.parametrize("noise, columns", [(0.01, 2), (0.1, 2), (0.01, 1)])
def test_noise_alone_is_not_taken_for_a_load(model, noise, columns):
    run = loaded(load=0, noise=noise)[0]
    x = np.where(np.arange(2) < columns, run.x, np.nan)
    default = pz.Filtered(model)
    linear = pz.Filtered(model, bandwidth=default.filter.bandwidth)
    for known in (5, 30, 100):
        plain, *paths = (m.predict(run.t, x[:known], run.u) for m in (model, default, linear))
        gated, ungated = (np.abs(path - plain).max() for path in paths)
        assert gated < 1e-6 < 1e-4 < ungated


def test_uneven_steps_dropped_values_and_wrapped_angles(model):
    run, random = loaded(rows=300, load=11.0, seed=2)[0], np.random.default_rng(0)
    assert np.ptp(run.x[:, 0]) > 2 * np.pi
    x = np.where(random.random(run.x.shape) < 0.3, np.nan, run.x)
    x[200] = run.x[200]
    x[:, 0] = (x[:, 0] + np.pi) % (2 * np.pi) - np.pi
    t = run.t + np.r_[np.zeros(200), np.full(100, 3.0)]  # the log stops for a while
    data = pz.Trajectories(rigs.PENDULUM, [t], [x], [run.u])
    estimate = pz.Filtered(model).corrections(data)[0]
    np.testing.assert_allclose(estimate[100:205, 1], 11, atol=0.5)
    assert not estimate[:, 0].any()


def test_the_wrapper_is_the_linear_filter_of_the_residuals(model):
    data, filtered = loaded(noise=0.02), pz.Filtered(model, order=3, terms=2, bandwidth=7.0)
    expected = filtered.filter.run(records.residuals(filtered, data)[0], 0.02)
    np.testing.assert_allclose(filtered.corrections(data)[0][1:, 1:], expected, atol=1e-9)


def test_a_free_run_holds_or_fades_the_correction(model):
    run = loaded()[0]
    paths = [
        m.predict(run.t, run.x[:80], run.u)
        for m in (model, pz.Filtered(model, fade=1e-4), pz.Filtered(model, fade=0.5))
    ]
    np.testing.assert_allclose(paths[0], paths[1], atol=1e-9)
    assert error(pz.Filtered(model), run) < np.abs(paths[2] - run.x)[80:].mean() < error(model, run)


def test_a_stop_is_not_mistaken_for_a_load(model):
    system = pz.System(
        [pz.Angle("q", limits=(0.5, 2)), pz.Velocity("w", of="q")], rigs.PENDULUM.inputs
    )
    t, resting = 0.02 * np.arange(60), np.tile([0.5, 0.0], (60, 1))
    data = pz.Trajectories(system, [t], [resting], [np.zeros(60)])
    assert not pz.Filtered(Pendulum(system).double(), bandwidth=5).corrections(data)[0].any()


@pytest.mark.parametrize("family", ["mlp", "lnn", "nss"])
def test_a_stack_compiles_and_shows_an_actor_the_same_features(family):
    inner, data = build(family, rigs.PENDULUM), loaded(rows=30)
    inner.adapt(data)
    stack, x = pz.Projected(pz.Filtered(inner)), inner.tensor(data.x[0][:3])
    assert type(Stepper(stack).kernel).__name__ == "Kernel"
    assert torch.equal(stack.features(stack.initial(x)), inner.features(inner.initial(x)))


def test_a_field_is_corrected_at_each_site():
    class Still(pz.Flow):
        family = "still"

        def derivative(self, x, u):
            return 0 * x

    system = pz.System([pz.Scalar("c")], domain=pz.Grid((3, 4), (1, 1)))
    t, source = 0.1 * np.arange(60), np.random.default_rng(0).normal(size=(3, 4, 1))
    x = t[:, None, None, None] * source
    predicted = pz.Filtered(Still(system).double(), bandwidth=5).predict(t, x[:40])
    np.testing.assert_allclose(predicted, x, atol=1e-5)


def test_tuning_slows_the_filter_for_noise_and_quickens_it_for_a_changing_load(model):
    data = loaded(4, 200, noise=0.05)
    tuned = pz.Filtered(model, bandwidth=60).tuned(data)
    assert tuned.filter.bandwidth[0] < 15
    swaying = rigs.simulate(rigs.PENDULUM, lambda x, u: rigs.pendulum(x, u + x[:, :1]))
    exact = pz.Filtered(model).tuned(swaying, [x[:, :1] * [0, 1] for x in swaying.x])
    assert exact.filter.bandwidth[0] > 5 * pz.Filtered(model).filter.bandwidth


def test_absorbing_shrinks_the_correction():
    nominal = pz.fit("node", loaded(3, 100, load=0), width=6, depth=1)
    filtered = pz.Filtered(nominal)
    absorbed, fresh = filtered.absorbed(loaded(3, 100, seed=1), rounds=1), loaded(seed=5, reach=1)
    sizes = [np.abs(m.corrections(fresh)[0][50:, 1]).mean() for m in (filtered, absorbed)]
    assert sizes[0] == pytest.approx(LOAD, rel=0.2) and sizes[1] < sizes[0] / 4


def test_the_compensator_restores_the_nominal_plant(model):
    def settled(compensator, load):
        x = np.array([0.3, 0.0])
        for _ in range(200):
            u = np.array([-5 * x[0] - 3 * x[1]])
            u = u if compensator is None else compensator(x, u)
            x = x + 0.02 * rigs.pendulum(x[None], u[None] + load)[0]
        return x[0], u[0]

    compensator = pz.Compensator(pz.Projected(model), 0.02)
    assert settled(None, LOAD)[0] > 0.09 and abs(settled(compensator, LOAD)[0]) < 1e-3
    assert compensator.correction[1] == pytest.approx(LOAD, rel=0.01)
    compensator.reset()
    assert compensator([0, 0], [1.0]) == 1.0
    # A load beyond the actuator saturates it, and does not wind the filter up.
    assert settled(compensator, 5.0)[1] == -3
    assert compensator.correction[1] == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize(
    "gain, delay, noise, jump",
    [(0.5, 0, 0, 1), (1.6, 0, 0.002, 2), (1, 1, 0, 2), (1, 0, 0.01, 0), (1, 0, 0.1, 0)],
)
def test_the_gain_is_told_from_a_load_a_delay_and_noise(model, gain, delay, noise, jump):
    compensator, x, sent = pz.Compensator(model, 0.02), np.zeros(2), [np.zeros(1)]
    random = np.random.default_rng(0)
    for step in range(300):
        seen = x + noise * random.standard_normal(2)
        sent.append(compensator(seen, [jump * (-1) ** (step // 7) - 2 * seen[1]]))
        for _ in range(10):
            acting = gain * sent[-1 - delay] + 0.5 * (step > 150)
            x = x + 0.002 * rigs.pendulum(x[None], acting[None])[0]
    state = pz.State.from_flat(model.tensor(compensator._observer.expected[None]), model.system)
    found, load = compensator.model.gain_and_load(state)
    assert found.item() == pytest.approx(gain, abs=0.1)
    assert delay or noise > 0.01 or load[0, 1].item() == pytest.approx(0.5, abs=0.25)


def test_an_overruled_action_is_not_taken_for_a_load(model):
    compensator, run = pz.Compensator(model, 0.02), loaded(load=0, rows=40)[0]
    for x, u in zip(run.x, run.u):
        compensator(x, [2.0])
        compensator.applied(u)
    assert abs(compensator.correction[1]) < 1e-4


def test_the_compensation_is_batched_and_compiles(model):
    compensator = pz.Compensator(model, 0.02)
    assert isinstance(compensator._act, Kernel)
    filtered, run = compensator.model, loaded()[0]
    z = follow(Stepper(filtered), run)[[0, 100, 100]]
    state = pz.State.from_flat(z, model.system)
    u, _, _ = compensator.corrected(state, model.tensor([[1], [1], [-9]]))
    assert u[:, 0].tolist() == pytest.approx([1, 1 - LOAD, -3], abs=0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: pz.Filtered("lnn"),
        lambda m: pz.Filtered(m, bandwidth=[1, 2]),
        lambda m: pz.Filtered(m, channels=["speed"]),
        lambda m: pz.Filtered(m, fade=-1),
        lambda m: pz.Filtered(m).tuned(loaded(), [np.zeros((3, 2))]),
        lambda m: pz.Compensator(m, 0),
        lambda m: pz.Compensator(m, 0.02)([0, 0, 0], [0]),
        lambda m: pz.Compensator(m, 0.02)([0, 0], [np.nan]),
    ],
)
def test_bad_input_is_refused(model, make):
    with pytest.raises(pz.PhyszooError):
        make(model)
