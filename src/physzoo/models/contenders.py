"""What `auto` tries, from the families that assume the most to those that assume the least.

A family that cannot serve a system refuses to be built, and is passed over.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from physzoo.models.ensemble import Ensemble
from physzoo.models.interface import Dynamics
from physzoo.models.table import build
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.system import System

Entries = list[tuple[str, dict[str, Any]]]  # families with their options

BASELINE, PERSISTENCE = "linear", "persistence"
WITH_PHYSICS = {"known": "ude", "mjcf": "diffsim"}  # tried when the option that they need is given


def agent_contenders(system: System) -> Entries:
    """An agent takes the first of these that serves the system, and compares none."""
    if system.domain:  # a network joins the terms once they leave something to learn
        return usual_contenders(system)[1:]
    return [(name, {}) for name in (["node"] if system.bodies else ["lnn", "node"])]


def usual_contenders(system: System) -> Entries:
    if system.domain:
        return [("pde", {}), ("fno", {"network": "auto"}), ("gnn", {"network": "auto"})]
    if is_mechanical(system):
        # Energy models know no free body, and the weights of phnn grow with the joints⁴.
        count = 0 if system.bodies else 1 + (len(system.pairs(Velocity, Momentum)[0]) <= 4)
        return [(name, {}) for name in (*("lnn", "phnn")[:count], "sindy", "node", "nss")]
    # A polynomial in more than two channels has too many terms.
    cubic = [{"hidden": 3, "degree": 3, "width": 0, "readout": False}] * (system.size <= 2)
    latent = [("nss", options) for options in ({"hidden": 1, "readout": False}, *cubic, {})]
    return [("lnn", {}), ("sindy", {}), ("node", {}), *latent]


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
    lead: bool = False
    members: int = 1  # of an ensemble

    @property
    def is_baseline(self) -> bool:
        return self.family in (BASELINE, PERSISTENCE)

    @property
    def label(self) -> str:
        options = {**self.settings, **self.given}
        settings = ", ".join(f"{name}={options[name]}" for name in self.settings)
        name = f"{self.family}({settings})" if settings else self.family
        name = f"mean of {self.members} {name}" if self.members > 1 else name
        return name + " with lead" * (self.lead and self.family != PERSISTENCE)

    def build(self, system: System) -> Dynamics:
        if self.members > 1:
            return Ensemble([replace(self, members=1).build(system) for _ in range(self.members)])
        model = build(self.family, system, **{**self.settings, **self.given})
        if self.family == "sindy" and not self.is_asked_for:  # polished by simulation
            model.facts["refined"] = True
        return model
