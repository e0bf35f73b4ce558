"""Machines that draw their own pictures."""

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

FINE = 4  # drawn so many times larger, for smooth edges


def picture(links, side=48, discs=()):
    """`links` and `discs` are points within ±1, to the right and up."""
    image, half = Image.new("RGB", (FINE * side,) * 2, (60, 80, 110)), FINE * side / 2
    pen = ImageDraw.Draw(image)
    pen.rectangle([0, 1.3 * half, 2 * half, 2 * half], (40, 50, 60))
    points = [(half * (1 + x), half * (1 - y)) for x, y in links]
    pen.line(points, (240, 190, 80), int(half / 12), "curve")
    for x, y in discs:
        pen.circle((half * (1 + x), half * (1 - y)), half / 8, (230, 70, 70))
    return np.array(image.reduce(FINE))


def pendulum(angle, side=48):
    """It hangs at zero, and turns counter-clockwise."""
    bob = 0.7 * np.sin(angle), -0.7 * np.cos(angle)
    return picture([(0, 0), bob], side, [bob])


class Dial(gymnasium.Env):
    """A damped arm that is to point to the right. With `gauge`, a Dict holds a number too."""

    dt = 0.05

    def __init__(self, gauge=False):
        self.gauge, self.action_space = gauge, spaces.Box(-1, 1, (1,))
        self.observation_space = camera = spaces.Box(0, 255, (48, 48, 3), np.uint8)
        if gauge:
            self.observation_space = spaces.Dict(image=camera, heat=spaces.Box(-9, 9, (1,), float))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.q, self.w, self.heat, self.steps = self.np_random.uniform(-3, 3), 0.0, 0.0, 0
        return self.shown(), {}

    def step(self, action):
        for _ in range(10):
            self.w += self.dt / 10 * (12 * float(action[0]) - 2 * self.w)
            self.q += self.dt / 10 * self.w
        self.heat += self.dt * (float(action[0]) - self.heat)
        self.steps += 1
        return self.shown(), (1 + np.sin(self.q)) / 2, False, self.steps >= 60, {}

    def shown(self):
        image = pendulum(self.q)
        return {"image": image, "heat": np.array([self.heat])} if self.gauge else image


def write_clip(path, frames, fps=30, rotation=0):
    import av

    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("mpeg4", fps, bit_rate=400_000)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if rotation:  # counter-clockwise degrees, by which a player is to turn it
            stream.set_display_rotation(rotation)
        for frame in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        clip.mux(stream.encode())
    return path
