"""`latent-hnn` learns a pendulum from 16 x 16 images alone.

python examples/pixels.py pixels.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import odeint

import physzoo as pz

SIDE, DT, PAST = 16, 0.05, 10


def film(start, rows, random):
    """Noisy frames (rows, SIDE, SIDE, 1) of a bob that is let go from the angle `start`."""
    t = DT * np.arange(rows)
    q = odeint(lambda x, _: (x[1], -9.81 * np.sin(x[0])), [start, 0.0], t)[:, :1, None]
    across, down = np.meshgrid(np.linspace(-1.3, 1.3, SIDE), np.linspace(-0.6, 2.0, SIDE))
    frames = np.exp(-((across - np.sin(q)) ** 2 + (down - np.cos(q)) ** 2) / 0.12)
    return t, (frames + 0.01 * random.standard_normal(frames.shape))[..., None]


def main(path):
    random = np.random.default_rng(0)
    camera = pz.Grid((SIDE, SIDE), (1.0, 1.0), periodic=False)
    system = pz.System([pz.Scalar("brightness")], domain=camera)
    times, films = zip(*(film(start, 80, random) for start in np.linspace(-1.3, 1.2, 12)))
    model = pz.fit("latent-hnn", pz.Trajectories(system, times, films))

    t, true = film(1.0, 110, random)
    predicted = model.predict(t, true[:PAST])
    for label, guess in (("latent-hnn", predicted), ("the mean frame", np.mean(films, (0, 1)))):
        print(f"{label}: pixel error {np.sqrt(np.mean((guess - true)[PAST:] ** 2)):.3f}")

    figure = Figure(figsize=(11, 2.3), layout="constrained")
    axes = figure.subplots(2, 11, subplot_kw={"xticks": [], "yticks": []})
    for label, frames, row in zip(("true", "predicted"), (true, predicted), axes):
        row[0].set_ylabel(label)
        for index, axis, top in zip(range(PAST, len(t), 9), row, axes[0]):
            axis.imshow(frames[index, ..., 0], cmap="gray", vmin=0, vmax=1)
            top.set_title(f"{t[index]:.2f} s", fontsize=9)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "pixels.png")
