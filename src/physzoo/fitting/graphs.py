"""One model from runs on several graphs, or on several resolutions of a grid."""

from collections.abc import Mapping, Sequence
from typing import Any

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.threads import threads_for
from physzoo.errors import PhyszooError
from physzoo.fitting.candidates import Contender, buildable, candidates
from physzoo.fitting.diagnostics import cleaned, warned
from physzoo.fitting.scores import CLEARLY
from physzoo.fitting.validation import validate
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.runtime import seeded, usable_device


def fit_graphs(
    family: Any,
    data: Sequence[Trajectories],
    fitting: FitOptions,
    device: str,
    options: Mapping[str, Any],
) -> Dynamics:
    """The model lies on the first domain; `model.on(domain)` moves it.

    "auto" goes on to a network only if the terms of a sparse PDE leave something to learn, and
    keeps the first model that no other clearly beats on held-out rollouts.
    """
    if not data or not all(isinstance(runs, Trajectories) and runs.system.domain for runs in data):
        raise PhyszooError(
            "fit needs Trajectories, or a list of them with one for each graph or grid."
        )
    system = data[0].system
    for index, runs in enumerate(data):
        if (runs.system.state, runs.system.inputs) != (system.state, system.inputs):
            raise PhyszooError(f"Data set {index} has other channels than data set 0.")
    data, found = zip(*(cleaned(runs.away_from_limits()) for runs in data))
    notes = warned(note for each in found for note in each)
    entries = [Contender(family, given=options, is_asked_for=True)]
    if family == "auto":
        entries = buildable(candidates(data[0], None, options, False), data[0], [], False)
    if not entries:
        raise PhyszooError("No family can serve these channels on this domain.")
    fits = []
    for entry in entries:
        with seeded(fitting.seed):
            model = entry.build(system).to(usable_device(device))
            with threads_for(model):
                model.adapt(data[0])
                model.learn_together(data, fitting)
        fits.append(model)
        if model.facts.get("complete"):
            break
    else:
        least = min(fit.facts.get("rollout_error", 0) for fit in fits)
        model = next(fit for fit in fits if CLEARLY * fit.facts.get("rollout_error", 0) <= least)
    with threads_for(model):
        notes += warned(validate(model.eval(), data[0]).notes)
    model.facts["notes"] = [note._asdict() for note in notes]
    return model
