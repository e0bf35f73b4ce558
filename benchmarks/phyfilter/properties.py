"""PhyFilter against SciPy and a grid search; the time of an update; learning what it finds."""

import time
import warnings

import numpy as np
from scipy import signal
from scipy.integrate import odeint

import physzoo as pz
from physzoo.filtering.phyfilter import field_residuals
from physzoo.filtering.tuning import tune

DT = 0.02
PENDULUM = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("u", limits=(-3, 3))])


def against_scipy():
    """x' = -x + 0.5 + sin 2t, of which the model knows the first term, at omega h = 0.1."""
    t, fine, worst = 0.01 * np.arange(600), 0.002 * np.arange(2996), 0.0
    x = 0.5 * (1 - np.exp(-t)) + (np.sin(2 * t) - 2 * np.cos(2 * t) + 2 * np.exp(-t)) / 5
    residuals = field_residuals(lambda x, u: -x, t, x[:, None], np.zeros((600, 0)))
    for order, terms in ((n, m) for n in range(1, 6) for m in range(1, n + 1)):
        ours, poles = pz.PhyFilter(10.0, order, terms).run(residuals, 0.01), np.poly([-10] * order)
        theirs = signal.lsim((poles[-terms:], poles), 0.5 + np.sin(2 * fine), fine)[1][5::5]
        worst = max(worst, abs(ours[:, 0] - theirs).max() / abs(theirs).max())
    print(f"Largest relative difference from SciPy, orders 1 to 5, all terms: {worst:.1e}")


def against_a_grid():
    """Three channels miss a sum of sines, each at its own pace, and are measured with noise."""

    def runs(random, count):
        t, rates = 0.01 * np.arange(801)[:, None], random.uniform(0.5, 1.5, (3, count, 1, 3))
        phases = rates * [0.7, 2, 6] * t + random.uniform(0, 7, rates.shape)
        x = (np.sin(phases) / (rates * [0.7, 2, 6])).sum(0)
        return np.diff(x + random.normal(0, 0.03, x.shape), axis=1) / 0.01, np.cos(phases).sum(0)[
            :, 1:
        ]

    cases = "both with labels", "both without", "only the search with labels"
    excess, seconds = {name: [] for name in cases}, 0.0
    for seed in range(5):
        random = np.random.default_rng(seed)
        (residuals, labels), test = runs(random, 6), runs(random, 6)

        def error(filter, residuals, labels):
            estimates = np.array([filter.run(run, 0.01) for run in residuals])
            return np.sqrt(((estimates - labels)[:, 100:] ** 2).mean((0, 1)))

        grid = np.geomspace(3, 200, 60)
        aims = {
            "labels": (residuals, labels),
            "later residuals": (residuals[:, :-2], residuals[:, 2:]),
        }
        searched = {}
        for aim, pair in aims.items():
            best = grid[np.argmin([error(pz.PhyFilter(w), *pair) for w in grid], 0)]
            searched[aim] = error(pz.PhyFilter(best), *test)
        began = time.process_time()
        tuned = [
            tune(pz.PhyFilter(5.0), residuals, [0.01] * 6, y, seed=seed) for y in (labels, None)
        ]
        seconds += time.process_time() - began
        for name, filter, aim in zip(excess, [*tuned, tuned[1]], [*aims, "labels"]):
            excess[name] += [*(100 * (error(filter, *test) / searched[aim] - 1))]
    for name, values in excess.items():
        print(f"Error over a grid search's on new runs, {name}:", end=" ")
        print(f"mean {np.mean(values):.1f}%, worst {max(values):.1f}%")
    print(f"  {seconds / 10:.1f} CPU s a tuning")


def swings(seed, load):
    """The load is a weight off the rod's axis."""
    random, t, runs = np.random.default_rng(seed), DT * np.arange(200), []
    u = random.uniform(-3, 3, (4, 20, 1)).repeat(10, 1)

    def field(x, t, torque):
        return [x[1], torque - 9.81 * np.sin(x[0]) - 0.2 * x[1] - load * np.cos(x[0])]

    for inputs in u:
        x = [random.uniform(-1, 1, 2)]
        for torque in inputs[:-1, 0]:
            x.append(odeint(field, x[-1], [0, DT], (torque,))[1])
        runs.append(x + random.normal(0, 0.002, (200, 2)))
    return pz.Trajectories(PENDULUM, [t] * 4, runs, list(u))


def online_and_absorbed():
    nominal, seen, fresh = swings(0, 0), swings(1, 2), swings(2, 2)
    for family in ("node", "lnn"):
        model = pz.fit(family, nominal)
        compensator, run = pz.Compensator(model, DT), fresh[0]
        for _ in range(2):  # the first pass compiles
            began = time.process_time()
            for x, u in zip(run.x, run.u):
                compensator(x, u)
        print(f"{family}: an update and its action take", end=" ")
        print(f"{1000 * (time.process_time() - began) / len(run.t):.2f} ms")
        filtered = pz.Filtered(model)
        models = {"plain": model, "filtered": filtered, "absorbed": filtered.absorbed(seen)}
        for name, each in models.items():
            errors = [
                (each.predict(r.t[:150], r.x[:100], r.u[:150]) - r.x[:150])[100:] for r in fresh
            ]
            print(f"  {name:9} angle error over 1 s {np.abs(errors)[..., 0].mean():.4f}", end="")
            size = 0 if each is model else np.abs(each.corrections(fresh))[:, 50:, 1].mean()
            print(f", correction {size:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    against_scipy()
    against_a_grid()
    online_and_absorbed()
