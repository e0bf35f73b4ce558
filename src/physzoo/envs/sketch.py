"""A MuJoCo model drawn across its plane of motion, with no display or OpenGL."""

from collections.abc import Sequence
from typing import Any

import numpy as np

PALETTE = ("#d9822b", "#2b7bba", "#3a9a5b", "#a2559c")


class Sketch:
    """Every shape is a thick line along its longest axis. The view holds all the `poses` (qpos)."""

    def __init__(self, model: Any, poses: Sequence[np.ndarray]) -> None:
        import mujoco

        self.model, self.data, shape = model, mujoco.MjData(model), mujoco.mjtGeom
        self.shown = np.flatnonzero(model.geom_type != shape.mjGEOM_PLANE)
        sizes, kinds = model.geom_size[self.shown], model.geom_type[self.shown]
        is_rod = np.isin(kinds, [shape.mjGEOM_CAPSULE, shape.mjGEOM_CYLINDER])
        self.axes = np.where(is_rod, 2, sizes.argmax(1))
        self.radii = np.where(is_rod | (sizes[:, 1] == 0), sizes[:, 0], np.median(sizes, 1))
        self.halves = np.where(is_rod, sizes[:, 1], sizes.max(1) - self.radii)
        points = np.array([self._ends(pose) for pose in poses])
        self.view = np.delete(np.eye(3), points.std(0).sum((0, 1)).argmin(), 1) * [1, -1]
        flat, margin = (points @ self.view).reshape(-1, 2), 2 * self.radii.max()
        self.middle, self.extent = (
            (flat.min(0) + flat.max(0)) / 2,
            np.ptp(flat, axis=0) + 2 * margin,
        )

    def drawn(self, pose: np.ndarray, size: tuple[int, int], mode: str = "RGB") -> Any:
        """Return a Pillow image of this width and height."""
        from PIL import Image, ImageDraw

        zoom, image = (np.array(size) / self.extent).min(), Image.new(mode, size, "white")
        starts, stops = (self._ends(pose) @ self.view - self.middle) * zoom + np.array(size) / 2
        pen, bodies = ImageDraw.Draw(image), self.model.geom_bodyid[self.shown]
        for body, start, stop, radius in zip(bodies, starts, stops, self.radii * zoom):
            colour = PALETTE[(body - 1) % len(PALETTE)] if body else "#b0b0b0"
            pen.line([*start, *stop], colour, max(1, round(2 * radius)))
            for centre in (start, stop):
                pen.circle(tuple(centre), radius, colour)
        return image

    def _ends(self, pose: np.ndarray) -> np.ndarray:
        """(2, shapes, 3)."""
        import mujoco

        self.data.qpos[:] = pose
        mujoco.mj_kinematics(self.model, self.data)
        reach = self.data.geom_xmat.reshape(-1, 3, 3)[self.shown, :, self.axes]
        return self.data.geom_xpos[self.shown] + [[[-1]], [[1]]] * reach * self.halves[:, None]
