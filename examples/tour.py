"""A tour of one pendulum through the families.

    python examples/tour.py tour.png

Each family is fitted to 12 s of small, noisy swings. It is then let go from far higher than it has
ever seen, which shows what its structure is worth.
"""

import sys
import time
import warnings

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import physzoo as pz

SYSTEM = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("u")])
ROD = """<mujoco><worldbody><body><joint name="q" axis="0 1 0"/>
<geom type="capsule" fromto="0 0 0 0 0 -1" size="0.02" mass="2"/></body></worldbody>
<actuator><motor joint="q"/></actuator></mujoco>"""  # a rough guess: the true mass is at the tip

# From no physics to nearly all of it. Only the name and the options change.
FAMILIES = {
    "rssm": {},
    "mlp": {},
    "nss": {},
    "node": {},
    "sindy": {},
    "ude": {"known": {"w": "-g*sin(q) + u"}, "constants": {"g": 5.0}, "reads": ["w"]},
    "hnn": {},
    "phnn": {},
    "lnn": {},
    "diffsim": {"mjcf": ROD},
}


def swing(start, u, dt=0.04):
    """The true pendulum, which no model sees."""

    def slope(_, x, torque):
        return x[1], torque - 9.81 * np.sin(x[0]) - 0.15 * x[1]

    x = [np.array(start)]
    for torque in u[:-1]:
        x.append(solve_ivp(slope, (0, dt), x[-1], args=(torque,), rtol=1e-8, atol=1e-10).y[:, -1])
    return dt * np.arange(len(u)), np.array(x)


def main(path):
    random = np.random.default_rng(0)
    torques = [random.uniform(-2, 2, 20).repeat(5) for _ in range(3)]
    times, states = zip(*(swing([q, 0.0], u) for q, u in zip((0.9, -0.6, 0.3), torques)))
    noisy = [x + [0.005, 0.02] * random.standard_normal(x.shape) for x in states]
    data = pz.Trajectories(SYSTEM, times, noisy, torques)

    rest = np.zeros(200)
    trials = {"inside the data": swing([0.7, 0.0], rest), "far outside": swing([2.2, 0.0], rest)}
    figure = Figure(figsize=(12, 9), layout="constrained")
    rows = figure.subplots(5, 4, sharex=True, sharey=True).reshape(10, 2)
    print(f"{'family':8} {'CPU s':>6} {'inside':>8} {'outside':>8}  (angle error, rad)")
    for (name, options), axes in zip(FAMILIES.items(), rows):
        begin = time.process_time()
        model = pz.fit(name, data, **options)
        line = f"{name:8} {time.process_time() - begin:6.1f}"
        for (label, (t, true)), axis in zip(trials.items(), axes):
            try:
                x = model.predict(t, true[:1], rest)
            except pz.PhyszooError:  # the run diverged
                x = np.full_like(true, np.nan)
            axis.plot(t, true[:, 0], color="0.75", linewidth=3, label="true")
            axis.plot(t, x[:, 0], color="C0", linewidth=1, label="predicted")
            axis.set(title=f"{name}, {label}", ylim=(-3, 3))
            line += f" {np.sqrt(np.mean((x - true)[:, 0] ** 2)):8.3f}"
        print(line, flush=True)
    rows[0, 0].legend(ncols=2, loc="upper right")
    figure.supxlabel("time (s)")
    figure.supylabel("angle (rad)")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    warnings.simplefilter(
        "ignore"
    )  # physzoo warns that the high swings leave the range of the data
    main(sys.argv[1] if len(sys.argv) > 1 else "tour.png")
