"""The contenders of a comparison, given the data and the user's options."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.models.contenders import (
    BASELINE,
    WITH_PHYSICS,
    Contender,
    is_mechanical,
    usual_contenders,
)
from physzoo.models.table import family_class, option_names

LAGS = 8


def candidates(
    data: Trajectories, families: Sequence[str] | None, options: Mapping[str, Any], lead: bool
) -> list[Contender]:
    """The linear baseline comes first."""
    system = data.system
    if families is None:
        asked = [family for option, family in WITH_PHYSICS.items() if option in options]
        usual = usual_contenders(system)
    else:
        asked, usual = [families] if isinstance(families, str) else list(families), []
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
        names = option_names(family_class(family), system)
        accepted.update(names)
        given = {name: value for name, value in options.items() if name in names}
        for led in leads if "hidden" in names else (lead,):
            entries.append(Contender(family, settings, given, family in asked, led))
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
