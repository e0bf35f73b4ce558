"""The structural claims of lnn, hnn and phnn, on random weights."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import DOUBLE_PENDULUM, PENDULUM, double_pendulum, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.models.table import build
from physzoo.numerics.integrators import rk4
from zoo import quickly, scrambled

INPUT = [pz.Input("u")]
JOINTS = [pz.Angle("q1"), pz.Position("q2")]
SYSTEMS = {
    "velocities": DOUBLE_PENDULUM,
    "momenta": pz.System([*JOINTS, pz.Momentum("w1", of="q1"), pz.Momentum("w2", of="q2")], INPUT),
    "scalars": pz.System([*map(pz.Scalar, ("q1", "q2", "w1", "w2"))], INPUT),
    "mixed": pz.System(
        [pz.Angle("q1"), pz.Scalar("q2"), pz.Velocity("w1", of="q1"), pz.Angle("w2")], INPUT
    ),
}
TRUE_ENERGY = (
    "(3 + 2*cos(q2))*w1^2/2 + (1 + cos(q2))*w1*w2 + w2^2/2 - 9.81*(2*cos(q1) + cos(q1 + q2))"
)
seeds = st.integers(0, 2**31)


@cache
def runs(kind):
    return simulate(SYSTEMS[kind], double_pendulum, runs=2, rows=60)


def states(seed, count=32):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 4)))


def unforced(model, x, dt):
    return model.advance(model.initial(x), 0 * x[:, :1], torch.full_like(x[:, 0], dt)).x


@pytest.mark.parametrize("friction", [False, True])
@settings(max_examples=10)
@given(seed=seeds)
def test_lnn_never_gains_energy_and_keeps_it_without_friction(friction, seed):
    model = scrambled("lnn", runs("velocities"), 1.0, seed, friction=friction)
    model.scales.rate[2] *= (
        1000  # joints of very different pace must not upset the coupled friction
    )
    if friction:
        model.friction.roots.data[1:] = 0
    x = states(seed).requires_grad_()
    slope = torch.autograd.grad(model.energy(x).sum(), x)[0]
    power = (slope * model.derivative(x, 0 * x[:, :1])).sum(1)
    assert (power < 0).all() if friction else power.abs().max() < 1e-8


@pytest.mark.parametrize("integrator", ["gauss", "semi-implicit"])
@pytest.mark.parametrize("kind", ["velocities", "momenta"])
@settings(max_examples=3)
@given(seed=seeds)
def test_the_step_of_hnn_is_symplectic(kind, integrator, seed):
    model = scrambled("hnn", runs(kind), 0.2, seed, integrator=integrator)
    energy, form = model.hamiltonian, torch.zeros(4, 4, dtype=torch.float64)
    form[:2, 2:] = torch.diag(1 / energy.speed)
    form = form - form.T
    z, h = states(seed, 1), 1e-5 * torch.eye(4, dtype=torch.float64)
    with torch.no_grad():
        ends = energy.canonical(unforced(model, energy.physical(torch.cat([z + h, z - h])), 0.01))
    slope = (ends[:4] - ends[4:]).T / 2e-5
    assert (slope - torch.eye(4)).abs().max() > 1e-3
    assert (slope.T @ form @ slope - form).abs().max() < 1e-8


@pytest.mark.parametrize("kind", SYSTEMS)
def test_the_written_gradient_of_h_is_the_true_one(kind):
    energy = scrambled("phnn", runs(kind), 0.5).hamiltonian
    z = states(0).requires_grad_()
    value, gradient = energy(z)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), z)[0])


@pytest.mark.parametrize("kind", SYSTEMS)
@settings(max_examples=5)
@given(seed=seeds, size=st.sampled_from([0.1, 1.0]), dt=st.sampled_from([1e-3, 0.02, 0.3]))
@torch.no_grad()
def test_no_unforced_step_of_phnn_gains_energy(kind, seed, size, dt):
    model, x = scrambled("phnn", runs(kind), size, seed), states(seed)
    before, after = model.energy(x), model.energy(unforced(model, x, dt))
    assert (after <= before + 1e-11 * (model.hamiltonian.unit + before.abs())).all()


@pytest.mark.parametrize("kind", SYSTEMS)
@torch.no_grad()
def test_the_step_of_phnn_follows_its_flow_to_second_order(kind):
    model, x, errors = scrambled("phnn", runs(kind)), states(1), []
    energy, u = model.hamiltonian, x[:, :1]
    for dt in (0.004, 0.002):
        h = torch.full_like(u, dt)
        exact = rk4(model.field, energy.canonical(x), u, h)
        reached = model.advance(model.initial(x), u, h[:, 0]).x
        errors.append(float((reached - energy.physical(exact)).norm()))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(3, abs=0.3)


def test_with_the_energy_given_only_losses_and_inputs_are_learned(tmp_path):
    model = quickly("phnn", runs("velocities"), energy=TRUE_ENERGY)
    assert not list(model.hamiltonian.parameters())
    assert model.energy(torch.zeros(1, 4).double()).item() == pytest.approx(-3 * 9.81)
    model.save(tmp_path)
    unseen = simulate(DOUBLE_PENDULUM, double_pendulum, rows=50, seed=1, reach=1)
    assert free_run_error(pz.load(tmp_path), unseen) < 0.03


def test_a_given_energy_may_be_a_function_and_works_in_inference_mode():
    def energy(x):
        return x[..., 1] ** 2 / 2 - 9.81 * x[..., 0].cos()

    models = [scrambled("phnn", energy=given) for given in (energy, "w^2/2 - 9.81*cos(q)")]
    with torch.inference_mode():
        torch.testing.assert_close(*(unforced(model, states(0)[:, :2], 0.02) for model in models))


@pytest.mark.parametrize("energy", ["w^4 - cos(q)", "-w^2", "cos(q)", "w^2 + log(q)", "w^2 + u"])
def test_an_energy_that_is_not_mechanical_is_refused(energy):
    with pytest.raises(pz.PhyszooError):
        scrambled("phnn", energy=energy)


def test_hnn_keeps_the_true_energy_for_1000_seconds():
    model = pz.fit("hnn", simulate(PENDULUM, partial(pendulum, damping=0), noise=0.01))
    q, w = model.predict(0.02 * np.arange(50_001), [[1.2, 0.0]], np.zeros(50_001)).T
    energy = w**2 / 2 + 9.81 * (1 - np.cos(q))
    assert np.abs(energy / energy[0] - 1).max() < 0.01


def test_velocities_and_momenta_are_not_confused():
    with pytest.raises(pz.PhyszooError, match="use hnn"):
        build("lnn", SYSTEMS["momenta"])
    with pytest.raises(pz.PhyszooError, match="not some of each"):
        build("hnn", pz.System([*JOINTS, pz.Velocity("v", of="q1"), pz.Momentum("p", of="q2")]))


@pytest.mark.parametrize("name", ["lnn", "phnn"])
def test_gravity_is_learned_from_small_swings_and_holds_on_large_ones(name):
    def gentle(x, u):
        return pendulum(x, 0.3 * u)

    model = quickly(name, simulate(PENDULUM, gentle, runs=1, rows=300, reach=0.02))
    assert free_run_error(model, simulate(PENDULUM, gentle, rows=50, seed=1, reach=2)) < 0.01


def test_lnn_carries_a_hands_distance_from_a_target_that_it_has_not_seen():
    system = pz.System([*PENDULUM.state, pz.Scalar("gap")], PENDULUM.inputs)

    def field(x, u):
        return np.column_stack([pendulum(x[:, :2], u), -np.cos(x[:, 0]) * x[:, 1]])

    model = quickly("lnn", simulate(system, field, rows=100))
    assert free_run_error(model, simulate(system, field, rows=50, seed=1, reach=3)) < 1e-3
