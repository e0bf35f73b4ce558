"""Episodes with frames, read by a camera: from there on they are like any others."""

from dataclasses import replace

import numpy as np

from physzoo.envs.observations import Reader
from physzoo.envs.plant import Plant
from physzoo.perception.camera import Camera
from physzoo.perception.fitting import fit_camera
from physzoo.rl.episodes import Episode
from physzoo.system.system import System


class Vision:
    """An episode's observations are the `camera`'s readings, and then the plant's other sensors."""

    def __init__(self, plant: Plant, camera: Camera | None) -> None:
        self.plant, self.camera = plant, camera

    def read(self, episode: Episode) -> Episode:
        if self.camera is None or episode.frames is None:
            return episode
        readings = self.camera.read(episode.frames)
        return episode._replace(observations=np.hstack([readings, self._sensors(episode)]))

    def refit(self, episodes: list[Episode]) -> bool:
        """Read the episodes anew, in place. Return whether the readings mean what they did."""
        runs = [episode.frames for episode in episodes if episode.frames is not None]
        self.camera, is_same = fit_camera(runs, self.camera)
        episodes[:] = map(self.read, episodes)
        return is_same

    def describe(self, episodes: list[Episode], otherwise: float) -> tuple[Reader, float]:
        """Return what `Plant.describe` does. The camera's velocities are left to the estimator."""
        camera, plant = self.camera, self.plant
        assert camera is not None
        state, dt = camera.coordinates + camera.velocities, plant.dt or otherwise
        sources = [(place,) for place in range(camera.size)] + [()] * len(camera.velocities)
        if not plant.size:
            return Reader(plant.bounded(System(state)), sources), dt
        rest, dt = plant.describe([self._sensors(episode) for episode in episodes], otherwise)
        others = rest.sources or [(place,) for place in range(plant.size)]
        shifted = [tuple(camera.size + place for place in source) for source in others]
        return Reader(
            replace(rest.system, state=[*state, *rest.system.state]), [*sources, *shifted]
        ), dt

    def _sensors(self, episode: Episode) -> np.ndarray:
        return episode.observations[:, episode.observations.shape[1] - self.plant.size :]
