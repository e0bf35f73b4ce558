import numpy as np
import pytest
from scipy.linalg import expm

import physzoo as pz
from physzoo.data.inpainting import inpaint

NODES, T = np.arange(9), 0.1 * np.arange(16)
EDGES, PLACES = np.c_[NODES, (NODES + 1) % 9], np.c_[np.cos(0.698 * NODES), np.sin(0.698 * NODES)]


def on_a_ring(strengths, count=12):
    links, random = np.zeros((9, 9)), np.random.default_rng(1)
    links[tuple(EDGES.T)] = strengths
    links += links.T
    flow = np.stack([expm((links - np.diag(links.sum(1))) * t) for t in T])
    return [4 + (flow @ random.standard_normal(9))[..., None] for _ in range(count)]


def fitted(runs):
    system = pz.System([pz.Scalar("T")], domain=pz.Graph(EDGES, PLACES))
    return pz.fit("pde", pz.Trajectories(system, [T] * len(runs), runs))


@pytest.mark.parametrize("periodic", [True, False])
def test_a_hole_in_a_smooth_field_is_filled(periodic):
    a, b = np.meshgrid(*(2 * np.pi * np.arange(n) / n for n in (20, 24)), indexing="ij")
    whole = np.stack([5 + np.sin(a + k) * np.cos(b) for k in range(3)])[..., None]
    holed = whole.copy()
    holed[:, 4:6, 7:9] = holed[:, 0, 0] = np.nan
    inpaint(pz.Grid((20, 24), (1, 1), periodic), holed)
    assert holed == pytest.approx(whole, abs=0.01)


@pytest.mark.filterwarnings("ignore:Beyond the noise")  # the node's first value is unknown
def test_a_node_that_was_never_measured_does_not_change_the_model():
    *runs, unseen = on_a_ring(1.0)
    model = fitted([np.where((NODES == 3)[:, None], np.nan, x) for x in runs])
    assert model.predict(T, unseen[:1]) == pytest.approx(unseen, abs=0.01)


def test_a_dead_point_does_not_change_the_equation():
    z, k = np.arange(32) / 32, 2 * np.pi * np.arange(1, 4)[:, None, None]
    waves = [
        np.sum(np.exp(-0.01 * k**2 * T[:, None]) * np.sin(k * z + phases[:, None, None]), 0)
        for phases in np.random.default_rng(0).uniform(0, 6, (4, 3))
    ]
    runs = [np.where(np.arange(32) == 5, np.nan, 3 + wave) for wave in waves]
    system = pz.System([pz.Scalar("u")], domain=pz.Grid(32, 1))
    found = pz.discover(pz.Trajectories(system, [T] * 4, runs))
    ((term, value),) = found.equations["u"].as_coefficients_dict().items()
    assert str(term) == "u_xx" and value == pytest.approx(0.01, rel=0.01)


def test_how_a_graph_is_written_down_does_not_matter():
    runs = on_a_ring(np.geomspace(0.2, 3, 9), 16)
    model, order = fitted(runs), np.random.default_rng(0).permutation(9)
    expected = model.predict(T, runs[0][:1])
    assert len(model.responses) and expected == pytest.approx(runs[0], abs=0.01)
    twice = pz.Graph(np.r_[EDGES[::-1, ::-1], EDGES], PLACES)
    assert model.on(twice).predict(T, runs[0][:1]) == pytest.approx(expected)
    renumbered = model.on(pz.Graph(np.argsort(order)[EDGES], PLACES[order]))
    assert renumbered.predict(T, runs[0][:1, order]) == pytest.approx(expected[:, order], abs=1e-6)
    with pytest.warns(pz.FitWarning, match="left behind"):
        model.on(pz.Graph(EDGES[1:], PLACES))
