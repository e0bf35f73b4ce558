"""Hard projection: violations in a million steps, agreement with SLSQP, gradients, and its cost.

A bob on a unit rod is learned in Cartesian coordinates from small swings. It is then started all
round the circle, up to five times as fast as it ever was, with a wall in its way.
"""

import time
import warnings

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import physzoo as pz
from physzoo.constraints import FrictionCone, Inequality, Plane, Sphere
from physzoo.constraints.penalties import InvariantPenalty, PenetrationPenalty
from physzoo.dynamics.stepper import Stepper

DT, WALL, RUNS, STEPS = 0.02, -0.8, 5000, 200
BOB = pz.System(
    [pz.Position("x"), pz.Position("y"), pz.Velocity("vx", of="x"), pz.Velocity("vy", of="y")]
)
ROD = Sphere(["x", "y"], 0, 1, "on")


def cartesian(angle, rate):
    sin, cos = np.sin(angle), np.cos(angle)
    return np.stack([sin, -cos, rate * cos, rate * sin], -1)


def swings(random):
    t, runs = DT * np.arange(150), []
    for angle in np.linspace(0.2, 0.7, 5):
        path = solve_ivp(
            lambda t, z: [z[1], -9.81 * np.sin(z[0])], t[[0, -1]], [angle, 0], t_eval=t, rtol=1e-9
        )
        runs.append(cartesian(*path.y) + 1e-3 * random.standard_normal((len(t), 4)))
    return pz.Trajectories(BOB, [t] * len(runs), runs)


@torch.no_grad()
def violations(models, random):
    start = cartesian(random.uniform(-0.9, 4.0, RUNS), random.uniform(-10, 10, RUNS))
    print(f"Violation in m over {RUNS * STEPS} steps: largest, median, steps over 1e-6, CPU s")
    for name, model in models.items():
        z, began = torch.from_numpy(start), time.process_time()
        dt = torch.full((RUNS, STEPS), DT).double()
        x, y = Stepper(model).rollout(z, z.new_zeros(RUNS, STEPS, 0), dt).numpy().T[:2]
        excess = np.nan_to_num(np.maximum(abs(np.hypot(x, y) - 1), WALL - x), nan=np.inf)
        figures = excess.max(), np.median(excess), (excess > 1e-6).sum()
        print(f"  {name:16}", "{:9.2g} {:9.2g} {:8}".format(*figures), end="")
        print(f"{time.process_time() - began:6.1f}")


def reference(model, random, count=200):
    """An ellipsoid, a plane and a limit at once, with the coordinates taken as plain scalars."""
    system = pz.System([pz.Scalar(name) for name in "abc"])
    both = [Inequality("1 - a**2 - 4*b**2 - c**2/4"), Plane(["a", "c"], [1, 1], 0.3)]
    projected = pz.Projected(type(model)(system).double(), both, limits={"b": (0.1, None)})
    x = torch.from_numpy(2 * random.standard_normal((count, 3)))
    projected.project(x)
    began, ours = time.process_time(), projected.project(x)
    middle = time.process_time()
    rules = {
        "type": "ineq",
        "fun": lambda p: [1 - p**2 @ [1, 4, 0.25], p[0] + p[2] - 0.3, p[1] - 0.1],
        "jac": lambda p: [-2 * p * [1, 4, 0.25], [1, 0, 1], [0, 1, 0]],
    }
    theirs = [
        minimize(
            lambda p, row=row: (((p - row) ** 2).sum(), 2 * (p - row)),
            [0.3, 0.2, 0.3],
            jac=True,
            constraints=rules,
            tol=1e-14,
        ).x
        for row in x.numpy()
    ]
    seconds = middle - began, time.process_time() - middle
    print(
        f"Largest distance from SLSQP at {count} points: {abs(ours.x.numpy() - theirs).max():.1g}"
    )
    print("  CPU ms, ours and SLSQP's:", *(f"{1000 * part:.0f}" for part in seconds))
    way, weights = torch.from_numpy(random.standard_normal((2, count, 3)))
    ahead, behind = (projected.project(x + step * way).x for step in (1e-5, -1e-5))
    slope = torch.autograd.grad((projected.project(x.requires_grad_()).x * weights).sum(), x)[0]
    gap = (slope * way - (ahead - behind) / 2e-5 * weights).sum(1).abs().max()
    print(f"Largest difference of a gradient from central differences: {gap:.1g}")


@torch.no_grad()
def cost(model, data):
    cases = {
        "limits": pz.Projected(model, limits={"x": (-0.3, 0.3), "y": (-1, 0)}),
        "plane with friction": pz.Projected(model, Plane(["x", "y"], [1, 0.1], -0.4, friction=0.3)),
        "rod": pz.Projected(model, ROD),
        "friction cone": pz.Projected(model, FrictionCone("vy", ["vx"], 0.5)),
    }
    print("Time that a closed form adds to a rollout in %: 1 run, 64 runs, 64 runs in plain torch")
    for name, projected in cases.items():
        shares = []
        for runs, steps, compile in ((1, 2000, True), (64, 200, True), (64, 60, False)):
            z, dt = model.tensor(data.x[-1][:runs]), torch.full((runs, steps), DT).double()
            steppers, times = [Stepper(m, compile=compile) for m in (model, projected)], []
            for stepper in steppers * 7:
                began = time.process_time()
                stepper.rollout(z, z.new_zeros(runs, steps, 0), dt)
                times.append(time.process_time() - began)
            shares.append(100 * (min(times[1::2]) / min(times[::2]) - 1))
        print(f"  {name:20}", *(f"{share:6.0f}" for share in shares))


def main():
    warnings.simplefilter("ignore")
    random = np.random.default_rng(0)
    data = swings(random)
    model = pz.fit("node", data)
    models = {"plain": model}
    for weight in (1, 100):
        rod = InvariantPenalty("x**2 + y**2", weight=weight, reach=2)
        wall = PenetrationPenalty(f"x - {WALL}", weight=weight, reach=2)
        models[f"penalty, {weight}"] = pz.fit(model, data, penalties=[rod, wall])
    violations(models | {"projected": pz.Projected(model, ROD, limits={"x": (WALL, None)})}, random)
    reference(model, random)
    cost(model, data)


if __name__ == "__main__":
    main()
