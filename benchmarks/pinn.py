"""CPU seconds to a relative error of 1e-3 for `solve_pinn` and DeepXDE, and the inverse problems.

    python benchmarks/pinn.py ours --seeds 1 2 3
    python benchmarks/pinn.py inverse --seeds 1 2 3
    python benchmarks/pinn.py deepxde --problems pendulum --seconds 60

Times leave out imports. DeepXDE's error is checked as it trains, off the clock, and it is stopped
when it first passes; ours stops by its own rule, and never sees the answer.
"""

import argparse
import os
import time

import numpy as np
from scipy.integrate import solve_ivp

import physzoo as pz

NU, DURATION = 0.01 / np.pi, 5.0
SEEN = np.linspace(-1, 1, 10)
PROBLEMS = {
    "pendulum": {
        "equations": "q_tt + c*q_t + g*sin(q) = 0",
        "over": {"t": (0, DURATION)},
        "conditions": {"t=0": ["q = 1", "q_t = 0"]},
        "constants": {"g": 9.81, "c": 0.2},
    },
    "burgers": {
        "equations": "u_t + u*u_x = nu*u_xx",
        "over": {"t": (0, 1), "x": (-1, 1)},
        "conditions": {"t=0": "u = -sin(pi*x)", "x=-1": "u = 0", "x=1": "u = 0"},
        "constants": {"nu": NU},
    },
    "hole": {  # DeepXDE's Helmholtz equation on a square with a hole, whose flux is given
        "equations": "u_xx + u_yy + k**2*u = -k**2*sin(k*x)*sin(k*y)",
        "over": {"x": (-0.5, 0.5), "y": (-0.5, 0.5)},
        "region": {"hole": "x**2 + y**2 - 1/16"},
        "conditions": {
            "hole": "u_n = -4*k*(x*cos(k*x)*sin(k*y) + y*sin(k*x)*cos(k*y))",
            "boundary": "u = 0",
        },
        "constants": {"k": 2 * np.pi},
    },
    "diffusivity": {  # DeepXDE's inverse problem: c is 1, and its error is what counts
        "equations": "u_t = c*u_xx + exp(-t)*sin(pi*x)*(pi**2 - 1)",
        "over": {"t": (0, 1), "x": (-1, 1)},
        "conditions": {"t=0": "u = sin(pi*x)", "boundary": "u = 0"},
        "unknown": {"c": 2.0},
        "measurements": {"t": 1.0, "x": SEEN, "u": np.sin(np.pi * SEEN) / np.e},
    },
}


def truth(name):
    """Places by axis, and the solution there. Burgers' is the Cole-Hopf integral."""
    if name == "diffusivity":
        return {}, 1.0
    if name == "hole":
        x, y = np.meshgrid(*[np.linspace(-0.5, 0.5, 80)] * 2)
        x, y = (place[x**2 + y**2 > 1 / 16] for place in (x, y))
        return {"x": x, "y": y}, np.sin(2 * np.pi * x) * np.sin(2 * np.pi * y)
    if name == "pendulum":
        t = np.linspace(0, DURATION, 500)
        field = lambda _, x: [x[1], -0.2 * x[1] - 9.81 * np.sin(x[0])]  # noqa: E731
        return {"t": t}, solve_ivp(
            field, (0, DURATION), [1, 0], t_eval=t, rtol=1e-11, atol=1e-12
        ).y[0]
    t, x = (a.ravel() for a in np.meshgrid(np.arange(100) / 100, np.linspace(-1, 1, 256)))
    nodes, weights = np.polynomial.hermite.hermgauss(120)
    y = np.pi * (x[:, None] - np.sqrt(4 * NU * t)[:, None] * nodes)
    weights = weights * np.exp(-np.cos(y) / (2 * np.pi * NU))
    return {"t": t, "x": x}, -(weights * np.sin(y)).sum(1) / weights.sum(1)


def relative(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def ours(name, seed, _):
    places, exact = truth(name)
    solve, start = pz.solve_pinn, time.process_time()
    solution = solve(**PROBLEMS[name], seed=seed)
    seconds, found = time.process_time() - start, solution.constants.get("c") or solution(**places)
    return f"{seconds:.1f} s, error {relative(found, exact):.1e}"


def inverse(name, seed, _):
    """From measurements with 1% noise, and a first guess that is off threefold."""
    if name not in ("pendulum", "burgers"):
        return "has no constant to hide"
    (places, exact), random = truth(name), np.random.default_rng(seed)
    field, constant, count = ("q", "g", 50) if name == "pendulum" else ("u", "nu", 2000)
    rows = random.choice(len(exact), count, replace=False)
    measured = {axis: values[rows] for axis, values in places.items()}
    measured[field] = exact[rows] + 0.01 * exact.std() * random.standard_normal(count)
    constants = dict(PROBLEMS[name]["constants"])
    value = constants.pop(constant)
    problem = PROBLEMS[name] | {"constants": constants, "unknown": {constant: 3 * value}}
    solve, start = pz.solve_pinn, time.process_time()
    found = solve(**problem, measurements=measured, seed=seed).constants[constant]
    return f"{time.process_time() - start:.1f} s, {constant} off by {found / value - 1:.2%}"


def deepxde(name, seed, seconds):
    """Burgers has the network and points of DeepXDE's example. L-BFGS, the faster, starts early."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde
    import torch

    dde.config.set_default_float("float64")  # in float32, L-BFGS stalls short of the target
    dde.config.set_random_seed(seed)
    places, exact = truth(name)
    slope, curve, unknown = dde.grad.jacobian, dde.grad.hessian, []
    if name == "pendulum":
        span, points = dde.geometry.TimeDomain(0, DURATION), places["t"][:, None]
        starts = [
            dde.icbc.IC(span, lambda t: 1.0, lambda _, initial: initial),
            dde.icbc.OperatorBC(
                span, lambda t, q, _: slope(q, t), lambda t, edge: edge and t[0] < 1e-9
            ),
        ]
        equation = lambda t, q: (curve(q, t) + 0.2 * slope(q, t)) / 9.81 + torch.sin(q)  # noqa: E731
        data = dde.data.TimePDE(span, equation, starts, num_domain=128, num_boundary=2)
        network = dde.nn.FNN([1, 32, 32, 32, 1], "sin", "Glorot normal")
        network.apply_feature_transform(lambda t: 2 * t - DURATION)
    elif name == "hole":
        square, disk, k = (
            dde.geometry.Rectangle([-0.5] * 2, [0.5] * 2),
            dde.geometry.Disk([0, 0], 0.25),
            2 * np.pi,
        )
        shape, points = square - disk, np.c_[places["x"], places["y"]]

        def flux(x):
            return -4 * k * (x * np.cos(k * x) * np.sin(k * x[:, ::-1])).sum(1, keepdims=True)

        def equation(x, u):
            return (
                (curve(u, x, i=0, j=0) + curve(u, x, i=1, j=1)) / k**2
                + u
                + (k * x).sin().prod(1, True)
            )

        conditions = [
            dde.icbc.DirichletBC(
                shape, lambda x: 0, lambda x, edge: edge and square.on_boundary(x)
            ),
            dde.icbc.NeumannBC(shape, flux, lambda x, edge: edge and disk.on_boundary(x)),
        ]
        data = dde.data.PDE(shape, equation, conditions, 500, 240)
        network = dde.nn.FNN([2, 32, 32, 32, 1], "sin", "Glorot uniform")
        network.apply_feature_transform(lambda x: 4 * x)
    elif name == "diffusivity":
        box = dde.geometry.GeometryXTime(
            dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1)
        )
        unknown, seen = [dde.Variable(2.0)], np.c_[SEEN, np.ones(10)]

        def known(x):
            return np.sin(np.pi * x[:, :1]) * np.exp(-x[:, 1:])

        def equation(x, u):
            source = (-x[:, 1:]).exp() * (np.pi * x[:, :1]).sin() * (np.pi**2 - 1)
            return slope(u, x, j=1) - unknown[0] * curve(u, x, i=0, j=0) - source

        conditions = [
            dde.icbc.DirichletBC(box, known, lambda _, edge: edge),
            dde.icbc.IC(box, known, lambda _, initial: initial),
            dde.icbc.PointSetBC(seen, known(seen)),
        ]
        data = dde.data.TimePDE(box, equation, conditions, 40, 20, 10, anchors=seen)
        network = dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot uniform")
    else:
        box = dde.geometry.GeometryXTime(
            dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1)
        )
        points = np.stack([places["x"], places["t"]], 1)
        conditions = [
            dde.icbc.DirichletBC(box, lambda x: 0, lambda _, edge: edge),
            dde.icbc.IC(box, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, initial: initial),
        ]

        def equation(x, u):
            return slope(u, x, j=1) + u * slope(u, x, j=0) - NU * curve(u, x, i=0, j=0)

        data = dde.data.TimePDE(box, equation, conditions, 2540, 80, 160)
        network = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    model, start = dde.Model(data, network), time.process_time()
    model.compile("adam", lr=2e-3, external_trainable_variables=unknown, verbose=0)
    model.train(iterations=options.adam, verbose=0)
    dde.optimizers.LBFGS_options.update(iter_per_step=50, fun_per_step=100, gtol=0)
    model.compile("L-BFGS", external_trainable_variables=unknown, verbose=0)
    best, rounds = np.inf, 0
    while best > options.target and time.process_time() - start < seconds:
        rounds += 1
        if name == "burgers" and rounds % 6 == 0:  # its residual-based adaptive refinement
            pool = box.random_points(10_000)
            data.add_anchors(pool[np.abs(model.predict(pool, equation))[:, 0].argsort()[-60:]])
            model.compile("L-BFGS", verbose=0)
        model.train_step(data.train_x, None, None)  # the history of L-BFGS carries over
        paused = time.process_time()
        best = min(
            best, relative(unknown[0].item() if unknown else model.predict(points)[:, 0], exact)
        )
        start += time.process_time() - paused
    return f"{time.process_time() - start:.1f} s, best error {best:.1e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ours", "inverse", "deepxde"])
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=list(PROBLEMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=240, help="at most, for DeepXDE")
    parser.add_argument("--target", type=float, default=1e-3, help="at which DeepXDE is stopped")
    parser.add_argument("--adam", type=int, default=300, help="DeepXDE's updates before L-BFGS")
    options = parser.parse_args()
    for problem in options.problems:
        for each in options.seeds:
            result = globals()[options.method](problem, each, options.seconds)
            print(f"{options.method}, {problem}, seed {each}: {result}", flush=True)
