"""`fit`: the one way from runs to a model, whatever the family."""

import copy
from typing import Any

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.errors import PhyszooError
from physzoo.fitting.gradient import fit_gradient
from physzoo.fitting.second_order import fit_second_order
from physzoo.models.table import build
from physzoo.runtime import one_thread, seeded, usable_device


def fit(
    model: str | Dynamics,
    data: Trajectories,
    *,
    seed: int = 0,
    device: str = "cpu",
    progress: bool = False,
    **options: Any,
) -> Dynamics:
    """Fit a family, chosen by name with its `options`; or a copy of a model, from where it is."""
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"fit needs Trajectories, not {type(data).__name__}.")
    with seeded(seed):
        if not isinstance(model, Dynamics):
            model = build(model, data.system, **options)
        elif options:
            raise PhyszooError(f"{', '.join(options)}: options are for a new model, given by name.")
        else:
            model = copy.deepcopy(model)
        if (model.system.names, model.system.input_names) != (
            data.system.names,
            data.system.input_names,
        ):
            raise PhyszooError(
                f"The model's channels are {model.system.names + model.system.input_names}, "
                f"and the data's are {data.system.names + data.system.input_names}."
            )
        model.to(usable_device(device))
        learn(model, data, Effort(seed, progress, warm="step" in model.facts))
    return model.eval()


def learn(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    """Fit in place. Contacts with the limits are left out: they are `Projected`'s to model."""
    data = data.away_from_limits()
    if not effort.warm:
        model.adapt(data)
    learner = model.learner()
    if callable(learner):
        learner(data, effort)
    elif learner == "gradient":
        fit_gradient(model, data, effort)
    else:
        with one_thread():
            fit_second_order(model, data, effort)
