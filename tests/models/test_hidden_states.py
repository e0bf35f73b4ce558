"""nss, rssm and latent-hnn: the families that find a state from a history."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz
from physzoo.data.windows import Windows
from physzoo.models.table import build
from zoo import DT, quickly, runs, sample, scrambled

ANGLE_ONLY = pz.System([pz.Scalar("y")], PENDULUM.inputs)
SIDE = 10
CAMERA = pz.System([pz.Scalar("light")], domain=pz.Grid((SIDE, SIDE), (1.0, 1.0), periodic=False))
LABELLED = pz.System([*(pz.Scalar(f"pixel {i}") for i in range(SIDE**2)), pz.Position("q")])


def angles_only(**settings):
    data = simulate(PENDULUM, pendulum, dt=0.05, reach=0.8, **settings)
    return pz.Trajectories(ANGLE_ONLY, data.t, [x[:, :1] for x in data.x], data.u)


def error_after(model, data, past):
    misses = [model.predict(run.t, run.x[:past], run.u)[past:] - run.x[past:] for run in data]
    return np.sqrt(np.mean(np.square(misses))) / np.std(data.x, axis=(0, 1)).mean()


@pytest.mark.parametrize("continuous", [True, False])
def test_nss_finds_the_velocity_from_a_history_of_angles(continuous):
    model = quickly("nss", angles_only(rows=150), hidden=1, width=4, continuous=continuous)
    unseen = angles_only(rows=60, seed=1)
    assert error_after(model, unseen, 15) < min(0.05, error_after(model, unseen, 1) / 4)
    assert ("step_range" in model.facts) != continuous


def test_nss_keeps_a_hidden_state_only_where_the_joints_do_not_explain_themselves():
    def lagging(x, u):
        return np.column_stack([pendulum(x[:, :2], x[:, 2:]), 5 * (u[:, 0] - x[:, 2])])

    motor = simulate(pz.System([*PENDULUM.state, pz.Scalar("torque")], PENDULUM.inputs), lagging)
    joints = pz.Trajectories(PENDULUM, motor.t, [x[:, :2] for x in motor.x], motor.u)
    assert scrambled("nss", joints).memory > 0 and scrambled("nss", runs()).memory == 0


@torch.no_grad()
def test_rssm_samples_only_when_given_a_generator():
    model = scrambled("rssm")
    x, u = sample(model)

    def step(seed):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return model.step(model.initial(x), u, DT, generator).x

    assert torch.equal(step(None), step(None)) and torch.equal(step(1), step(1))
    assert not torch.equal(step(1), step(2)) and not torch.equal(step(1), step(None))


def test_rssm_names_its_losses_and_learns():
    data, unseen = runs(), simulate(PENDULUM, pendulum, rows=15, seed=1, reach=1)
    model = quickly("rssm", data, updates=60)
    losses = model.loss(Windows(data).cut(np.arange(8), 6).to(model.scales.center))
    assert set(losses) == {"prediction", "divergence"} and min(losses.values()) > 0
    assert free_run_error(model, unseen) < 0.7 * free_run_error(scrambled("rssm", size=0), unseen)


@cache
def swings(seed, count, rows):
    free = pz.System(PENDULUM.state)
    field = partial(pendulum, damping=0)
    data = simulate(free, lambda x, u: field(x, 0 * x), count, rows, 0.05, seed=seed, reach=1)
    return data.t, [x[:, 0] for x in data.x]


def frames(angles):
    across, down = np.meshgrid(np.linspace(-1.2, 1.2, SIDE), np.linspace(0, 1.3, SIDE))
    q = angles[:, None, None]
    return np.exp(-((across - np.sin(q)) ** 2 + (down - np.cos(q)) ** 2) / 0.15)


def test_latent_hnn_predicts_images_and_keeps_swinging():
    def filmed(*arguments):
        times, angles = swings(*arguments)
        return pz.Trajectories(CAMERA, times, [frames(q)[..., None] for q in angles])

    model, unseen = quickly("latent-hnn", filmed(0, 8, 60)), filmed(1, 2, 50)
    assert error_after(model, unseen, 10) < 0.25
    latents = torch.from_numpy(model.flow.predict(0.05 * np.arange(4000), [[1.0, 0.0]]))
    with torch.no_grad():
        energy, rest = model.flow.energy(latents), model.flow.energy(0 * latents[:1])
    assert (energy - energy[0]).abs().max() < 0.01 * (energy[0] - rest).abs()


def test_a_limit_on_the_readout_of_latent_hnn_moves_the_picture_too():
    times, angles = swings(0, 8, 60)
    rows = [np.column_stack([frames(q).reshape(len(q), -1), q]) for q in angles]
    model = quickly("latent-hnn", pz.Trajectories(LABELLED, times, rows), readout="q")
    widest = max(rows, key=lambda x: -x[0, -1])
    past = np.where(np.arange(SIDE**2 + 1) < SIDE**2, widest[:6], np.nan)
    free = model.predict(times[0][:30], past)
    held = pz.Projected(model, limits={"q": (None, 0.2)}).predict(times[0][:30], past)
    assert free[:, -1] == pytest.approx(widest[:30, -1], abs=0.2) and free[:, -1].max() > 0.6
    shown = model.decode(model.encode(model.tensor(held)))[:, -1]
    assert held[:, -1].max() <= 0.2 and shown.max() < 0.45


@pytest.mark.parametrize("options", [{"latents": 3}, {"latents": 6}, {"readout": ["z"]}])
def test_latents_that_cannot_be_are_refused(options):
    with pytest.raises(pz.PhyszooError):
        build("latent-hnn", PENDULUM, **options)
