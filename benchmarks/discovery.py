"""`discover` with default settings on ODEBench and on other systems, beside a swept PySINDy.

    python benchmarks/discovery.py odebench            # needs $PHYSZOO_DATA/odebench/odebench.json
    python benchmarks/discovery.py held-out --peer

One run of 512 points on [0, 10] is given, each value times 1 + noise · N(0, 1). A system counts
when a free run has a variance-weighted R² over 0.9: from the same start (reconstructs) or from an
unseen one (generalises). A structure is exact if some constants make it the true field and none is
idle. PySINDy is swept over degree, sines, threshold and smoothing, and chosen by simulation.
"""

import argparse
import json
import os
import time
import warnings
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import sympy
from discovery_systems import DEVELOPMENT, HELD_OUT, OUTSIDE
from scipy.integrate import odeint
from scipy.optimize import least_squares

import physzoo as pz

T = np.linspace(0, 10, 512)


def odebench():
    path = Path(os.environ.get("PHYSZOO_DATA", "data")) / "odebench" / "odebench.json"
    if not path.exists():
        raise SystemExit(f"Skipped: {path} is absent. Set PHYSZOO_DATA.")
    return {
        f"{row['id']} {row['name'][:24]}": (row["rhs_substituted"], *row["initial_conditions"])
        for row in json.loads(path.read_text())
    }


def solved(field, start, **tolerances):
    path, report = odeint(lambda x, _: field(x), start, T, full_output=True, **tolerances)
    return path if report["message"].startswith("Integration successful") else np.nan * path


def r2(predicted, true):
    score = 1 - np.sum((predicted - true) ** 2) / np.sum((true - true.mean(0)) ** 2)
    return score if np.isfinite(score) else -np.inf


def is_exact(found, true, symbols, points):
    for mine, right in zip(found, true):
        constants, guess = [], []

        def freed(part, constants=constants, guess=guess):
            if not part.is_Float:
                return part.func(*map(freed, part.args)) if part.args else part
            constants.append(sympy.Dummy())
            guess.append(float(part))
            return constants[-1]

        terms = [freed(term) for term in sympy.Add.make_args(mine)]
        values = sympy.lambdify([symbols, constants], terms)
        target = sympy.lambdify([symbols], right)(points.T) + 0 * points[:, 0]
        scale = np.abs(target).max() or 1

        def parts(shares, values=values, guess=guess, target=target, scale=scale):
            return np.broadcast_arrays(target, *values(points.T, shares * guess))[1:] / scale

        def misses(shares, parts=parts, target=target, scale=scale):
            return np.nan_to_num(parts(shares).sum(0) - target / scale, nan=9).clip(-9, 9)

        shares = np.ones(len(guess))
        if guess:
            shares = least_squares(misses, shares, method="lm", max_nfev=300).x
        if np.abs(misses(shares)).max() > 1e-8 or np.abs(parts(shares)).max(1).min() < 1e-7:
            return False
    return True


def ours(x, names):
    found = pz.discover(pz.Trajectories(pz.System(list(map(pz.Scalar, names))), [T], [x]))

    def predict(start):
        try:
            return found.predict(T, [start])
        except pz.PhyszooError:
            return np.nan

    return predict, lambda: list(found.equations.values()), found.verdict


def pysindy(x, names):
    import pysindy as ps

    best = -np.inf, None, None
    for window in (11, 41):
        smoother = ps.SmoothedFiniteDifference(smoother_kws={"window_length": window})
        rates, smooth = smoother(x, T), smoother.smoothed_x_
        for degree, has_sines in product((1, 2, 3), (False, True)):
            library = ps.PolynomialLibrary(degree)
            library = library + ps.FourierLibrary() if has_sines else library
            columns = np.asarray(library.fit_transform(smooth))
            terms = [name.replace(" ", "*") for name in library.get_feature_names(names)]
            terms = list(map(sympy.sympify, terms))
            values = sympy.lambdify([sympy.symbols(names)], terms, "math")
            for threshold in (0.003, 0.02, 0.08, 0.25):
                weight = ps.STLSQ(threshold).fit(columns, np.asarray(rates)).coef_

                def field(state, weight=weight, values=values):
                    return weight @ values(np.clip(state, -1e6, 1e6))

                score = r2(solved(field, smooth[0], rtol=1e-5, mxstep=100), x)
                if score > best[0] or best[1] is None:
                    best = score, field, (weight, terms)
    weight, terms = best[2]
    equations = [sympy.Add(*(c * term for c, term in zip(row, terms) if c)) for row in weight]
    return lambda start: solved(best[1], start), lambda: equations, "no verdict"


def main():
    suites = {
        "odebench": odebench,
        "held-out": lambda: HELD_OUT,
        "development": lambda: DEVELOPMENT,
        "outside": lambda: OUTSIDE,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--peer", action="store_true", help="run PySINDy instead")
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.05])
    parser.add_argument("--only", type=int, nargs="+", help="places in the suite, from 1")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    method = pysindy if options.peer else ours
    method(np.exp(-T)[:, None], ["x_0"])  # imports are not timed
    for noise in options.noise:
        totals, seconds = Counter(), []
        for place, (name, (texts, *starts)) in enumerate(suites[options.suite]().items(), 1):
            if options.only and place not in options.only:
                continue
            names = [f"x_{i}" for i in range(len(texts))]
            symbols, true = sympy.symbols(names), list(map(sympy.sympify, texts))
            field = sympy.lambdify([symbols], true)
            runs = [solved(field, start, rtol=1e-10, atol=1e-12, mxstep=9999) for start in starts]
            random = np.random.default_rng([options.seed, place])
            began = time.process_time()
            predict, equations, verdict = method(
                runs[0] * (1 + noise * random.standard_normal(runs[0].shape)), names
            )
            seconds.append(time.process_time() - began)
            scores = [r2(predict(start), run) for start, run in zip(starts, runs)]
            points = np.concatenate(runs)[::8]
            exact = is_exact(equations(), true, symbols, points)
            totals.update(reconstructs=int(scores[0] > 0.9), generalises=int(scores[1] > 0.9))
            totals.update(
                {"exact": int(exact), f"{verdict}, {'exact' if exact else 'not exact'}": 1}
            )
            shown = "exact" if exact else [sympy.N(side, 3) for side in equations()]
            marks = " ".join(f"{max(score, -9):5.2f}" for score in scores)
            print(
                f"{place:2} {name:27} {seconds[-1]:4.1f} s {marks} {verdict:11} {shown}", flush=True
            )
        print(f"noise {noise}, of {len(seconds)}: {dict(sorted(totals.items()))}")
        print(f"CPU seconds: median {np.median(seconds):.2f}, mean {np.mean(seconds):.2f}")


if __name__ == "__main__":
    main()
