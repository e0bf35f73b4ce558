"""`lnn` on many joints: its size, its mechanics on random weights, and a fit."""

import numpy as np
import pytest
import torch
from rigs import DOUBLE_PENDULUM, double_pendulum, free_run_error, simulate

import physzoo as pz
from physzoo.compile.kernel import Kernel
from physzoo.dynamics.stepper import Stepper
from physzoo.fitting.candidates import candidates
from physzoo.models.restoring import restore
from physzoo.models.table import build


def system(joints):
    """A cart, then hinges."""
    state = [pz.Position("q0"), *(pz.Angle(f"q{i}") for i in range(1, joints))]
    state += [pz.Velocity(f"v{i}", of=f"q{i}") for i in range(joints)]
    return pz.System(state, [pz.Input(f"u{i}") for i in range(joints)])


def weights(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_weights_grow_no_faster_than_the_square_of_the_joints():
    assert weights(build("lnn", system(20))) < 4 * weights(build("lnn", system(10)))
    assert weights(build("lnn", system(7))) < 400


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_has_a_positive_mass_and_keeps_its_periodic_energy(seed):
    torch.manual_seed(seed)
    model = build("lnn", system(6), friction=False)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.chain.absolute.data.fill_(seed % 2)
    model.scales.spread.uniform_(0.5, 2)
    x = torch.randn(16, 12, dtype=torch.float64, requires_grad=True)
    assert (torch.linalg.eigvalsh(model.inertia(x)) > 0).all()
    power = torch.autograd.grad(model.energy(x).sum(), x)[0] * model.derivative(x, 0 * x[:, :6])
    assert (power.sum(1).abs() < 1e-9 * power.abs().sum(1)).all()
    turned = x + 2 * np.pi * torch.eye(12, dtype=torch.float64)[3]
    assert torch.allclose(model.energy(turned), model.energy(x))


def test_a_step_of_ten_joints_compiles():
    assert isinstance(Stepper(build("lnn", system(10))).kernel, Kernel)


def test_a_config_without_a_structure_means_the_basis():
    model = build("lnn", system(5), structure="basis")
    config = model.config()
    del config["options"]["structure"]
    assert weights(restore(config, model.state_dict(), "here", {})) == weights(model)


def test_an_unknown_structure_is_refused():
    with pytest.raises(pz.PhyszooError, match="structure"):
        build("lnn", system(2), structure="tree")


def test_auto_leaves_out_phnn_on_many_joints():
    data = pz.Trajectories(system(5), [np.arange(9.0)], [np.ones((9, 10))], [np.ones((9, 5))])
    assert {entry.family for entry in candidates(data, None, {}, False)} & {"lnn", "phnn"} == {
        "lnn"
    }


def test_a_chain_learns_a_double_pendulum_and_is_saved_and_exported(tmp_path):
    data = simulate(DOUBLE_PENDULUM, double_pendulum, runs=6, rows=200)
    pz.fit("lnn", data, structure="chain").save(tmp_path / "model")
    model = pz.load(tmp_path / "model")
    new = simulate(DOUBLE_PENDULUM, double_pendulum, runs=2, rows=50, seed=1)
    assert free_run_error(model, new) < 0.01
    pz.export(model, tmp_path / "code", format="c")
    assert list((tmp_path / "code").glob("*.c"))
