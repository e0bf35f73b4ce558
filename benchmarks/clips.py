"""Clips of a pendulum as a phone would film it, and what `discover` finds in them.

python benchmarks/clips.py [SEED ...]

Each seed draws a length, damping, amplitude, pivot, roll of the camera, look and background.
Every third clip is shaken, as by a hand.
"""

import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy.integrate import odeint
from scipy.ndimage import gaussian_filter1d

import physzoo as pz

SECONDS, FPS, SIZE, FINE = 20, 30, (480, 360), 2


def film(path, seed):
    """Write a clip, and return its natural frequency and damping."""
    random = np.random.default_rng(seed)
    frequency, damping = random.uniform(3, 7), random.uniform(0.05, 0.25)
    t = np.arange(SECONDS * FPS) / FPS
    swing = odeint(
        lambda x, _: (x[1], -(frequency**2) * np.sin(x[0]) - damping * x[1]),
        [random.uniform(0.4, 1.3), 0],
        t,
        rtol=1e-9,
    )[:, 0]
    size = np.array(SIZE) * FINE
    scene = Image.new("RGB", tuple(size), tuple(random.integers(80, 200, 3)))
    pen = ImageDraw.Draw(scene)
    for shape in [pen.rectangle, pen.ellipse] * 60:
        corner = random.uniform(-0.1, 1, 2) * size
        shape([*corner, *(corner + random.uniform(10, 200, 2))], tuple(random.integers(30, 230, 3)))
    scene = scene.filter(ImageFilter.GaussianBlur(1.5))
    pivot, length = (
        size * random.uniform([0.45, 0.1], [0.55, 0.2]),
        size[1] * random.uniform(0.4, 0.58),
    )
    roll, radius, string = random.normal(0, 0.04), random.uniform(12, 30), random.integers(1, 8)
    colour = tuple(random.choice([15, 240], 3))
    shake = (
        gaussian_filter1d(random.normal(size=(len(t), 3)), 8, 0) * [40, 40, 1.5] * (seed % 3 == 0)
    )
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("h264", FPS, {"crf": "28", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = SIZE
        for now, angle, (right, down, turn) in zip(t, swing + roll, shake):
            image, bob = scene.copy(), pivot + length * np.array([np.sin(angle), np.cos(angle)])
            pen = ImageDraw.Draw(image)
            pen.line([*pivot, *bob], (40, 40, 40), int(string))
            pen.circle(tuple(bob), radius, colour)
            image = image.rotate(turn, Image.Resampling.BILINEAR, translate=(right, down))
            image = image.crop(np.r_[size // 20, size - size // 20].tolist()).resize(
                SIZE, Image.Resampling.BOX
            )
            lit = np.array(image) * (1 + 0.03 * np.sin(now))
            lit += 6 * random.standard_normal(lit.shape, np.float32)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(lit.clip(0, 255).astype(np.uint8))))
        clip.mux(stream.encode())
    return frequency, damping


def score(path, frequency, damping):
    started = time.process_time()
    found = pz.discover(pz.read_video(path))
    seconds = time.process_time() - started
    if found.system.names != ("q", "w"):
        return f"failed: {found.system.names}"
    # The slopes of the found equation at rest.
    slopes = pz.linearise(found, [0, 0]).continuous().A[1]
    errors = np.sqrt(-slopes[0]) / frequency - 1, -slopes[1] / damping - 1
    equation = f"{found.facts['findings']['verdict']}: w' = {found.text['w']}"
    return f"frequency {errors[0]:+.2%}  damping {errors[1]:+.1%}  {seconds:.0f} CPU s  {equation}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in map(int, sys.argv[1:] or range(1, 7)):
            truth = film(path := Path(folder, "clip.mp4"), seed)
            print(seed, score(path, *truth), flush=True)
