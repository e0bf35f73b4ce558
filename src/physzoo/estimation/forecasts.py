"""Many free runs at once, each started as `predict` would start it: from the rows before."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import MAX_OPERATIONS, Kernel
from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import padded
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError
from physzoo.estimation.history import Histories
from physzoo.system.channels import Momentum, Velocity

Origin = tuple[int, int]  # a run, and the last row of it that the model sees
FIELD_VALUES = 200_000  # in all the free runs of one check of a field
FIELD_PARTS = 640  # integration steps in one of them
CHECK_SECONDS = 1.0  # for all the free runs of one check of a costly model
LOST = 3.0  # spreads; a free run that is further off counts as this far


class Forecasts:
    """Free runs of up to `steps` from each origin, after up to `past` measured rows."""

    def __init__(
        self,
        model: Process,
        data: Trajectories,
        origins: Sequence[Origin],
        past: int,
        steps: int | Sequence[int],
    ) -> None:
        past += model.lag * (past > 1)
        if model.system.domain is not None:  # no field is smoothed, so a whole row may say it all
            last = model.tensor(np.stack([data.x[run][row] for run, row in origins]))
            past = past if last.isnan().any() or model.initial(last).hidden.numel() else 1
        before = [data[run].rows(max(row + 1 - past, 0), row + 1) for run, row in origins]
        lengths = np.broadcast_to(steps, len(origins))
        after = [data[run].rows(row, row + n + 1) for (run, row), n in zip(origins, lengths)]
        self.histories = Histories(model, before)
        self.telling = telling_channels(data)
        self.x = model.tensor(padded([run.x[1:] for run in after], np.nan))
        self.u = model.tensor(padded([run.u[:-1] for run in after], 0.0))
        self.dt = model.tensor(padded([np.diff(run.t) for run in after], 0.0))

    @torch.no_grad()
    def errors(self, stepper: Stepper, z: Tensor | None = None) -> np.ndarray:
        """(origins, steps, *sites, channels) in spreads. NaN: not measured; infinite: diverged.

        The runs start from `z` if it is given.
        """
        model = stepper.model
        z = self.histories.ends(self.histories.estimated(stepper)) if z is None else z
        x = State.from_flat(stepper.rollout(z, self.u, self.dt), model.system).x
        return self.errors_of(model, x)

    def errors_of(self, model: Process, x: Tensor) -> np.ndarray:
        errors = model.scales.error(x, self.x).nan_to_num(torch.inf, torch.inf, -torch.inf)
        return errors.masked_fill(self.x.isnan(), torch.nan).cpu().double().numpy()

    def persistence(self, model: Process) -> np.ndarray:
        """The errors of holding the last measurement."""
        last = self.histories.ends(self.histories.guess)[:, None].expand_as(self.x)
        errors = model.scales.error(last, self.x).masked_fill(self.x.isnan(), torch.nan)
        return errors.cpu().double().numpy()

    def score(
        self, stepper: Stepper, z: Tensor | None = None, shortest: int | None = None
    ) -> float:
        """`overall` for the telling channels; over the whole length only, without `shortest`."""
        return overall(self.errors(stepper, z)[..., self.telling], shortest or self.dt.shape[1])


def telling_channels(data: Trajectories) -> np.ndarray:
    """Those to judge a model by. A velocity shows in its coordinate, which is far less noisy."""
    telling = data.measured
    for coordinate, velocity in zip(*data.system.pairs(Velocity, Momentum)):
        telling[velocity] &= not telling[coordinate]
    return telling


def spread_origins(data: Trajectories, count: int, lead_in: int, steps: int) -> list[Origin]:
    """Up to `count` origins, evenly spread, with `lead_in` rows before them where a run allows.

    Each leaves room for `steps`, or for half of what remains of a short run.
    """
    lengths = np.array([len(t) for t in data.t])
    first = np.minimum(lead_in - 1, (lengths - 1) // 4)
    choices = lengths - first - np.clip((lengths - first) // 2, 1, steps)
    edges = np.cumsum(choices)
    places = np.unique(np.linspace(0, edges[-1] - 1, count).astype(int))
    runs = np.searchsorted(edges, places, side="right")
    rows = first[runs] + places - (edges - choices)[runs]
    usable = [
        (run, row)
        for run, row in zip(runs.tolist(), rows.tolist())
        if not np.isnan(data.x[run][max(row + 1 - lead_in, 0) : row + 1]).all()
    ]
    return usable or [(0, 0)]


def overall(errors: np.ndarray, shortest: int = 1) -> float:
    """One figure for `Forecasts.errors`, in spreads, in which no horizon or channel dominates.

    It is the geometric mean, over channels and over horizons that grow fourfold from `shortest`
    steps, of the root mean square error up to that horizon.
    """
    steps, channels = errors.shape[1], errors.shape[-1]
    flat = np.moveaxis(errors, 1, 0).reshape(steps, -1, channels)
    counts = (~np.isnan(flat)).sum(1).cumsum(0)
    totals = np.nansum(np.minimum(np.abs(flat), LOST) ** 2, 1).cumsum(0)
    rungs = int(np.log(max(steps / shortest, 1)) / np.log(4)) + 1
    horizons = np.maximum(steps // 4 ** np.arange(rungs), 1) - 1
    counts, totals = counts[horizons], totals[horizons]
    squares = totals[counts > 0] / counts[counts > 0]
    if not len(squares):
        return LOST
    # A channel that is constant, or exact, must not outweigh the rest.
    return float(np.exp(np.log(squares + 1e-4 * np.median(squares) + 1e-18).mean() / 2))


def pace(model: Process) -> float:
    """The radians of its fastest typical motion that the system covers in a usual step."""
    frequency = float((model.scales.rate / model.scales.spread).max())
    return max(frequency * model.facts.get("step", 1.0), 1e-3)


def affordable(stepper: Stepper, count: int, steps: int) -> tuple[int, int]:
    """So many free runs of so many steps, or fewer for a model that is large or runs in torch."""
    if isinstance(stepper.kernel, Kernel) and stepper.kernel.work <= MAX_OPERATIONS:
        return count, steps
    steps = min(steps, 200)
    if cost := stepper.model.cost:  # a history is smoothed too, at about the cost of 1,000 steps
        return int(np.clip(CHECK_SECONDS / (cost * (steps + 1000)), 4, count)), steps
    if stepper.model.system.domain is None:
        return count, steps
    parts = stepper.model.facts.get("step", 1.0) / stepper.model.facts.get("longest_step", 1.0)
    steps = int(min(max(min(FIELD_VALUES / (8 * stepper.size), FIELD_PARTS / parts), 4), steps, 64))
    return int(np.clip(FIELD_VALUES / (steps * stepper.size), 2, min(count, 16))), steps


def aligned(model: Process, data: Trajectories) -> Trajectories:
    """The runs as the model steps through them, once it is sure that they are of its system."""
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"The data must be Trajectories, not {type(data).__name__}.")
    ours, theirs = (s.names + s.input_names for s in (model.system, data.system))
    if ours != theirs or model.system.size != data.system.size:
        raise PhyszooError(f"The model's channels are {ours}, and the data's are {theirs}.")
    return data.led(lead) if (lead := model.facts.get("lead")) else data
