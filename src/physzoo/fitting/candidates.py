"""What `auto` tries, from the families that assume the most to those that assume the least."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.models.interface import Dynamics
from physzoo.models.table import build, family_class, option_names
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.system import System

Entries = tuple[tuple[str, dict[str, Any]], ...]

# A family that cannot serve a system refuses to be built, and is passed over.
MECHANICAL: Entries = (("lnn", {}), ("phnn", {}), ("sindy", {}), ("node", {}), ("nss", {}))
GENERAL: Entries = (
    ("lnn", {}),
    ("sindy", {}),
    ("node", {}),
    ("nss", {"hidden": 1, "readout": False}),
    ("nss", {"hidden": 3, "degree": 3, "width": 0, "readout": False}),
    ("nss", {}),
)
FIELDS: Entries = (("fno", {}), ("gnn", {}))
# These are tried when the option that they cannot do without is given.
WITH_PHYSICS = {"known": "ude", "mjcf": "diffsim"}
BASELINE, PERSISTENCE = "linear", "persistence"
MOST_MONOMIAL_CHANNELS = 2  # a polynomial in more has too many terms
MOST_PHNN_JOINTS = 4  # its weights grow with the fourth power of the joints
REGRESSIONS, MOST_REFINED = ("sindy",), 300  # polished by simulation, up to so many parameters
LAGS = 8


@dataclass(frozen=True)
class Contender:
    family: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # ours
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's
    is_asked_for: bool = False
    lead: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.family in (BASELINE, PERSISTENCE)

    @property
    def label(self) -> str:
        options = {**self.settings, **self.given}
        settings = ", ".join(f"{name}={options[name]}" for name in self.settings)
        name = f"{self.family}({settings})" if settings else self.family
        return name + " with lead" * (self.lead and self.family != PERSISTENCE)

    def build(self, system: System) -> Dynamics:
        model = build(self.family, system, **{**self.settings, **self.given})
        size = sum(parameter.numel() for parameter in model.parameters())
        if self.family in REGRESSIONS and not self.is_asked_for and size <= MOST_REFINED:
            model.facts["refined"] = True
        return model


def candidates(
    data: Trajectories, families: Sequence[str] | None, options: Mapping[str, Any], lead: bool
) -> list[Contender]:
    """The linear baseline comes first."""
    system = data.system
    if families is None:
        asked = [family for option, family in WITH_PHYSICS.items() if option in options]
        usual = FIELDS if system.domain else MECHANICAL if is_mechanical(system) else GENERAL
    else:
        asked, usual = [families] if isinstance(families, str) else list(families), ()
        if not asked:
            raise PhyszooError("Name at least one family.")
    may_lead = (
        families is None
        and not (lead or is_mechanical(system) or system.domain or any(system.delays))
        and inputs_lead(data)
    )
    leads = (False, True) if may_lead else (lead,)
    entries = [] if system.domain else [Contender(BASELINE, lead=led) for led in leads]
    accepted = set()
    for family, settings in [*((family, {}) for family in asked), *usual]:
        if "degree" in settings and system.size > MOST_MONOMIAL_CHANNELS:
            continue
        if (
            family == "phnn"
            and family not in asked
            and len(system.pairs(Velocity, Momentum)[0]) > MOST_PHNN_JOINTS
        ):
            continue
        names = option_names(family_class(family), system)
        accepted.update(names)
        given = {name: value for name, value in options.items() if name in names}
        for led in leads if "hidden" in names else (lead,):
            entries.append(Contender(family, settings, given, family in asked, led))
    for option in options.keys() - accepted:
        raise unknown("option", option, sorted(accepted))
    return entries


def is_mechanical(system: System) -> bool:
    """Whether every channel is a coordinate, or the velocity or momentum of one."""
    return 2 * len(system.pairs(Velocity, Momentum)[0]) == system.size - len(system.derived)


def inputs_lead(data: Trajectories) -> bool:
    """Whether a row's own inputs explain much of what the rows before it leave unexplained."""
    if not data.system.inputs:
        return False
    blocks, size, inputs = [], int(data.measured.sum()), len(data.system.inputs)
    for run in data.filled():
        rows = np.hstack([run.x[:-1, data.measured], run.u[:-1]])[: 20_000 // len(data) + 100]
        if len(rows) > LAGS:
            blocks.append(
                np.hstack([rows[LAGS - lag : len(rows) - lag] for lag in range(LAGS + 1)])
            )
    if sum(map(len, blocks)) < 10 * LAGS * (size + inputs):
        return False
    block = np.concatenate(blocks)
    block = (block - block.mean(0)) / np.maximum(block.std(0), 1e-300)
    target = block[:, :size]
    without, with_own = (
        np.std(target - causes @ np.linalg.lstsq(causes, target)[0], axis=0)
        for causes in (block[:, size + inputs :], block[:, size:])
    )
    return bool((with_own < 0.8 * without).any())
