"""Simulation: acceleration from a noisy velocity, trained at 0-2 m/s and tested at 0-3 m/s.

A network reads the last 0.43 s of velocity. PhyFilter adds what the physics, v' = a, shows it to
miss. The filter and every other differentiator are tuned for each step size on the same labelled
runs at 0-3 m/s, apart from the test runs. The network and the regression see only 0-2 m/s.
"""

import itertools

import numpy as np
import torch
from numba import njit
from scipy.signal import lfilter

from physzoo.filtering.phyfilter import PhyFilter
from physzoo.filtering.tuning import tune

STEPS = (0.002, 0.006, 0.010, 0.014, 0.018)
SECONDS, NOISE, LAG = 12.0, 0.02, 0.05
BINS, BIN = 12, 0.036
WARM_UP = 1.0  # seconds that are not scored


def runs(random, count, top_speed, dt):
    """Measured velocities and true accelerations, (count, T), of a drive that lags its command."""
    t = np.arange(0, SECONDS, dt)
    rates = 2 * np.pi * random.uniform(0.1, 1.0, (count, 4, 1))
    phases = rates * t + random.uniform(0, 2 * np.pi, (count, 4, 1)) - np.arctan(LAG * rates)
    sizes = random.uniform(0.3, 1, (count, 4, 1)) / np.hypot(1, LAG * rates)
    v, a = (sizes * np.sin(phases)).sum(1), (sizes * rates * np.cos(phases)).sum(1)
    scale = top_speed / np.ptp(v, axis=1, keepdims=True)
    v = scale * (v - v.min(1, keepdims=True))
    return v + NOISE * random.standard_normal(v.shape), scale * a


def history(v, dt):
    """Mean velocities over the last bins, (count, T, BINS)."""
    edges = np.round(np.arange(BINS + 1) * BIN / dt).astype(int)
    total = np.pad(v, ((0, 0), (edges[-1], 0)), "edge").cumsum(1)
    at = total[:, edges[-1] + np.arange(v.shape[1])[:, None] - edges]
    return -np.diff(at) / np.diff(edges)


def learners(random, dt):
    """A network and a linear regression, each from velocities to accelerations."""
    v, a = runs(random, 24, 2.0, dt)
    first = round(WARM_UP / dt)
    inputs, targets = history(v, dt)[:, first:].reshape(-1, BINS) - 1, a[:, first:].ravel()
    weights = np.linalg.lstsq(inputs, targets)[0]
    inputs, targets = (torch.tensor(part, dtype=torch.float32) for part in (inputs, targets))
    # Whitening the bins, which are nearly alike, lets the network converge.
    roots, axes = torch.linalg.eigh(inputs.T.cov())
    whiten = axes / roots.sqrt()
    layers = torch.nn.Linear(BINS, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), 2e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 800)
    for _ in range(800):
        rows = torch.randint(len(inputs), (256,))
        optimizer.zero_grad()
        (network(inputs[rows] @ whiten)[:, 0] - targets[rows]).square().mean().backward()
        optimizer.step()
        schedule.step()
    network.requires_grad_(False)
    return (
        lambda v: (
            network(torch.tensor(history(v, dt) - 1).float() @ whiten)[..., 0].double().numpy()
        ),
        lambda v: (history(v, dt) - 1) @ weights,
    )


@njit
def robust(v, dt, bound, shape):
    """Levant's first-order sliding-mode differentiator."""
    out = np.zeros_like(v)
    for run in range(len(v)):
        z, rate = v[run, 0], 0.0
        for k in range(v.shape[1]):
            e = z - v[run, k]
            z += dt * (rate - shape * (bound * abs(e)) ** 0.5 * np.sign(e))
            out[run, k] = rate = rate - dt * 1.1 * bound * np.sign(e)
    return out


@njit
def tracking(v, dt, bound, smoothing):
    """Han's tracking differentiator."""
    out, d = np.zeros_like(v), bound * smoothing**2
    for run in range(len(v)):
        z, rate = v[run, 0], 0.0
        for k in range(v.shape[1]):
            y = z - v[run, k] + smoothing * rate
            a = y if abs(y) <= d else np.sign(y) * ((d * (d + 8 * abs(y))) ** 0.5 - d) / 2
            z += dt * rate
            out[run, k] = rate = rate - dt * bound * min(1, max(-1, (a + smoothing * rate) / d))
    return out


def discrete(v, dt, window, smoothing):
    """A difference over a window, through a first-order low pass."""
    lag, kept = max(1, round(window / dt)), np.exp(-dt / smoothing)
    slope = (v - np.pad(v, ((0, 0), (lag, 0)), "edge")[:, :-lag]) / (lag * dt)
    return lfilter([1 - kept], [1, -kept], slope)


PEERS = {
    "robust (Levant)": (robust, np.geomspace(3, 300, 14), np.geomspace(0.2, 3, 8)),
    "tracking (Han)": (tracking, np.geomspace(20, 2e4, 7), np.geomspace(0.008, 0.1, 14)),
    "discrete": (discrete, np.geomspace(0.01, 0.2, 10), np.geomspace(0.004, 0.1, 8)),
}


def study(seed, dt):
    random, first = np.random.default_rng([seed, round(1000 * dt)]), round(WARM_UP / dt)
    torch.manual_seed(seed)
    network, regression = learners(random, dt)
    (v, a), test = runs(random, 6, 3.0, dt), runs(random, 8, 3.0, dt)

    def error(method, v, a):
        return np.sqrt(np.mean((method(v) - a)[:, first:] ** 2))

    def residuals(v):
        guess = network(v)
        return guess, np.diff(v) / dt - (guess[:, 1:] + guess[:, :-1]) / 2

    guess, missed = residuals(v)
    labels = (a - guess)[:, 1 + first :]
    filter = tune(PhyFilter(10.0, order=2), missed[:, first:], [dt] * len(v), labels, seed=seed)

    def corrected(v):
        guess, missed = residuals(v)
        return guess + np.pad(filter.run(missed.T, dt).T, ((0, 0), (1, 0)))

    methods = {"network": network, "network with PhyFilter": corrected, "regression": regression}
    for name, (method, *ranges) in PEERS.items():
        candidates = [lambda v, m=method, p=p: m(v, dt, *p) for p in itertools.product(*ranges)]
        methods[name] = min(candidates, key=lambda c: np.nan_to_num(error(c, v, a), nan=np.inf))
    return {name: error(method, *test) for name, method in methods.items()}


def main(seeds=range(5)):
    print("Simulation. Root mean square error in m/s^2, mean of seeds 0 to 4, by step in ms.")
    results = [[study(seed, dt) for dt in STEPS] for seed in seeds]
    print(f"{'':24}", *(f"{1000 * dt:6.0f}" for dt in STEPS), "  mean  by seed")
    for name in results[0][0]:
        errors = np.array([[result[name] for result in row] for row in results])
        cells = (f"{error:6.3f}" for error in (*errors.mean(0), errors.mean()))
        print(f"{name:24}", *cells, errors.mean(1).round(3))


if __name__ == "__main__":
    main()
