"""How long `node` takes to reach the free-run error of neural ODEs trained with Adam.

    python benchmarks/time_to_accuracy.py physzoo torchdiffeq diffrax --curves curves.json
    python benchmarks/time_to_accuracy.py diffrax --tune

The peers get what `node` gets: scaled inputs, cosines and sines of angles, q' = v, and RK4. Their
settings are the best of `--tune`, which runs on another seed. Each method's held-out error is
recorded as it trains. A peer's mark is its best error, and its time is when it first came within
10% of that. Imports are not timed; tracing and compiling are. `--curves` keeps finished runs.
"""

import argparse
import copy
import json
import signal
import sys
import time
import warnings
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import physzoo as pz
from physzoo.models.table import build

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import rigs

DT, CHECKS = 0.02, 10
OSCILLATOR = pz.System([pz.Scalar("a"), pz.Scalar("b")], [pz.Input("u")])


def van_der_pol(x, u):
    a, b = x.T
    return 2 * np.stack([b, (1 - a * a) * b - a + 0.3 * u[:, 0]], 1)


SYSTEMS = {
    "pendulum": (rigs.PENDULUM, rigs.pendulum),
    "cart-pole": (rigs.CARTPOLE, rigs.cartpole),
    "van der Pol": (OSCILLATOR, van_der_pol),
}
# Stages of (steps in a window, windows in a batch, updates).
PLANS = {
    "short": [(1, 256, 4000)],
    "long": [(12, 64, 1200)],
    "growing": [(1, 256, 1500), (12, 64, 800)],
}
# By noise: plan, learning rate and width.
TRIED = {
    0.0: [("short", 1e-2, 64), ("short", 1e-2, 32), ("long", 1e-2, 32)],
    0.01: [("short", 1e-2, 32), ("long", 1e-2, 32), ("growing", 1e-2, 32)],
}
TUNED = {0.0: ("short", 1e-2, 32), 0.01: ("short", 1e-2, 32)}


class Task:
    def __init__(self, name, noise, seed):
        system, field = SYSTEMS[name]
        self.data = rigs.simulate(system, field, runs=12, rows=200, noise=noise, seed=seed)
        self.test = rigs.simulate(system, field, runs=8, rows=100, seed=seed + 100, reach=1.0)
        self.x, self.u = np.stack(self.data.x), np.stack(self.data.u)
        self.center, self.spread = self.x.mean((0, 1)), self.x.std((0, 1))
        self.rate = np.sqrt(np.mean((np.diff(self.x, axis=1) / DT) ** 2, (0, 1)))
        self.angles = np.array(system.indices(pz.Angle), int)
        self.plain = np.setdiff1d(range(system.size), self.angles)
        self.joints = len(system.pairs(pz.Velocity)[0])
        self.sizes = system.size + len(self.angles) + 1, system.size - self.joints
        self.random = np.random.default_rng(seed)

    def field(self, xp, network, convert):
        """x' on batches, for torch or jax.numpy as `xp`."""
        center, spread, rate = map(convert, (self.center, self.spread, self.rate[self.joints :]))
        plain, angles, size = self.plain, self.angles, float(self.u.std())
        if xp is torch:
            plain, angles = torch.from_numpy(plain), torch.from_numpy(angles)

        def slope(x, u):
            turned = x[:, angles]
            seen = [((x - center) / spread)[:, plain], xp.cos(turned), xp.sin(turned), u / size]
            learned = rate * network(xp.concatenate(seen, 1))
            return xp.concatenate([x[:, self.joints : 2 * self.joints], learned], 1)

        return slope

    def batch(self, steps, size):
        runs = self.random.integers(len(self.x), size=size)
        rows = (
            self.random.integers(self.x.shape[1] - steps, size=size) + np.arange(steps + 1)[:, None]
        )
        return self.x[runs, rows].astype("f4"), self.u[runs, rows[:-1]].astype("f4")

    def train(self, plan, update, roll):
        """The curve of (seconds, error) while `update(x, u)` follows the plan."""
        x, u = (np.stack(part, 1) for part in (self.test.x, self.test.u))
        curve, begin = [], time.process_time()
        for steps, size, updates in plan:
            for _ in range(CHECKS):
                for _ in range(updates // CHECKS):
                    loss = update(*self.batch(steps, size))
                float(loss)  # JAX runs ahead until a value is asked for
                now = time.process_time()
                path = np.asarray(roll(x[0].astype("f4"), u[:-1].astype("f4")))
                error = np.sqrt(np.mean(((path - x) / x.std((0, 1))) ** 2))
                curve.append((now - begin, float(error)))
                begin += time.process_time() - now
        return curve


def with_torchdiffeq(task, plan, rate, width):
    from torchdiffeq import odeint

    torch.manual_seed(0)
    layers = [torch.nn.Linear(task.sizes[0], width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
    network = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, task.sizes[1]))
    slope = task.field(torch, network, lambda a: torch.tensor(a, dtype=torch.float32))
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, sum(s[2] for s in plan))
    spread = torch.tensor(task.spread, dtype=torch.float32)

    def roll(start, u):
        start, u = torch.as_tensor(start), torch.as_tensor(u)
        # Time is counted in steps. `perturb` keeps the next input out of each step.
        grid, options = torch.arange(len(u) + 1.0), {"perturb": True}
        return odeint(
            lambda t, x: DT * slope(x, u[int(t)]), start, grid, method="rk4", options=options
        )

    def update(x, u):
        loss = ((roll(x[0], u) - torch.from_numpy(x)) / spread / (DT * len(u))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    return task.train(plan, update, torch.no_grad()(roll))


def with_diffrax(task, plan, rate, width):
    import diffrax
    import equinox
    import jax
    import jax.numpy as jnp
    import optax

    network = equinox.nn.MLP(*task.sizes, width, 2, jnp.tanh, key=jax.random.key(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, sum(s[2] for s in plan)))
    carried = [network, optimizer.init(equinox.filter(network, equinox.is_array))]

    class RK4(diffrax.AbstractSolver):  # diffrax has none, and its Tsit5 takes six evaluations
        term_structure, interpolation_cls = diffrax.ODETerm, diffrax.LocalLinearInterpolation

        def init(self, terms, t0, t1, y0, args):
            return None

        def func(self, terms, t0, y0, args):
            return terms.vf(t0, y0, args)

        def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
            a = terms.vf(t0, y0, args)
            b = terms.vf(t0, y0 + a / 2, args)
            c = terms.vf(t0, y0 + b / 2, args)
            y1 = y0 + (a + 2 * b + 2 * c + terms.vf(t0, y0 + c, args)) / 6
            return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    @equinox.filter_jit
    def roll(network, start, u):
        slope = task.field(jnp, jax.vmap(network), jnp.asarray)
        term = diffrax.ODETerm(lambda t, x, _: DT * slope(x, u[t.astype(int)]))
        settings = {
            "saveat": diffrax.SaveAt(t0=True, steps=True),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=len(u)),
            "max_steps": len(u),
        }
        return diffrax.diffeqsolve(term, RK4(), 0.0, float(len(u)), 1.0, start, **settings).ys

    @equinox.filter_jit
    def step(network, moments, x, u):
        def misfit(network):
            return jnp.mean(((roll(network, x[0], u) - x) / task.spread / (DT * len(u))) ** 2)

        loss, gradient = equinox.filter_value_and_grad(misfit)(network)
        change, moments = optimizer.update(gradient, moments)
        return loss, equinox.apply_updates(network, change), moments

    def update(x, u):
        loss, *carried[:] = step(*carried, x, u)
        return loss

    return task.train(plan, update, lambda start, u: roll(carried[0], start, u))


def with_physzoo(task, *_):
    """A default fit, whose weights a timer copies as it goes."""
    torch.manual_seed(0)
    moments, begin = [], time.process_time()
    model = build("node", task.data.system)

    views = {name: value.numpy() for name, value in model.state_dict().items()}

    def note(*_):  # in NumPy, because it may interrupt a trace of torch
        moments.append((time.process_time() - begin, copy.deepcopy(views), dict(model.facts)))

    signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, 0.05, 0.05)
    with mock.patch("physzoo.fitting.fit.build", return_value=model):  # to watch it from here
        pz.fit("node", task.data)
    signal.setitimer(signal.ITIMER_PROF, 0)
    note()
    curve = []
    for index, (seconds, weights, facts) in enumerate(moments):
        if not curve or seconds > 1.15 * curve[-1][0] or index == len(moments) - 1:
            model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
            model.facts = facts
            try:
                curve.append((seconds, rigs.free_run_error(model, task.test)))
            except pz.PhyszooError:
                curve.append((seconds, np.inf))
    return curve


METHODS = {"physzoo": with_physzoo, "torchdiffeq": with_torchdiffeq, "diffrax": with_diffrax}


def report(curves):
    print("| system | noise | peer | its error | its time |", end=" ")
    print("`node` passes it | stays under | whole fit |")
    print("|---" * 8 + "|")
    for name, noise, peer in product(SYSTEMS, TUNED, ("torchdiffeq", "diffrax")):
        theirs, ours = (curves.get(f"{who}/{name}/{noise}") for who in (peer, "physzoo"))
        if theirs and ours:
            mark = min(error for _, error in theirs)
            their_time = next(seconds for seconds, error in theirs if error <= 1.1 * mark)
            our_time = next((seconds for seconds, error in ours if error <= mark), np.inf)
            above = [index for index, (_, error) in enumerate(ours) if not error <= mark]
            settled = [*ours, (np.inf, 0)][max(above, default=-1) + 1][0]
            print(
                f"| {name} | {noise:.0%} | {peer} | {mark:.2g} | {their_time:.1f} s | "
                f"{our_time:.2f} s, {their_time / our_time:.0f}x | "
                f"{settled:.2f} s, {their_time / settled:.0f}x | "
                f"{ours[-1][1]:.2g} in {ours[-1][0]:.1f} s |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="*", choices=METHODS)
    parser.add_argument("--curves", type=Path)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if arguments.tune:
        for method, noise in product(arguments.methods, TRIED):
            for plan, *settings in TRIED[noise]:
                curve = METHODS[method](Task("cart-pole", noise, 0), PLANS[plan], *settings)
                print(method, noise, plan, *settings, *min(curve, key=lambda p: p[1]), flush=True)
        return
    kept = arguments.curves
    curves = json.loads(kept.read_text()) if kept and kept.exists() else {}
    pz.fit("lnn", rigs.simulate(rigs.PENDULUM, rigs.pendulum, rows=50))  # imports what a fit needs
    for method, name, noise in product(arguments.methods, SYSTEMS, TUNED):
        plan, *settings = TUNED[noise]
        task = Task(name, noise, arguments.seed)
        curves[f"{method}/{name}/{noise}"] = METHODS[method](task, PLANS[plan], *settings)
        if kept:
            kept.write_text(json.dumps(curves))
    report(curves)


if __name__ == "__main__":
    main()
