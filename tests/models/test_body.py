"""The family `body`, and the memory of its errors."""

import warnings

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import physzoo as pz
from physzoo.models.table import build

DT, LAG = 0.02, 0.06
STATE = [*map(pz.Position, "xyz"), pz.Quaternion("o")]
STATE += [*(pz.Velocity(f"v{a}", of=a) for a in "xyz"), pz.AngularVelocity("w", of="o")]
DRONE = pz.System(STATE, [pz.Input(f"u{i}") for i in range(4)])
MIXER = np.array([[1, -1, -1, 1], [1, 1, -1, -1], [0.3, -0.3, 0.3, -0.3]])


def flown(seed, runs=5, rows=150, gusts=0.0, heading=0.0):
    """A quadrotor with lagging motors and drag, which a controller keeps about level."""
    random, found = np.random.default_rng(seed), []
    for _ in range(runs):
        p, v, w, gust, motors = *np.zeros((4, 3)), np.zeros(4)
        turn, xs, us = Rotation.from_rotvec([0, 0, heading]), [], []
        for dither in random.uniform(-0.5, 0.5, (rows // 3, 4)).repeat(3, 0):
            tilt = np.cross([0, 0, 1], turn.inv().apply([0, 0, 1.0]))
            u = dither + MIXER.T @ (0.3 * tilt - 0.08 * w)
            xs.append(np.r_[p, turn.as_quat(scalar_first=True), v, w])
            us.append(u)
            gust = 0.97 * gust + gusts * random.normal(size=3)
            for _ in range(4):
                h, before = DT / 4, motors
                motors = u + (motors - u) * np.exp(-h / LAG)
                mean = (before + motors) / 2
                spin = h * (10 * MIXER @ mean - 0.3 * w)
                middle = turn * Rotation.from_rotvec(h / 2 * w)
                push = h * (
                    middle.apply([0, 0, 9.81 + 2 * mean.sum()]) - [0, 0, 9.81] - 0.3 * v + gust
                )
                p, turn = p + h * (v + push / 2), turn * Rotation.from_rotvec(h * (w + spin / 2))
                v, w = v + push, w + spin
        found.append((DT * np.arange(rows), np.array(xs), np.array(us)))
    return pz.Trajectories(DRONE, *map(list, zip(*found)))


def fitted(family, data, **options):
    with warnings.catch_warnings(action="ignore"):
        return pz.fit(family, data, **options)


def miss(model, data):
    with warnings.catch_warnings(action="ignore"):
        ends = [model.predict(t[:100], x[:80], u[:100])[-1] - x[99] for t, x, u in data]
    return np.abs(ends)[:, :3].mean()


def test_it_finds_motor_lag_and_gravity_and_holds_at_another_heading():
    model = fitted("body", flown(0), memory=False)
    assert model.motor_lags.tolist() == pytest.approx([LAG] * 4, rel=0.05)
    assert model.gravity.tolist() == pytest.approx([0, 0, -9.81], abs=0.1)
    assert miss(model, flown(1, 2, heading=2.5)) < 1e-3


def test_its_memory_follows_gusts_and_is_saved(tmp_path):
    model, unseen = fitted("body", flown(0, 8, 300, gusts=0.1), seconds=12), flown(1, 6, gusts=0.1)
    model.save(tmp_path)
    error = miss(model, unseen)
    assert model.lags and miss(pz.load(tmp_path), unseen) == error
    model.facts["lags"] = 0
    assert error < 0.7 * miss(model, unseen)


def test_another_system_is_refused():
    with pytest.raises(pz.PhyszooError, match="body needs three positions"):
        build("body", pz.System([STATE[3], STATE[-1]]))
