import numpy as np
import pytest

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.rl.episodes import RandomPolicy, run_episode


def described(env, system=None):
    plant = Plant(env, system)
    episode = run_episode(plant, RandomPolicy(plant.bounds, 4, np.random.default_rng(0)), 0, 150)
    reader, dt = plant.describe([episode.observations])
    return reader, dt, episode


def kinds(system):
    return [type(channel).__name__ for channel in system.state]


def test_a_mujoco_model_yields_its_joints_and_limits():
    reader, dt, _ = described("dmc:cartpole-swingup")
    assert kinds(reader.system) == ["Position", "Angle", "Velocity", "Velocity"]
    assert reader.system.state[0].limits == (-1.8, 1.8)
    assert dt == pytest.approx(0.01)


def test_the_joints_of_gymnasiums_robots_are_found_though_the_first_is_not_observed():
    reader, dt, episode = described("Hopper-v5")
    assert kinds(reader.system).count("Angle") == 4
    x, (coordinates, rates) = reader(episode.observations), reader.system.pairs(pz.Velocity)
    speeds = (x[1:, rates] + x[:-1, rates]) / 2
    assert len(rates) == 5
    assert abs(np.diff(x[:, coordinates], axis=0) / dt - speeds).mean() < 0.1 * abs(speeds).mean()


def test_the_states_of_actuators_are_observed():
    system = described("dmc:quadruped-walk")[0].system
    assert sum(name.endswith("_state") for name in system.names) == 12


def test_a_target_follows_the_joints():
    assert kinds(described("dmc:reacher-hard")[0].system)[4:] == ["Scalar", "Scalar"]


@pytest.mark.parametrize("angle", [None, pz.Angle("q"), pz.Angle("q", cos_sin=(0, 1))])
def test_a_cosine_and_a_sine_are_one_angle(angle):
    system = angle and pz.System([angle, pz.Velocity("w", of="q")])
    reader, dt, episode = described("Pendulum-v1", system)
    x = reader(episode.observations)
    assert kinds(reader.system) == ["Angle", "Velocity"]
    assert reader.system.input_bounds.tolist() == [[-2], [2]]
    np.testing.assert_allclose(np.diff(np.unwrap(x[:, 0])), dt * x[1:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("env", "state", "cause"),
    [
        ("cartpol", None, "Cannot open the environment 'cartpol'"),
        ("dmc:cartpole-swing", None, "Did you mean 'cartpole-swingup'"),
        ("FrozenLake-v1", None, "Observations must be numbers"),
        (object(), None, "not a Gymnasium environment"),
        ("cartpole", [pz.Angle("q")], "describes 1 numbers, but an observation holds 4"),
        (
            "cartpole",
            [pz.Position("s"), pz.Angle("q"), pz.Velocity("w", of="q"), pz.Velocity("v", of="s")],
            "does not match the observations",
        ),
    ],
)
def test_what_cannot_be_learned_in_is_named(env, state, cause):
    with pytest.raises(pz.PhyszooError, match=cause):
        described(env, state and pz.System(state))
