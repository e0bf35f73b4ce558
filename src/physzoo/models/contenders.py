"""What `auto` tries, from the families that assume the most to those that assume the least.

A family that cannot serve a system refuses to be built, and is passed over.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.models.energy.lnn import FEW_JOINTS
from physzoo.models.ensemble import Ensemble
from physzoo.models.interface import Dynamics, is_even
from physzoo.models.linear.timing import FEWEST_ROWS, Timing
from physzoo.models.table import build
from physzoo.system.channels import Angle, Momentum, Quaternion, Velocity
from physzoo.system.domains import Graph, Grid, Particles
from physzoo.system.system import System

Entries = list[tuple[str, dict[str, Any]]]  # families with their options

BASELINE, PERSISTENCE = "linear", "persistence"
POLYNOMIAL_CHANNELS = 4  # with the inputs; a polynomial in more has too many terms
NETWORKS = ("fno", "gnn")
SUMS: Entries = [(name, {"network": "auto"}) for name in NETWORKS]  # terms, then a network
SPARE = 3  # states that a network gets beyond those of its linear core
TOUCHING = 0.3  # the share of rows at a limit that rules out the smooth families
SCARCE = 8000  # measurements
WITH_PHYSICS = {"known": ["ude"], "mjcf": ["diffsim", "mujoco"]}  # tried when that option is given


def agent_contenders(data: Trajectories, only_smooth: bool) -> Entries:
    """The smooth families leave out the rows that touch a limit, so they need most not to."""
    system, (low, high) = data.system, data.system.bounds
    if system.domain:  # a network joins the terms once they leave something to learn
        return SUMS
    smooth = ["node"] if system.bodies else ["lnn", "node"]
    touching = np.concatenate([((x <= low) | (x >= high)).any(1) for x in data.x]).mean()
    rough = [] if only_smooth or not data.measured.all() else ["contact"]
    return [(name, {}) for name in (rough if rough and touching > TOUCHING else smooth + rough)]


def usual_contenders(data: Trajectories) -> Entries:
    """The linear model stands where it belongs among them."""
    system = data.system
    if system.domain:
        alone: Entries = [(name, {"path": False}) for name in NETWORKS]
        terms = [("pde", {}), ("pde", {"linear": True}), *SUMS]
        return terms * (not isinstance(system.domain, Particles)) + alone
    if is_mechanical(system):
        # Energy models know no free body, and the weights of phnn grow with the joints⁴.
        joints = 0 if system.bodies else len(system.pairs(Velocity, Momentum)[0])
        first, last = ["lnn"] * bool(joints), ["phnn"] * (0 < joints <= FEW_JOINTS)
        if system.indices(Momentum):
            first, last = first + last, []
        own: Entries = [("lnn", {"structure": "chain"})] * (1 < joints <= FEW_JOINTS)
        own += [(name, {}) for name in (*["body"] * bool(system.bodies), *first, "sindy")]
        own += [("lnn", {"structure": "chain", "memory": True})] * (joints > 1)
        return own + [(name, {}) for name in (BASELINE, "node", "nss", *last)]
    maps: Entries = [("sindy", {"integrator": "map"})] * is_coarse(data)
    # On a short, smooth log, fits of a flow with hidden state differ much, and their mean is good.
    is_scarce = data.rows * system.size <= SCARCE and not maps
    flows: Entries = [("nss", {"hidden": 1, "readout": False, "members": 4})] * is_scarce
    polynomials: Entries = [("nss", {"degree": degree, "width": 0}) for degree in (2, 3)]
    is_small = system.size + len(system.inputs) <= POLYNOMIAL_CHANNELS
    equations: Entries = [("lnn", {}), ("sindy", {}), *maps]
    return [(BASELINE, {}), *equations, ("nss", {}), *polynomials * is_small, *flows, ("node", {})]


def is_coarse(data: Trajectories) -> bool:
    """Whether some channel changes by half its spread from one row to the next."""
    runs = data.filled().x
    change = np.concatenate([np.diff(x, axis=0) for x in runs]).std(0)
    return bool((change > 0.5 * np.concatenate(runs).std(0)).any())


def is_identified(family: str, options: Mapping[str, Any], data: Trajectories) -> bool:
    """Whether it takes the innovations form, with an order that the data choose."""
    system = data.system
    if system.domain is not None or family not in (BASELINE, "nss", "latent-hnn"):
        return False
    if family == BASELINE or options.keys() & {"order", "stable"}:
        return True
    return family == "nss" and _is_plain(data) and options.keys() <= {"degree", "width"}


def other_forms(family: str, options: Mapping[str, Any], data: Trajectories) -> Entries:
    """Return the forms of a family that may take the place of its usual one, if they do better."""
    if family in NETWORKS and isinstance(data.system.domain, Grid | Graph):
        is_open = "path" not in options and options.get("network") is not False
        return [(family, {"path": False})] * is_open
    is_open = family == "latent-hnn" and not options and data.system.domain is None
    return [(family, {"stable": True})] if is_open and _has_linear_core(data) else []


def holds_linear_model(family: str, options: Mapping[str, Any], data: Trajectories) -> bool:
    """Whether it is to start from a linear model inside it, of an order that the data choose."""
    is_open = family == "rssm" and "order" not in options and data.system.domain is None
    return is_open and _has_linear_core(data)


def _has_linear_core(data: Trajectories) -> bool:
    return _is_plain(data) and max(map(len, data.t)) > FEWEST_ROWS


def _is_plain(data: Trajectories) -> bool:
    system = data.system
    return is_even(data) and not (system.derived or system.indices(Angle, Quaternion, Velocity))


def is_mechanical(system: System) -> bool:
    """Whether every state is a coordinate or an orientation, or the velocity or momentum of one."""
    paired = 2 * len(system.pairs(Velocity, Momentum)[0]) + 7 * len(system.bodies)
    return paired == system.size - len(system.derived)


@dataclass(frozen=True)
class Contender:
    family: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # ours
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's
    is_asked_for: bool = False
    timing: Timing = field(default_factory=Timing)
    is_identified: bool = False  # its order is to be found, by a cross-validation of its own

    @property
    def spare_states(self) -> int:
        """A polynomial gets none: it would extrapolate worse with them."""
        return SPARE if {**self.settings, **self.given}.get("width", 1) else 0

    @property
    def is_baseline(self) -> bool:
        return self.family in (BASELINE, PERSISTENCE)

    @property
    def label(self) -> str:
        options = {**self.settings, **self.given}
        shown = [name for name in self.settings if name not in ("order", "stable")]
        settings = ", ".join(f"{name}={options[name]}" for name in shown)
        name = f"{self.family}({settings})" if settings else self.family
        name += " from a linear model" * (self.is_identified and self.family == "latent-hnn")
        return name + " with delay" * bool(self.timing.delays and not self.is_baseline)

    def build(self, system: System) -> Dynamics:
        options = {**self.settings, **self.given}
        if (members := options.pop("members", 1)) > 1:
            one = replace(self, settings={**self.settings, "members": 1})
            model: Dynamics = Ensemble([one.build(system) for _ in range(members)])
        else:
            model = build(self.family, system, **options)
        if self.family == "sindy" and not self.is_asked_for:  # polished by simulation
            model.facts["refined"] = True
        if self.timing.lead:
            model.facts["lead"] = self.timing.lead
        return model
