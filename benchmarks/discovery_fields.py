"""`discover` on fields with noise of 2% of their spread: python benchmarks/discovery_fields.py

The fields are made on a grid twice as fine. The last figure is the error of a
free run over the first quarter of another start, as a share of the spread.
"""

import argparse
import time

import numpy as np
from scipy import fft

import physzoo as pz
from physzoo.data.simulated_fields import random_fields
from physzoo.data.simulated_graphs import runge_kutta
from physzoo.system.equations import Expression

# name: (terms, length, points, duration, rows)
EQUATIONS = {
    "Burgers": ({"u*u_x": -1, "u_xx": 0.05}, 2 * np.pi, 128, 3, 150),
    "Kuramoto-Sivashinsky": ({"u*u_x": -1, "u_xx": -1, "u_xxxx": -1}, 50, 128, 80, 320),
    "Korteweg-de Vries": ({"u*u_x": -6, "u_xxx": -1}, 30, 128, 3, 150),
    "Allen-Cahn": ({"u": 1, "u**3": -1, "u_xx": 0.2}, 20, 128, 4, 100),
}


def simulated(terms, length, points, duration, rows, random):
    """An integrating factor takes the linear derivatives out of each step."""
    k, t = (
        2j * np.pi * fft.rfftfreq(2 * points, length / (2 * points)),
        np.linspace(0, duration, rows),
    )
    linear = sum(terms.get(f"u_{'x' * order}", 0) * k**order for order in (2, 3, 4))
    modes = np.zeros_like(k)
    modes[1:5] = points * 0.4 * random.standard_normal((4, 2)) @ [1, 1j]

    def rest(modes):
        u = fft.irfft(modes)
        reaction = fft.rfft(terms.get("u", 0) * u + terms.get("u**3", 0) * u**3)
        return reaction + terms.get("u*u_x", 0) * k * fft.rfft(u**2) / 2

    h, fields = t[1] / 12, []
    half = np.exp(h * linear / 2)
    for _ in t:
        fields.append(fft.irfft(modes)[::2])
        for _ in range(12):
            a = rest(modes)
            b = rest(half * (modes + h / 2 * a))
            c = rest(half * modes + h / 2 * b)
            d = rest(half * (half * modes + h * c))
            modes = half * (half * (modes + h / 6 * a) + h / 3 * (b + c)) + h / 6 * d
    return t, np.array(fields)[..., None]


# name: the terms of each channel, on a periodic square of side 12, over 4 s
PLANES = {
    "lambda-omega": {
        "u": {"(u_xx + u_yy)": 0.1, "u": 1, "u**3": -1, "u*v**2": -1, "u**2*v": 1, "v**3": 1},
        "v": {"(v_xx + v_yy)": 0.1, "v": 1, "v**3": -1, "u**2*v": -1, "u*v**2": -1, "u**3": -1},
    },
    "Burgers on a plane": {
        "u": {"(u_xx + u_yy)": 0.2, "u*u_x": -1, "v*u_y": -1},
        "v": {"(v_xx + v_yy)": 0.2, "u*v_x": -1, "v*v_y": -1},
    },
}


def plane(name, random, points=48, rows=80):
    waves = (
        2j
        * np.pi
        * np.array(np.meshgrid(*[fft.fftfreq(2 * points, 6 / points)] * 2, indexing="ij"))
    )
    factors = {"x": waves[0], "y": waves[1], "xx": waves[0] ** 2, "yy": waves[1] ** 2}
    sides = [" + ".join(f"{c}*{term}" for term, c in own.items()) for own in PLANES[name].values()]
    sides = [
        Expression(text, [*"uv", *(f"{n}_{d}" for n in "uv" for d in factors)]) for text in sides
    ]

    def rate(x):
        values, spectra = dict(zip("uv", x)), dict(zip("uv", fft.fft2(x)))
        used = {name for side in sides for name in side.names if "_" in name}
        values |= {name: fft.ifft2(factors[name[2:]] * spectra[name[0]]).real for name in used}
        return np.stack([side.numpy(values) for side in sides])

    states = [0.6 * random_fields(2, (2 * points,) * 2, int(random.integers(2**31)), reach=2)]
    for _ in range(rows - 1):
        states.append(runge_kutta(rate, states[-1], 4 / rows, 1 + points**2 // (5 * rows)))
    system = pz.System([pz.Scalar("u"), pz.Scalar("v")], domain=pz.Grid((points,) * 2, (12, 12)))
    return system, 4 / rows * np.arange(rows), np.moveaxis(states, 1, -1)[:, ::2, ::2]


def misfit(found, name):
    """The worst relative error of a constant, or infinity if the terms are others."""
    values = {(term["equation"][0], term["term"]): term["value"] for term in found.terms}
    wanted = {(side, term): c for side, own in PLANES[name].items() for term, c in own.items()}
    is_exact = values.keys() == wanted.keys()
    return max(abs(values[key] / c - 1) for key, c in wanted.items()) if is_exact else np.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--noise", type=float, default=0.02)
    options = parser.parse_args()
    for name, (terms, length, points, *clock) in EQUATIONS.items():
        system = pz.System([pz.Scalar("u")], domain=pz.Grid((points,), (length,)))
        for seed in options.seeds:
            random = np.random.default_rng(seed)
            (t, x), (_, other) = (simulated(terms, length, points, *clock, random) for _ in "ab")
            x += options.noise * x.std() * random.standard_normal(x.shape)
            began = time.process_time()
            found = pz.discover(pz.Trajectories(system, [t], [x]))
            seconds = time.process_time() - began
            values = {term["term"]: term["value"] for term in found.terms}
            worst = max(abs(values.get(term, 0) / value - 1) for term, value in terms.items())
            t, other = t[: len(t) // 4], other[: len(t) // 4]
            error = np.sqrt(np.mean((found.predict(t, other[:1]) - other) ** 2)) / other.std()
            structure = "exact" if values.keys() == terms.keys() else found.text["u"]
            print(f"{name}: {seconds:.1f} s, {found.verdict}, {structure}", end=", ")
            print(f"constants within {worst:.1%}, free run {error:.4f}")
    for name in PLANES:
        for seed in options.seeds:
            system, t, x = plane(name, random := np.random.default_rng(seed))
            x += options.noise * x.std() * random.standard_normal(x.shape)
            began, found = time.process_time(), pz.discover(pz.Trajectories(system, [t], [x]))
            print(f"{name}: {time.process_time() - began:.1f} s, {found.verdict}", end=", ")
            print(f"constants within {misfit(found, name):.1%}")
