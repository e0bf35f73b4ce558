from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import physzoo as pz
from physzoo.data.meshes import graph_of_cells
from physzoo.data.simulated_graphs import heat_mesh, irregular_mesh, runge_kutta, spring_chain
from physzoo.models.fields.graph_layout import Layout
from physzoo.models.table import build
from physzoo.runtime import seeded


def error(model, data):
    moved = model.on(data.system.domain)
    gaps = [moved.predict(run.t, run.x[:1], run.u) - run.x for run in data]
    return np.linalg.norm(gaps) / np.linalg.norm(data.x)


def mesh(seed, nodes=30):
    positions, triangles = irregular_mesh(nodes, seed)
    return graph_of_cells(positions, {"triangle": triangles})


@torch.no_grad()
def scrambled(graph, **options):
    with seeded(0):
        model = build("gnn", pz.System([pz.Scalar("a"), pz.Scalar("b")], domain=graph), **options)
        model.add_network()
        model.facts["step"] = 1.0
        model.weights += 1e-3 * torch.randn_like(model.weights) * model.allowed()
        for parameter in model.network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def stepped(model, x):
    state = model.initial(model.tensor(x[None]))
    return model.step(state, state.hidden, 1.0).x[0].numpy()


def test_a_chain_carries_over_to_a_longer_one():
    model = pz.fit("pde", spring_chain(4, runs=5, rows=41))
    assert error(model, spring_chain(9, runs=1, rows=41, seed=1)) < 0.02


def test_masses_at_their_true_places_in_a_plane_reload_exactly(tmp_path):
    graph, random = (
        pz.Graph([(0, 1), (1, 2), (2, 3)], [[0, 0], [1, 0], [2, 0], [3, 0]]),
        np.random.default_rng(0),
    )

    def rate(x):
        link = np.diff(x[..., :2], axis=1)
        pull = np.pad(
            20 * link * (1 - 1 / np.linalg.norm(link, axis=2, keepdims=True)),
            ((0, 0), (1, 1), (0, 0)),
        )
        return np.concatenate([x[..., 2:], np.diff(pull, axis=1)], 2)

    x = [np.c_[graph.positions, np.zeros((4, 2))] + random.normal(0, 0.15, (6, 4, 4))]
    for _ in range(30):
        x.append(runge_kutta(rate, x[-1], 0.04, 2))
    channels = [
        pz.Position("x"),
        pz.Position("y"),
        pz.Velocity("vx", of="x"),
        pz.Velocity("vy", of="y"),
    ]
    t, (*runs, test) = 0.04 * np.arange(31), np.stack(x, 1)
    data = pz.Trajectories(pz.System(channels, domain=graph), [t] * 5, runs)
    model = pz.fit("pde", data, conserve=["vx", "vy"])
    predicted = model.predict(t, test[:1])
    assert np.abs(predicted - test).max() < 0.01 and np.ptp(predicted[..., 2].sum(1)) < 1e-10
    model.save(tmp_path)
    assert np.array_equal(pz.load(tmp_path).predict(t, test[:1]), predicted)


def test_heat_from_two_meshes_carries_over_to_a_finer_one():
    meshes = [heat_mesh(120, 2, 13, seed=seed) for seed in (0, 1)]
    with pytest.raises(pz.PhyszooError, match="lead takes one"):
        pz.fit("pde", meshes, lead=True)
    model = pz.fit("pde", meshes)
    assert error(model, heat_mesh(480, 1, 13, seed=2)) < 0.04


def test_any_linear_coupling_is_learned_on_its_own_graph():
    graph, random = mesh(0, 12), np.random.default_rng(0)
    count = len(graph.positions)
    links = np.zeros((count, count))
    links[tuple(graph.edges.T)] = random.uniform(0, 0.1, len(graph.edges))
    step = np.eye(count) + links + links.T - np.diag(links.sum(0) + links.sum(1))
    powers = np.stack([np.linalg.matrix_power(step, n) for n in range(11)])
    x, system = (
        list(powers @ random.normal(size=(13, 1, count, 1))),
        pz.System([pz.Scalar("T")], domain=graph),
    )
    model = pz.fit("pde", pz.Trajectories(system, [np.arange(11.0)] * 12, x[:12]))
    assert np.abs(model.predict(np.arange(11.0), x[12][:1]) - x[12]).max() < 0.01


def test_a_conserved_total_holds_for_any_weights():
    graph = mesh(1)
    x = np.random.default_rng(0).normal(size=(*graph.sites, 2))
    change = stepped(scrambled(graph, conserve=["a"]), x) - x
    assert (
        abs(change[:, 0].sum())
        < 1e-10
        < 1e-3
        < min(np.abs(change[:, 0]).max(), abs(change[:, 1].sum()))
    )


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_order_of_nodes_and_the_origin_do_not_matter(seed):
    graph, random = mesh(seed), np.random.default_rng(seed)
    x, order = random.normal(size=(*graph.sites, 2)), random.permutation(*graph.sites)
    other = replace(
        graph, edges=np.argsort(order)[graph.edges], positions=graph.positions[order] + 7
    )
    expected = stepped(scrambled(graph), x)[order]
    assert stepped(scrambled(other), x[order]) == pytest.approx(expected, abs=1e-4)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_the_weights_of_a_mesh_have_no_flux_in_a_linear_field(seed):
    layout = Layout(mesh(seed))
    flux = layout.gather(layout.conductance * (layout.offsets @ [1.0, -2.0]))
    assert layout.is_mesh and np.abs(flux[layout.rim == 0]).max() < 1e-9


def test_auto_on_several_graphs_adds_no_network_to_terms_that_are_complete():
    chains = [spring_chain(masses, runs=4, rows=41) for masses in (3, 4)]
    model = pz.fit("auto", chains)
    assert model.family == "pde" and error(model, spring_chain(6, runs=1, rows=41, seed=1)) < 0.02


def test_auto_on_several_meshes_keeps_the_best_and_a_lone_network_warns_of_finer_ones():
    meshes, brief = [heat_mesh(60, 2, 9, seed=seed) for seed in (0, 1)], {"updates": 10, "width": 4}
    assert pz.fit("auto", meshes, **brief).family == "pde"
    with pytest.warns(pz.FitWarning, match="edges of this mesh differ"):
        pz.fit("gnn", meshes, path=False, **brief).on(mesh(2, 240))


def test_a_grid_has_no_messages_to_conserve_by():
    with pytest.raises(pz.PhyszooError, match="Projected"):
        build("pde", pz.System([pz.Scalar("a")], domain=pz.Grid(8, 1)), conserve="a")
