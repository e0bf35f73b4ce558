"""What the default filter does to a fitted pendulum on noisy rows, with and without a load."""

import argparse
import warnings

import numpy as np

import physzoo as pz

DT, HORIZON, PASTS = 0.02, 100, (20, 50, 200)
PENDULUM = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("u", limits=(-3, 3))])
# (noise as a share of each spread, whether the velocity is measured)
SENSORS = (0.01, True), (0.04, True), (0.002, False), (0.01, False)


def swings(random, load, noise, has_velocity, runs, rows):
    """The measured runs, and the true angles."""
    u, x = random.uniform(-3, 3, (rows // 10, runs)).repeat(10, 0), []
    q, w = random.uniform(-1, 1, (2, runs))
    for torque in u:
        x.append([q, w])
        for _ in range(20):
            q = q + DT / 40 * w
            w = w + DT / 20 * (torque + load - 9.81 * np.sin(q) - 0.2 * w)
            q = q + DT / 40 * w
    x = np.transpose(x, (2, 0, 1))
    seen = x + noise * x.std((0, 1)) * random.standard_normal(x.shape)
    seen[..., 1] += 0 if has_velocity else np.nan
    return pz.Trajectories(PENDULUM, [DT * np.arange(rows)] * runs, list(seen), list(u.T)), x[
        ..., 0
    ]


def error(model, data, angles):
    misses = [
        model.predict(run.t[: n + HORIZON], run.x[:n], run.u[: n + HORIZON])[n:, 0]
        - angle[n : n + HORIZON]
        for run, angle in zip(data, angles)
        for n in PASTS
    ]
    return np.abs(misses).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=10)
    random = np.random.default_rng(parser.parse_args().seed)
    print("Mean angle error over 2 s, in rad: plain, default filter, linear filter")
    for sensor in SENSORS:
        model = pz.fit("lnn", swings(random, 0, *sensor, 4, 200)[0])
        default = pz.Filtered(model)
        models = model, default, pz.Filtered(model, bandwidth=default.filter.bandwidth)
        for load in (0, 1):
            test = swings(random, load, *sensor, 8, 300)
            print(sensor, f"load {load}:", *(f"{error(m, *test):.4f}" for m in models), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
