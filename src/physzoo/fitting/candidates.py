"""What `auto` tries, from the families that assume the most to those that assume the least."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.models.table import _option_names, family_class
from physzoo.system.channels import Momentum, Velocity

# A family that cannot serve a system refuses to be built, and is passed over.
MECHANICAL = (("lnn", {}), ("phnn", {}), ("sindy", {}), ("node", {}))
GENERAL = (
    ("lnn", {}),
    ("sindy", {}),
    ("node", {}),
    ("nss", {"degree": 3, "width": 1, "readout": False}),
    ("nss", {"hidden": 1, "width": 4}),
    ("nss", {}),
)
FIELDS = (("fno", {}), ("gnn", {}))
# These are tried when the option that they cannot do without is given.
WITH_PHYSICS = {"known": "ude", "mjcf": "diffsim"}
LAGS = 8


@dataclass(frozen=True)
class Candidate:
    family: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # ours
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's
    is_asked_for: bool = False
    may_lead: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {**self.settings, **self.given}

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={self.options[name]}" for name in self.settings)
        return f"{self.family}({settings})" if settings else self.family


def candidates(
    data: Trajectories, families: Sequence[str] | None, options: Mapping[str, Any]
) -> list[Candidate]:
    system = data.system
    is_mechanical = 2 * len(system.pairs(Velocity, Momentum)[0]) == system.size
    if families is None:
        asked = [family for option, family in WITH_PHYSICS.items() if option in options]
        usual = FIELDS if system.domain else MECHANICAL if is_mechanical else GENERAL
    else:
        asked, usual = [families] if isinstance(families, str) else list(families), ()
        if not asked:
            raise PhyszooError("Name at least one family.")
    entries, accepted = [], set()
    for family, settings in [*((family, {}) for family in asked), *usual]:
        names = _option_names(family_class(family))
        accepted.update(names)
        given = {name: value for name, value in options.items() if name in names}
        may_lead = "hidden" in names and families is None
        entries.append(Candidate(family, settings, given, family in asked, may_lead))
    for option in options.keys() - accepted:
        raise unknown("option", option, sorted(accepted))
    return entries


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
