"""`fit`: the one way from runs to a model, whatever the family."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from physzoo.data.splitting import held_out
from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import aligned
from physzoo.fitting.compare import ranked
from physzoo.fitting.graphs import fit_graphs
from physzoo.fitting.learning import checked, conclude, learn
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.table import build
from physzoo.runtime import seeded, usable_device


def fit(
    model: str | Dynamics,
    data: Trajectories | Sequence[Trajectories],
    *,
    seed: int = 0,
    holdout: float = 0.2,
    lead: bool = False,
    penalties: Sequence[Any] = (),
    device: str = "cpu",
    devices: int = 1,
    updates: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Dynamics:
    """Fit a family, chosen by name with its `options`; or a copy of a model, from where it is.

    "auto" takes the best of the families that suit the system. A share `holdout` of the data
    decides when to stop and how wide the bands are, and is fitted last. With `lead`, each step
    takes the input that is logged at its end. A list of data, one for each graph or grid, is fitted
    whole.
    """
    fitting = FitOptions(
        seed, progress, penalties=tuple(penalties), devices=devices, updates=updates
    )
    if isinstance(data, list | tuple):
        if lead:
            raise PhyszooError("lead takes one Trajectories. Shift the inputs with data.led().")
        return fit_graphs(model, data, fitting, device, options)
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"fit needs Trajectories, not {type(data).__name__}.")
    if isinstance(model, str) and model == "auto":
        return ranked(data, None, fitting, holdout, lead, device, options).best
    with seeded(seed):
        if not isinstance(model, Dynamics):
            model = build(model, data.system, **options)
        elif options:
            raise PhyszooError(f"{', '.join(options)}: options are for a new model, given by name.")
        else:
            model = copy.deepcopy(model)
        model.to(usable_device(device))
        if lead:
            model.facts["lead"] = True
        data, notes = checked(data)
        data = aligned(model, data)
        fitted, held = held_out(data, holdout)
        fitting = replace(fitting, warm="step" in model.facts, held_out=held)
        learn(model, fitted, fitting)
        return conclude(model, data, fitted, fitting, notes)
