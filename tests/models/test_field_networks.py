"""Networks on grids, graphs and particles, where no equation is in the library."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from unknown_fields import PLANE, discs, error, excitable, power_network, runs_of, shock

import physzoo as pz
from physzoo.data.simulated_fields import random_fields
from physzoo.data.windows import Windows
from physzoo.models.fields.rollout_loss import started
from physzoo.models.table import build
from physzoo.runtime import seeded

SMALL = {"path": False, "width": 12, "depth": 2}


@torch.no_grad()
def scrambled(family, system, **facts):
    with seeded(0):
        model = build(family, system, path=False, width=6, depth=1)
        model.add_network()
        model.facts.update(step=1.0, history=8, noisy=False, **facts)
        for parameter in model.network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def stepped(model, x):
    return model.predict([0, 1], x[None])[1]


def still(data, past=1):
    x = np.stack(data.x)
    return np.linalg.norm(x[:, past:] - x[:, past - 1 : past]) / np.linalg.norm(x[:, past:])


def test_a_shock_with_an_inflow_needs_no_history():
    model, test = pz.fit("fno", shock(12, 0, 18, 24), updates=400, **SMALL), shock(3, 1, 18, 24)
    assert model.memory == 0 and error(model, test) < 0.1 * still(test)


def test_a_history_stands_in_for_a_hidden_field(tmp_path):
    data, test = excitable(24, 0, 17, 32), excitable(3, 1, 17, 32)
    model = pz.fit("fno", data, updates=800, **SMALL)
    assert model.memory and error(model, test, 4) < 0.4 * still(test, 4) < error(model, test, 1)
    model.save(tmp_path)
    assert error(pz.load(tmp_path), test, 4) == error(model, test, 4)


@pytest.mark.parametrize("rows", [1, 2, 5, 9])
@torch.no_grad()
def test_training_starts_from_the_history_that_a_prediction_has(rows):
    data = excitable(1, 0, 12, 8)
    model = scrambled("fno", data.system, uses=["history"])
    model.adapt(data)
    x = model.tensor(data.x[0])
    state = model.initial(x[:1])
    for row in x[1:rows]:
        state = model.observe(model.step(state, x.new_zeros(1, 0), 0.4), row[None])
    assert torch.allclose(
        started(model, Windows(data), np.array([rows - 1]), 8).hidden, state.hidden
    )


def test_a_map_a_mask_and_one_periodic_axis():
    """A dye is carried along a channel at the speed of a map, around an island."""
    mask = np.zeros((10, 8), bool)
    mask[4:6, 3:5] = True

    def flow(seed, runs):
        speed = 0.3 + 0.12 * random_fields(1, (10, 8), seed, 2)[0].clip(-2, 2)
        x = [(1 + 0.3 * random_fields(runs, (10, 8), seed + 9, 2)) * ~mask]
        for _ in range(8):
            flux = speed * x[-1] * ~np.roll(mask, -1, 0)
            x.append(x[-1] + np.roll(flux, 1, 1) - flux)
        grid = pz.Grid((10, 8), (10, 7), (True, False), maps={"speed": speed}, mask=mask)
        return runs_of(
            pz.System([pz.Scalar("dye")], domain=grid), 1, np.where(mask, -999, np.stack(x, 1))
        )

    model, test = (
        pz.fit("fno", [flow(seed, 4) for seed in range(6)], updates=500, **SMALL),
        flow(7, 2),
    )
    moved = model.on(test.system.domain)
    x = moved.predict(test.t[0], test.x[0][:1])
    assert np.array_equal(np.isnan(x[-1, ..., 0]), mask) and np.ptp(np.nansum(x, (1, 2))) < 1e-4
    assert error(moved, test) < 0.3 * still(test.filled())
    with pytest.raises(pz.PhyszooError, match="reads the attributes"):
        model.on(replace(test.system.domain, maps={}))


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_a_shift_along_a_periodic_axis_does_not_matter(seed):
    system = pz.System([pz.Scalar("u")], domain=pz.Grid((7, 6), (1, 2), (True, False)))
    model, x = (
        scrambled("fno", system, uses=["far"]),
        np.random.default_rng(seed).normal(size=(7, 6, 1)),
    )
    after = stepped(model, x)
    assert stepped(model, np.roll(x, 3, 0)) == pytest.approx(np.roll(after, 3, 0), abs=1e-4)
    assert np.abs(stepped(model, np.roll(x, 3, 1)) - np.roll(after, 3, 1)).max() > 0.01


@cache
def grid_of_machines():
    return pz.fit("gnn", power_network(12, 0, 21, 6), updates=300, **SMALL)


def test_unequal_lines_are_learned_and_follow_a_renumbering(tmp_path):
    test, order = power_network(2, 1, 21, 6), np.array([3, 0, 5, 1, 4, 2])
    grid_of_machines().save(tmp_path)
    model, graph = pz.load(tmp_path), test.system.domain
    assert error(model, test) < 0.05
    moved = model.on(pz.Graph(np.argsort(order)[graph.edges][::-1], graph.positions[order]))
    t, x, _ = test[0]
    assert moved.predict(t, x[:1, order]) == pytest.approx(
        model.predict(t, x[:1])[:, order], abs=1e-4
    )
    with pytest.warns(pz.FitWarning, match="left behind"):
        model.on(power_network(1, 0, 3, 7).system.domain)


def test_attributes_carry_over_to_another_network():
    networks = [power_network(2, n, 11, 10, declared=True, network=n) for n in range(13)]
    model, test = pz.fit("gnn", networks[1:], updates=400, **SMALL), networks[0]
    assert error(model.on(test.system.domain), test) < 0.12 * still(test)


@cache
def particles():
    return pz.fit("auto", discs(10, 0, 21, 4), updates=200, width=12)


def test_a_force_carries_over_to_many_particles(tmp_path):
    particles().save(tmp_path / "model")
    model, test = pz.load(tmp_path / "model"), discs(1, 1, 11, 64)
    assert model.family == "gnn" and error(model.on(test.system.domain), test) < 0.05 * still(test)
    pz.report(model, discs(2, 1, 21, 4), tmp_path / "report.html")


def test_an_outer_field_and_a_periodic_box():
    for settings_ in ({"trap": 3.0}, {"box": 2.4}):
        data, test = (discs(runs, runs, 21, 4, **settings_) for runs in (10, 2))
        assert error(pz.fit("gnn", data, updates=400, width=12), test) < 0.05 * still(test)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([5, 60]))
def test_particles_have_the_symmetries_of_space(seed, count):
    random = np.random.default_rng(seed)
    model = scrambled("gnn", pz.System(PLANE, domain=pz.Particles(count)), uses=["motion"])
    x, order = random.normal(size=(count, 4)), random.permutation(count)
    turn, shift = np.kron(np.eye(2), np.linalg.qr(random.normal(size=(2, 2)))[0]), [3, -7, 0, 0]
    after = stepped(model, x)
    assert stepped(model, x[order] @ turn + shift) == pytest.approx(
        after[order] @ turn + shift, abs=1e-3
    )
    assert np.abs(after - x)[:, 2:].max() > 1e-3


def test_auto_ranks_terms_networks_and_baselines():
    ranking = pz.fit("auto", shock(6, 0, 12, 16), updates=40, width=4, depth=1).facts["ranking"]
    names = {"pde", "pde(linear=True)", "fno(network=auto)", "fno(path=False)", "persistence"}
    assert {row["model"] for row in ranking} == names


def test_auto_says_so_where_nothing_beats_the_last_frame():
    steps = np.random.default_rng(0).normal(size=(6, 12, 16))
    walks = runs_of(
        pz.System([pz.Scalar("u")], domain=pz.Grid(16, 1)), 1, 50 * steps[:, :1] + steps.cumsum(1)
    )
    model = pz.fit("auto", walks, updates=30, width=4, depth=1)
    test = runs_of(walks.system, 1, 50 * steps[:, -1:] + steps.cumsum(1)[::-1])
    assert error(model, test) < 1.05 * still(test)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pz.Grid((4, 4), (1, 1), (True, False, True)), "one for each of 2 axes"),
        (lambda: pz.Grid(4, 1, maps={"depth": [1, 2, 3]}), r"map 'depth' must be .* \(4,\)"),
        (lambda: pz.Grid(4, 1, mask=[0, 1, 0, 0]), "mask must be flags"),
        (lambda: pz.Graph([(0, 2)], [[0], [1]]), "nodes 0 to 1"),
        (lambda: pz.Graph([(0, 1)], [[0], [1]], edge_attributes={"k": [np.nan]}), "attribute 'k'"),
        (lambda: pz.Particles(1), "2 or more"),
        (lambda: pz.System([pz.Scalar("a")], domain=pz.Particles(3)), "Position"),
        (lambda: pz.System(PLANE, domain=pz.Particles(3, box=(1,))), "as many sides"),
        (lambda: build("gnn", pz.System(PLANE[:3], domain=pz.Particles(3))), "each or for none"),
    ],
)
def test_a_faulty_domain_is_named(make, message):
    with pytest.raises(pz.PhyszooError, match=message):
        make()


@pytest.mark.parametrize("name", ["fno", "gnn", "operator"])
def test_networks_that_version_0_2_saved_give_its_results(name, tmp_path):
    path = Path(__file__).parent / "format1" / name
    stored, load = (
        json.loads(path.with_suffix(".json").read_text()),
        pz.load_operator if name == "operator" else pz.load,
    )
    model = load(path)
    (model if name == "operator" else model.on(model.system.domain)).save(tmp_path)
    assert load(tmp_path).predict(*stored["given"]) == pytest.approx(
        np.array(stored["result"]), abs=1e-5
    )
