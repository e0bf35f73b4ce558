"""The runs that a recipe names: a data set, logs, a task under random actions, or a simulator."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import physzoo as pz
from physzoo.envs.plant import Plant, make
from physzoo.envs.pole_tasks import TASKS
from physzoo.rl.episodes import Episode, NoisyPolicy, RandomPolicy, run_episode

HOLD = 15  # steps, on average, for which a random action is held


class Source(NamedTuple):
    train: pz.Trajectories
    test: pz.Trajectories
    scoring: dict[str, float]  # keyword arguments of `evaluate`
    about: dict[str, Any]  # for the card
    options: dict[str, Any]  # of the family, that come with the data


def source(data: dict[str, Any], agent: Any = None) -> Source:
    data = dict(data)
    scoring = data.pop("scoring", {})
    if "dataset" in data:
        from physzoo.data.named import manifest

        described = manifest(data["dataset"])
        about = {key: described.get(key) for key in ("summary", "credit", "source", "licence")}
        train, test = (pz.dataset(data["dataset"], split) for split in ("train", "test"))
        about["data"] = f"The data set {data['dataset']}: {sizes(train, test)}"
        return Source(train, test, described["scoring"] | scoring, about, {})
    if "folder" in data:
        return logged(scoring=scoring, **data)
    if "env" in data:
        runs = wandering(agent=agent, **data)
        about = {"summary": f"The simulated task {data['env']}"}
        what = f"Episodes of {data['env']} under random actions, without noise"
    else:
        about = {"summary": data.pop("summary")}
        runs, what = simulator(data.pop("simulator"))(**data), "Simulated runs, without noise"
    count = max(len(runs) // 4, 1)
    train, test = (
        pz.Trajectories.from_runs(runs.system, list(runs)[part])
        for part in (slice(-count), slice(-count, None))
    )
    scoring = scoring or {"horizon": 100 * float(np.median(runs.intervals)), "past": 10}
    return Source(train, test, scoring, about | {"data": f"{what}: {sizes(train, test)}"}, {})


def logged(
    folder: str,
    system: dict[str, Any],
    scoring: dict[str, float],
    mjcf: str | None = None,
    **about: str,
) -> Source:
    """The files train*.csv and test*.csv in a folder under $PHYSZOO_DATA."""
    place = Path(os.environ.get("PHYSZOO_DATA", "data"), folder)
    if not place.is_dir():
        raise pz.PhyszooError(f"{place} is missing. Its logs are at {about['source']}.")
    train, test = (
        pz.read_logs(place / f"{split}*.csv", pz.System.from_dict(system))
        for split in ("train", "test")
    )
    options = {}
    if mjcf:  # without what its authors identified
        text = (place / mjcf).read_text(encoding="utf-8")
        options["mjcf"] = re.sub(r' (damping|armature|frictionloss)="[^"]*"', "", text)
    return Source(
        train, test, scoring, about | {"data": f"Real logs: {sizes(train, test)}"}, options
    )


def sizes(train: pz.Trajectories, test: pz.Trajectories) -> str:
    return f"{train.rows} rows to train on, and {test.rows} other rows to test on."


class Scattered(gymnasium.Wrapper):
    """A pole task that starts in any pose: random actions alone seldom lift a pole."""

    def reset(self, **settings: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**settings)
        poles: Any = self.unwrapped
        angles = poles.data.qpos[int(poles.task.cart) :]
        angles[:] = self.np_random.uniform(0, 2 * np.pi, len(angles))
        return np.r_[poles.data.qpos, observation[poles.model.nq :]], info


def plant_of(env: Any, agent: Any) -> Plant:
    if agent and agent.camera:
        return Plant(env, picture=agent.settings.rendered)
    return Plant(env, agent and agent.model.system)


def wandering(env: str, runs: int = 24, rows: int = 211, agent: Any = None) -> pz.Trajectories:
    plant = plant_of(Scattered(make(env)) if env in TASKS else env, agent)
    wander = RandomPolicy(plant.bounds, HOLD, np.random.default_rng(0))
    wander.action_repeat = agent.action_repeat if agent else 1
    episodes = [run_episode(plant, wander, 20_000 + seed, rows) for seed in range(runs)]
    if agent and min(len(episode.actions) for episode in episodes) < rows // 2:
        # Random actions end this task at once, so they are added to the agent's own.
        shaken = NoisyPolicy(agent, 0.3, np.random.default_rng(0))
        episodes = [run_episode(plant, shaken, 20_000 + seed, rows) for seed in range(runs // 2)]
        episodes = [episode for episode in episodes if len(episode.actions) > 20]
    if agent:
        return as_trajectories(episodes, agent.reader, agent.dt, agent.camera)
    return as_trajectories(episodes, *plant.describe([e.observations for e in episodes]))


def as_trajectories(
    episodes: list[Episode], reader: Any, dt: float, camera: Any = None
) -> pz.Trajectories:
    x = [reader(camera.read(each.frames) if camera else each.observations) for each in episodes]
    t = [dt * np.arange(len(rows)) for rows in x]
    return pz.Trajectories(reader.system, t, x, [episode.actions for episode in episodes])


def simulator(name: str) -> Any:
    """`module:function` in physzoo.data, or a function of this file."""
    from physzoo.models.table import resolve

    return resolve(f"physzoo.data.{name}") if ":" in name else globals()[name]


def line_camera(runs: int, rows: int, pixels: int = 16, dt: float = 0.05) -> pz.Trajectories:
    """A row of pixels that sees the bob of a pendulum swing freely."""
    from physzoo.data.simulation import simulated

    swing = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")])
    ranges = {"q": (-1.0, 1.0), "w": (-1.5, 1.5)}
    t, x, _ = simulated(
        swing, equations={"w": "-9.81*sin(q)"}, ranges=ranges, runs=runs, rows=rows, step=dt
    )
    images = [
        np.exp(-(((np.sin(run[:, :1]) - np.linspace(-1, 1, pixels)) / 0.4) ** 2)) for run in x
    ]
    return pz.Trajectories(pz.System([pz.Scalar(f"p{i}") for i in range(pixels)]), t, images)
