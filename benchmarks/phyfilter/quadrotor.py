"""Simulation: a quadrotor on a 2 m/s circle, in gusty 5 m/s wind, with 30% unmodelled mass.

The vehicle is a point mass whose thrust vector lags its command. All controllers share one PD law
and differ in their estimate of the missing force. The learned basis follows O'Connell et al.,
"Neural-Fly" (2022): it is trained in several winds, without the load, and its coefficients are
adapted in flight by a Kalman filter. Every controller's gains are tuned on seeds of their own.
"""

import itertools

import numpy as np
import torch

from physzoo.filtering.phyfilter import PhyFilter

DT, LAG, GRAVITY = 0.01, 0.05, np.array([0, 0, -9.81])
RADIUS, SPEED, SECONDS, SETTLING = 1.5, 2.0, 20.0, 5.0
KP, KD, FEATURES = 9.0, 6.0, 4
POSITION_NOISE, VELOCITY_NOISE = 0.002, 0.02
DRIFTS = np.geomspace(1e-3, 10, 9)
BANDWIDTHS = np.geomspace(4, 128, 6)
# controller: (basis, gains to search); a gain of zero switches its part off
CONTROLLERS = {
    "PD": ("learned", {}),
    "PID": ("learned", {"integral": np.geomspace(2, 50, 9)}),
    "learned basis, adapted": ("learned", {"drift": DRIFTS}),
    "learned basis and a bias, adapted": ("biased", {"drift": DRIFTS}),
    "PhyFilter alone": ("learned", {"bandwidth": np.geomspace(4, 256, 13)}),
    "learned basis, adapted, with PhyFilter": (
        "learned",
        {"drift": DRIFTS, "bandwidth": BANDWIDTHS},
    ),
}


def circle(t):
    rate = SPEED / RADIUS
    out, along = (
        np.array([np.cos(rate * t), np.sin(rate * t), 0]),
        np.array([-np.sin(rate * t), np.cos(rate * t), 0]),
    )
    return RADIUS * out, SPEED * along, -SPEED * rate * out, -SPEED * rate**2 * along


def fly(
    seed, flights, basis, wind=5.0, mass=1.3, integral=0.0, drift=0.0, bandwidth=None, log=None
):
    """The mean distance from the circle for each of `flights`; gains are numbers or (flights,)."""
    random = np.random.default_rng(seed)
    heading = random.uniform(0, 2 * np.pi)
    mean_wind, gust = np.outer(wind, [np.cos(heading), np.sin(heading), 0]), np.zeros(3)
    p, v = (np.tile(part, (flights, 1)) for part in circle(0)[:2])
    thrust = modelled = np.tile(-GRAVITY, (flights, 1))
    size = basis(v, thrust).shape[1]
    coefficients, doubt = np.zeros((flights, size, 3)), np.tile(np.eye(size), (flights, 1, 1))
    integral, drift = (np.broadcast_to(gain, flights)[:, None] for gain in (integral, drift))
    filter = None if bandwidth is None else PhyFilter(np.broadcast_to(bandwidth, flights), order=1)
    stages, seen, summed, correction, errors = None, v, 0 * p, 0.0, []
    for t in np.arange(0, SECONDS, DT):
        target, velocity, acceleration, jerk = circle(t)
        error = target - p - POSITION_NOISE * random.standard_normal(3)
        summed += DT * error
        features = basis(seen, modelled)
        learned = np.einsum("bk,bkc->bc", features, coefficients)
        command = (
            acceleration + LAG * jerk + KP * error + KD * (velocity - seen) + integral * summed
        )
        command = (command - GRAVITY - learned - correction).clip([-10, -10, 2], [10, 10, 22])

        errors.append(np.linalg.norm(target - p, axis=1))
        gust += -gust * DT / 2 + 0.1 * DT**0.5 * random.standard_normal(3)  # 10%, over 2 s
        air = mean_wind + np.reshape(wind, (-1, 1)) * gust - v
        thrust = thrust + (1 - np.exp(-DT / LAG)) * (command - thrust)
        drag = air * ([0.25, 0.25, 0.1] + 0.03 * np.linalg.norm(air, axis=1, keepdims=True))
        change = DT * ((thrust + drag) / mass + GRAVITY)
        p, v = p + DT * (v + change / 2), v + change

        # The controller knows the lag only roughly, and neither the mass nor the drag.
        modelled = modelled + (1 - np.exp(-DT / (0.8 * LAG))) * (command - modelled)
        before, seen = seen, v + VELOCITY_NOISE * random.standard_normal(3)
        residual = (seen - before) / DT - modelled - GRAVITY
        if log is not None:
            log.append((before, modelled, residual))
        if filter is not None:
            correction, stages = filter.step(stages, (residual - learned).T, DT)
            correction = correction.T
        if drift.any():
            doubt = doubt + drift[..., None] * np.eye(size)
            spread = np.einsum("bij,bj->bi", doubt, features)
            noise = 2 * (VELOCITY_NOISE / DT) ** 2
            gain = spread / (noise + (spread * features).sum(1, keepdims=True))
            coefficients += gain[..., None] * (residual - learned)[:, None]
            doubt = doubt - gain[..., None] * spread[:, None]
    return np.mean(errors[round(SETTLING / DT) :], 0)


def learn_basis(seed):
    """Features of velocity and thrust, whose best linear mix explains the force in each wind."""
    flights = []
    for index in range(3):
        log, winds = [], np.array([0.0, 2.0, 4.0, 6.0])
        fly(seed + index, 4, lambda v, u: v[:, :1], winds, mass=1.0, integral=10.0, log=log)
        rows = np.concatenate([np.array(part) for part in zip(*log)], 2)
        flights.append(rows.reshape(-1, 10, 4, 9).mean(1).swapaxes(0, 1))
    rows = torch.from_numpy(np.concatenate(flights))
    center, scale = rows[..., :6].mean((0, 1)), rows[..., :6].std((0, 1)).clamp(min=1)
    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 32), torch.nn.Tanh(), torch.nn.Linear(32, FEATURES)
    network = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(400):
        adapt, check = rows[:, torch.randperm(rows.shape[1])].chunk(2, 1)
        a, b = (network((part[..., :6] - center) / scale) for part in (adapt, check))
        mix = torch.linalg.solve(a.mT @ a + 0.1 * torch.eye(FEATURES), a.mT @ adapt[..., 6:])
        optimizer.zero_grad()
        (b @ mix - check[..., 6:]).square().mean().backward()
        optimizer.step()
    size = network((rows[..., :6] - center) / scale).square().mean().sqrt().item()
    w1, b1, w2, b2 = (parameter.detach().numpy() for parameter in network.parameters())
    center, scale = center.numpy(), scale.numpy()
    return lambda v, u: (
        (np.tanh((np.hstack([v, u]) - center) / scale @ w1.T + b1) @ w2.T + b2) / size
    )


def main():
    learned = learn_basis(200)
    bases = {"learned": learned, "biased": lambda v, u: np.c_[learned(v, u), np.ones(len(v))]}
    print("Simulation. Mean distance from the circle in cm, seeds 0 to 4.")
    for name, (basis, ranges) in CONTROLLERS.items():
        grid = np.array(list(itertools.product(*ranges.values())))
        tried = [
            fly(seed, len(grid), bases[basis], **dict(zip(ranges, grid.T))) for seed in (100, 101)
        ]
        gains = dict(zip(ranges, grid[np.nanargmin(np.sum(tried, 0))]))
        errors = 100 * np.concatenate([fly(seed, 1, bases[basis], **gains) for seed in range(5)])
        chosen = ", ".join(f"{key} {value:.3g}" for key, value in gains.items())
        print(f"{name:40} {errors.mean():7.3f}  {np.round(errors, 2)}  {chosen}")


if __name__ == "__main__":
    main()
