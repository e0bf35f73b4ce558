"""Discovery behind sensors: the state from the outputs' equations, or those from the state."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.estimation.forecasts import aligned
from physzoo.estimation.prediction import ranges
from physzoo.models.delayed import Delayed
from physzoo.models.interface import Dynamics
from physzoo.models.known import as_text
from physzoo.models.sensed import Sensed
from physzoo.models.table import build
from physzoo.runtime import seeded
from physzoo.sparse.library import standard_terms
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.terms import Points, written
from physzoo.system.channels import Angle
from physzoo.uncertainty.calibration import tune_estimation

MOST_ROWS, BEAM = 4000, 24
INDEPENDENT_ROWS = 300  # noise in the state repeats in every term, so further rows tell little more


def with_outputs(
    discover: Callable[[Trajectories], Any],
    data: Trajectories,
    given: Mapping[str, Any] | None,
    most: int,
) -> Dynamics:
    """`discover` finds the equations of the state alone."""
    system = data.system.undelayed()
    if not system.derived or system.domain is not None:
        raise PhyszooError("outputs= needs a system with state channels and outputs, and no grid.")
    acting = Trajectories(system, data.t, data.x, data.u, data.labels)
    with seeded(0):
        sensors: Any = build("node", system, outputs=given or {})
    sensors.measure_scales(acting)
    states = sensors.state_runs(acting)
    texts = {name: as_text(text) for name, text in (given or {}).items()}
    found = {
        channel.name: _regressed(
            states, [x[:, system.index(channel.name)] for x in data.x], channel.name, most
        )
        for channel in system.outputs
        if channel.name not in texts
    }
    late = replace(data.system, outputs=())
    inner = discover(Trajectories(late, states.t, states.x, states.u, data.labels))
    bare: Any = inner.model if isinstance(inner, Delayed) else inner
    with seeded(0):
        model = Sensed(bare, system, outputs=texts | found).double()
    model.measure_scales(acting, of_state=False)
    bare.facts["findings"]["outputs"] = texts | found
    logged = Trajectories(replace(system, inputs=inner.system.inputs), data.t, data.x, data.u)
    bare.facts.pop("estimation", None)  # it lacks the outputs' columns
    tune_estimation(Stepper(model.eval()), aligned(model, logged.acting()))
    if "range" in bare.facts:
        bare.facts["range"] = ranges(model, acting)
    return Delayed.around(model, logged) if any(logged.system.delays) else model


def _regressed(states: Trajectories, outputs: list[np.ndarray], name: str, most: int) -> str:
    """Return the shortest sum of library terms of the state that gives an output."""
    system, y = replace(states.system, inputs=()), np.concatenate(outputs)
    x = np.concatenate(states.filled(smooth=True).x)
    rows = np.flatnonzero(~np.isnan(y))
    if len(rows) < 20:
        raise PhyszooError(f"The output {name!r} is measured in {len(rows)} rows, and needs 20.")
    rows = rows[:: len(rows) // MOST_ROWS + 1]
    bare = [system.names[i] for i in system.indices(Angle) if np.abs(x[:, i]).max() < np.pi]
    costs, points = standard_terms(system, 3, bare), Points(system, x[rows], x[rows, :0])
    design = np.stack([np.broadcast_to(points(text), len(rows)) for text in costs], 1)
    evidence, y = min(len(rows), INDEPENDENT_ROWS), y[rows]
    prices = np.array(list(costs.values())) + np.log(evidence)
    chosen = sorted(Subsets(design, y, prices, evidence, 1e-12 * len(y) * y.var()).best(most, BEAM))
    texts = [list(costs)[place] for place in chosen]
    if not set(texts) - {"1"}:
        raise PhyszooError(
            f"No term of the state explains the output {name!r}. Give its equation in outputs=, or "
            "declare it as a state."
        )
    return written(zip(np.linalg.lstsq(design[:, chosen], y)[0].tolist(), texts))
