import numpy as np
import pytest

import physzoo as pz
from physzoo.data.simulated_fields import darcy, forced_pendulum
from physzoo.data.simulated_graphs import steady_heat


def error(predicted, outputs):
    return np.linalg.norm(np.concatenate(predicted) - np.concatenate(outputs)) / np.linalg.norm(
        np.concatenate(outputs)
    )


def test_a_forcing_gives_its_response_at_two_resolutions(tmp_path):
    operator = pz.fit_operator(*forced_pendulum(96, 32), width=12, depth=1, modes=8, updates=200)
    for points in (32, 63):
        inputs, outputs, _ = forced_pendulum(8, points, seed=1)
        assert error(operator.predict(inputs), outputs) < 0.25
    operator.save(tmp_path)
    assert np.array_equal(pz.load_operator(tmp_path).predict(inputs), operator.predict(inputs))
    with pytest.raises(pz.PhyszooError, match="only the shape"):
        operator.predict(inputs, pz.Grid((63,), (5.0,), False))
    with pytest.raises(pz.PhyszooError, match="describe a model"):
        pz.load(tmp_path)


def test_it_stops_once_it_has_converged():
    inputs, _, grid = forced_pendulum(40, 8)
    operator = pz.fit_operator(
        inputs,
        2 * inputs + np.random.default_rng(0).normal(size=inputs.shape),
        grid,
        width=4,
        depth=1,
    )
    assert operator.facts["updates"] < 1500 and operator.facts["held_out"] < 0.5


def test_loads_give_a_steady_field_on_a_finer_unseen_mesh():
    pairs = zip(*(steady_heat(60, seed) for seed in range(20)))
    operator = pz.fit_operator(*pairs, width=12, depth=1, updates=200)
    inputs, outputs, graphs = zip(*(steady_heat(240, seed) for seed in (50, 51)))
    assert error(operator.predict(inputs, graphs), outputs) < 0.25


def test_faulty_pairs_are_named():
    inputs, outputs, grid = darcy(4, 8)
    with pytest.raises(pz.PhyszooError, match="4 inputs and 3 outputs"):
        pz.fit_operator(inputs, outputs[:3], grid)
    outputs[2, 1, 1] = np.nan
    with pytest.raises(pz.PhyszooError, match="Sample 2 of outputs"):
        pz.fit_operator(inputs, outputs, grid)
