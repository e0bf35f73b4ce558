"""A stop's impulse through a learned mass matrix, against the exact impact law."""

import warnings
from functools import cache

import numpy as np
import pytest
import torch
from rigs import CARTPOLE, cartpole, simulate

import physzoo as pz
from physzoo.constraints import Plane
from physzoo.io import storage
from physzoo.models.table import build
from zoo import quickly

pytestmark = pytest.mark.filterwarnings("ignore:Many mass matrices")
RAIL, HIT = {"s": (None, 0.2)}, np.array([0.2, 0.6, 1.0, -0.5])
ENERGY = "0.65*v**2 + 0.18*cos(q)*v*w + 0.054*w**2 - 1.7658*cos(q)"
PAIR = pz.System(
    [pz.Position("a"), pz.Position("b"), pz.Velocity("va", of="a"), pz.Velocity("vb", of="b")],
    [pz.Input("u")],
)


def mass(x):
    return np.array([[1.3, 0.18 * np.cos(x[1])], [0.18 * np.cos(x[1]), 0.108]])


def after_impact(x, normal=(-1, 0), restitution=0.0):
    response = np.linalg.solve(mass(x), normal)
    return x[2:] - (1 + restitution) * response * (x[2:] @ normal) / (response @ normal)


def stopped(model, x=HIT):
    return model.project(x[None]).x[0, 2:].detach().numpy()


@cache
def fitted(family, drag=0.0, drive=1.0):
    def field(x, u):
        return cartpole(x, drive * u + (0.5 - drag) * x[:, 2:3])

    return pz.fit(family, simulate(CARTPOLE, field, rows=80), holdout=0)


def sprung(drive):
    def field(x, u):
        force = x[:, :2] @ [[-14, 6], [6, -9]] - 0.2 * x[:, 2:] + u * drive
        return np.hstack([x[:, 2:], force / [1, 2]])

    return quickly("lnn", simulate(PAIR, field, rows=80))


@pytest.mark.parametrize(("family", "drag"), [("lnn", 0.5), ("lnn", 0), ("hnn", 0), ("phnn", 0.5)])
def test_a_learned_cart_throws_its_pole_by_the_impact_law(family, drag):
    model = pz.Projected(fitted(family, drag), limits=RAIL)
    assert stopped(model) == pytest.approx(after_impact(HIT), abs=0.02)


def test_wrappers_and_ensembles_pass_the_impulse_on():
    members = [fitted("lnn", 0.5), pz.Filtered(fitted("phnn", 0.5))]
    for inner in (pz.Ensemble(members), pz.Filtered(members[0])):
        assert stopped(pz.Projected(inner, limits=RAIL)) == pytest.approx(
            after_impact(HIT), abs=0.02
        )


@pytest.mark.parametrize(("normal", "restitution"), [((-1, 0), 0), ((-1, 0), 0.7), ((-2, -1), 0.3)])
def test_a_contact_is_a_stop_too(normal, restitution):
    wall = Plane(["s", "q"], normal, HIT[:2] @ normal + 1e-9, restitution=restitution)
    model = pz.Projected(fitted("lnn", 0.5), wall)
    assert stopped(model) == pytest.approx(after_impact(HIT, normal, restitution), abs=0.02)


def test_friction_on_a_point_mass_is_as_without_coupling():
    point = build("phnn", PAIR, energy="va**2 + vb**2 + 9*b")
    point.adapt(simulate(PAIR, lambda x, u: np.cos(x), rows=5))
    floor, x = Plane(["a", "b"], [0, 1], friction=0.3), np.array([0, -0.01, 2, -1])
    ends = [
        pz.Projected(point, floor, coupled=c).project(x[None]).x.detach() for c in (True, False)
    ]
    assert torch.allclose(*ends) and ends[0][0, 2] == pytest.approx(1.7)


@pytest.mark.filterwarnings("error")
def test_a_given_energy_fixes_the_impulse_with_velocities_or_momenta():
    data = simulate(CARTPOLE, cartpole, rows=5)
    model = build("phnn", CARTPOLE, energy=ENERGY)
    model.adapt(data)
    assert stopped(pz.Projected(model, limits=RAIL)) == pytest.approx(after_impact(HIT))

    momenta = [pz.Momentum("p", of="s"), pz.Momentum("r", of="q")]
    system = pz.System([*CARTPOLE.state[:2], *momenta], CARTPOLE.inputs)
    energy = "(0.108*p**2 - 0.36*cos(q)*p*r + 1.3*r**2) / (0.2808 - 0.0648*cos(q)**2)"
    model = build("phnn", system, energy=energy)
    model.adapt(pz.Trajectories(system, data.t, data.x, data.u))
    after = stopped(pz.Projected(model, limits=RAIL), np.r_[HIT[:2], mass(HIT) @ HIT[2:]])
    assert after == pytest.approx(mass(HIT) @ after_impact(HIT))


def test_an_input_shows_that_masses_on_springs_share_no_impulse():
    with pytest.warns(pz.FitWarning, match="'u' pushes only 'a'"):
        model = pz.Projected(sprung([1, 0]), limits={"a": (None, 0.2)})
    assert stopped(model) == pytest.approx([0, HIT[3]], abs=0.03)


def test_an_impulse_that_no_data_fix_is_named():
    with pytest.warns(pz.FitWarning, match="stop of 'a'.*None is passed on"):
        model = pz.Projected(sprung([0, 0]), limits={"a": (None, 0.2)})
    assert stopped(model) == pytest.approx([0, HIT[3]])
    with pytest.warns(pz.FitWarning, match="stop of 's'"):
        pz.Projected(fitted("lnn", 0, 0), limits=RAIL)
    with warnings.catch_warnings(action="error"):
        pz.Projected(fitted("lnn", 0.5), limits=RAIL)


def test_a_model_that_is_wrapped_before_its_fit_learns_its_impulse():
    model = pz.Projected(build("lnn", CARTPOLE), limits=RAIL)
    model = pz.fit(model, simulate(CARTPOLE, cartpole, rows=80), holdout=0)
    assert stopped(model) == pytest.approx(after_impact(HIT), abs=0.02)


@pytest.mark.parametrize("stop", [{"limits": RAIL}, {"constraints": Plane(["s"], [-1], -0.2)}])
def test_the_compiled_run_and_the_reloaded_one_are_torchs(stop, tmp_path):
    model, start = pz.Projected(fitted("lnn", 0), **stop), [[0.1, 0, 1, 0]]
    model.save(tmp_path)
    x = pz.load(tmp_path).predict(0.02 * np.arange(60), start, np.zeros(60))
    state = model.initial(model.tensor(start))
    for _ in range(59):
        state = model.step(state, model.tensor([[0.0]]), 0.02)
    assert np.abs(x[:, 3]).max() > 1 and state.x[0].tolist() == pytest.approx(x[-1], abs=1e-6)


def test_a_model_from_before_learned_impulses_keeps_its_stops(tmp_path):
    old = pz.Projected(fitted("lnn", 0), limits=RAIL, coupled=False)
    old.options["coupled"] = True
    del old.options["revision"]
    storage.save(tmp_path, old.config(), old.state_dict())
    assert stopped(pz.load(tmp_path)) == pytest.approx([0, HIT[3]])


def test_rounding_does_not_decide_which_joint_an_input_pushes():
    from physzoo.constraints.inertia import identified

    model = pz.load("cartpole-lnn")
    for _ in range(30):
        model.scales.center[1] += 0.01
        assert "pushes only 'cart'" in identified(model, [0]).doubt
