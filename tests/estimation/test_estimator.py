import numpy as np
import pytest
from declared_plants import DT, JOINT, TORQUE, TUMBLING, pendulum, runs, spin, swing, tumbling_body

import physzoo as pz

SYSTEM = pz.System(JOINT, TORQUE)
NOISE = 0.02


@pytest.fixture(scope="module")
def model():
    return pz.fit(
        "lnn", runs(SYSTEM, pendulum, swing, np.random.default_rng(0), 4, 150, noise=NOISE)
    )


@pytest.fixture(scope="module")
def run():
    """Noisy angles alone, with every fifth one lost."""
    random = np.random.default_rng(1)
    t, x, u = runs(SYSTEM, pendulum, swing, random, 1, 300)[0]
    rows = np.c_[x[:, 0] + NOISE * random.standard_normal(len(x)), np.nan * x[:, 1]]
    rows[4::5] = np.nan
    return t, x, u, rows


def filtered(estimator, rows, u):
    found = [estimator(row, u[k - 1] if k else None) for k, row in enumerate(rows)]
    return map(np.array, zip(*found))


def test_it_finds_what_is_not_measured_within_its_covariance(model, run):
    _, x, u, rows = run
    found, covariances = filtered(pz.Estimator(model, DT), rows, u)
    errors, deviations = (found - x)[50:], np.sqrt(covariances[50:, [0, 1], [0, 1]])
    assert (np.sqrt(np.mean(errors**2, 0)) < [NOISE / 2, 0.04]).all()
    assert np.mean(np.abs(errors) < 2 * deviations) > 0.85
    assert (deviations.mean(0) < [NOISE, 0.15]).all()


def test_smoothing_beats_filtering(model, run):
    t, x, u, rows = run
    estimator = pz.Estimator(model, DT)
    found, _ = filtered(estimator, rows, u)
    assert np.std(estimator.smooth(t, rows, u) - x) < 0.5 * np.std(found - x)


def test_it_follows_a_load_that_the_model_does_not_know(model):
    def loaded(t, x, u):
        return np.add(pendulum(t, x, u), [0, 1])

    _, x, u = runs(SYSTEM, loaded, swing, np.random.default_rng(2), 1, 300)[0]
    found, _ = filtered(pz.Estimator(model, DT), x * [1, np.nan], u)
    assert np.abs(found - x)[150:, 1].max() < 0.1


def test_reset_forgets_the_rows(model, run):
    *_, u, rows = run
    estimator = pz.Estimator(model)
    first, _ = filtered(estimator, rows[:30], u)
    estimator.reset()
    np.testing.assert_array_equal(next(filtered(estimator, rows[:30], u)), first)


def test_an_angular_velocity_is_found_from_attitudes_of_either_sign():
    known = {
        "w_x": "torque_x - w_y*w_z",
        "w_y": "torque_y/2 + w_x*w_z",
        "w_z": "(torque_z - w_x*w_y)/3",
    }
    random = np.random.default_rng(3)
    data = runs(TUMBLING, tumbling_body, spin, random, 2, 50)
    body = pz.fit("ude", data, known=known, learned=[])
    _, x, u = runs(TUMBLING, tumbling_body, spin, random, 1, 100)[0]
    rows = np.c_[x[:, :4] * random.choice([-1, 1], (100, 1)), np.nan * x[:, 4:]]
    found, covariances = filtered(pz.Estimator(body, DT), rows, u)
    assert covariances.shape == (100, 6, 6)
    np.testing.assert_allclose(np.linalg.norm(found[:, :4], axis=1), 1)
    np.testing.assert_allclose(found[20:, 4:], x[20:, 4:], atol=0.01)


@pytest.mark.parametrize("format", ["c", "casadi"])
def test_it_is_exported(model, tmp_path, format):
    exported = pz.export(pz.Estimator(model, DT), tmp_path, format)
    assert exported.error is None or exported.error < 1e-5
    assert any(
        "estimate" in path.name or b"_estimate(" in path.read_bytes() for path in exported.files
    )


@pytest.mark.parametrize(
    ("row", "action", "message"),
    [([1.0], None, "shaped"), ([np.inf, 0], None, "shaped"), ([0, 0], [np.nan], "last_action")],
)
def test_a_bad_call_is_refused(model, row, action, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.Estimator(model, DT)(row, action)
