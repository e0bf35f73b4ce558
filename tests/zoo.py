"""Every family and wrapper, on a system that it serves, with random weights."""

from functools import cache

import bodies
import numpy as np
import torch
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.fitting.learning import learn
from physzoo.models.fit_options import FitOptions
from physzoo.models.table import FAMILIES, build
from physzoo.runtime import seeded

DT = 0.02
RING = pz.Graph([(i, (i + 1) % 8) for i in range(8)], np.arange(8.0)[:, None])
LINE = pz.Grid((8,), (1.0,))
DOMAINS = {"pde": LINE, "fno": LINE, "gnn": RING}
SWING = """<mujoco><worldbody><body><joint axis="0 1 0" damping="0.2"/>
<geom size="0.1" pos="0 0 -1" mass="1"/></body></worldbody></mujoco>"""
WRAPPERS = {
    "ensemble": lambda: pz.Ensemble([scrambled("lnn"), scrambled("node")]),
    "ensemble with hidden states": lambda: pz.Ensemble([scrambled("nss"), scrambled("mlp")]),
    "filtered": lambda: pz.Filtered(scrambled("node")),
    "projected": lambda: pz.Projected(scrambled("rssm")),
    "all three": lambda: pz.Projected(pz.Filtered(pz.Ensemble([scrambled("ude")] * 2))),
}
NAMES = [*FAMILIES, *WRAPPERS]


@cache
def runs(domain=None, noise=0.0):
    if domain is None:
        return simulate(PENDULUM, pendulum, runs=3, rows=60, noise=noise)
    t, places = DT * np.arange(20), np.arange(8) * np.pi / 4
    waves = [np.exp(-t)[:, None] * np.sin(places + 3 * t[:, None] + phase) for phase in range(3)]
    return pz.Trajectories(pz.System([pz.Scalar("heat")], domain=domain), [t] * 3, waves)


@cache
def flights():
    return bodies.flown(bodies.DRONE, bodies.drone, runs=3, rows=60)


def runs_of(model):
    return flights() if model.system.bodies else runs(model.system.domain)


def scrambled(name, data=None, size=0.1, seed=0, **options):
    """A model with the data's scales, and no weight left at a special value such as zero.

    Noise keeps the hidden state of `nss` in use.
    """
    options |= {"mjcf": SWING} if name == "mujoco" else {}
    data = data or (
        flights() if name == "body" else runs(DOMAINS.get(name), 0.02 * (name == "nss"))
    )
    size = 0.003 if name in DOMAINS else size  # their weights are of cubic terms, in one step
    with seeded(seed), torch.no_grad():
        model = build(name, data.system, **options)
        model.adapt(data)
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    return model.eval()


def quickly(model, data, penalties=(), updates=None, **options):
    """Fitted as the learning loop does it, without the long windows and checks of `fit`."""
    with seeded(0):
        model = build(model, data.system, **options) if isinstance(model, str) else model
        learn(model, data, FitOptions(quick=True, penalties=tuple(penalties), updates=updates))
    return model.eval()


def make(name):
    return WRAPPERS[name]() if name in WRAPPERS else scrambled(name)


def sample(model, count=3, row=5):
    """States and inputs from the runs that the model was scaled on."""
    data = runs_of(model)
    return (model.tensor(np.stack(part)[:count, row]) for part in (data.x, data.u))
