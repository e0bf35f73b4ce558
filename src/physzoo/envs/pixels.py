"""`observe="pixels"`: an environment that is seen through a camera alone."""

import atexit
import ctypes.util
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from physzoo.envs.sketch import Sketch
from physzoo.envs.suite import Suite
from physzoo.errors import PhyszooError

SUPERSAMPLING = 4  # of a sketch, whose edges then show a fraction of a pixel
RAIL = 2.0  # metres to each side, beyond which a built-in task pays next to nothing
INSTALL = (
    "Rendering dm_control needs an OpenGL library. With no display, install one that works in "
    "software: apt install libosmesa6 (or libegl1 and libgl1-mesa-dri)."
)


def filmed(env: Any, side: int) -> gymnasium.Env:
    """Return `env` with pictures for observations, whose longer side has `side` pixels."""
    from physzoo.envs.poles import Poles

    core = getattr(env, "unwrapped", env)
    if isinstance(env, gymnasium.Env) and isinstance(core, Suite):
        return _Filmed(env, _Renderer(core.model, core.data, side))
    if isinstance(env, gymnasium.Env) and isinstance(core, Poles):
        reach = np.where(np.arange(core.model.nq) < core.task.cart, RAIL, np.pi)
        sketch = Sketch(
            core.model, list(reach * np.random.default_rng(0).uniform(-1, 1, (500, len(reach))))
        )
        size = (SUPERSAMPLING * side,) * 2
        return _Filmed(
            env, lambda: np.array(sketch.drawn(core.data.qpos, size).reduce(SUPERSAMPLING))
        )
    if not isinstance(env, gymnasium.Env) or env.render_mode != "rgb_array":
        raise PhyszooError(
            'observe="pixels" needs dm_control, a built-in pole task, or a single environment with '
            'render_mode="rgb_array". If its observations are pictures already, leave observe out.'
        )

    def rendered() -> np.ndarray:
        from PIL import Image

        image = Image.fromarray(np.asarray(env.render()))
        image.thumbnail((side, side), Image.Resampling.BOX)
        return np.array(image)

    return _Filmed(env, rendered)


class _Filmed(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env, camera: Callable[[], np.ndarray]) -> None:
        super().__init__(env)
        self.camera = camera
        try:
            shape = self.reset(seed=0)[0].shape
        except gymnasium.error.DependencyNotInstalled as error:
            raise PhyszooError(f"The environment cannot render: {error}") from error
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        return self.camera()


class _Renderer:
    """The model's first camera, without shadows and reflections, which are very slow."""

    def __init__(self, model: Any, data: Any, side: int) -> None:
        import mujoco

        self.model, self.data, self.view = model, data, mujoco.MjrRect(0, 0, side, side)
        model.vis.global_.offwidth = model.vis.global_.offheight = side
        self.gl = _context(side)
        self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)
        self.scene, self.options, self.camera = (
            mujoco.MjvScene(model, 1000),
            mujoco.MjvOption(),
            mujoco.MjvCamera(),
        )
        self.camera.type, self.camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[flag] = 0
        # At exit this must come before EGL's own handler, which was registered earlier.
        atexit.register(weakref.finalize(self, _free, self.gl, self.context))

    def __call__(self) -> np.ndarray:
        import mujoco

        picture, everything = (
            np.empty((self.view.height, self.view.width, 3), np.uint8),
            mujoco.mjtCatBit.mjCAT_ALL,
        )
        self.gl.make_current()
        mujoco.mjv_updateScene(
            self.model, self.data, self.options, None, self.camera, everything, self.scene
        )
        mujoco.mjr_render(self.view, self.scene, self.context)
        mujoco.mjr_readPixels(picture, None, self.view, self.context)
        return picture[::-1].copy()


def _free(gl: Any, context: Any) -> None:
    """MuJoCo frees its buffers in whichever context is current, which may be another's."""
    gl.make_current()
    context.free()
    gl.free()


def _context(side: int) -> Any:
    """Return a current OpenGL context. MuJoCo would abort the process if it were to go without."""
    backends = ("osmesa", "egl", "glfw", "cgl")
    asked = [os.environ.get(name, "").lower() for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")]
    found = [name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)]
    usual = "cgl" if sys.platform == "darwin" else "glfw"
    name = next(name for name in (*asked, *found, usual) if name in backends)
    if name == "glfw" and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise PhyszooError(INSTALL)
    try:
        context = import_module(f"mujoco.{name}").GLContext(side, side)
        context.make_current()
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise PhyszooError(f"{INSTALL} The backend {name} failed: {error}") from error
    return context
