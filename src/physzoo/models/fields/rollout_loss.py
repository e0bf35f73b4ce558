"""The loss by which a field's network is trained: free runs from rows of the data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.state import State, per_sample
from physzoo.models.fields.history import History
from physzoo.models.fields.step import FieldStep
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss, evenly, full_starts
from physzoo.numerics.adam import Objective

SHORT_PAST = 0.3  # the share of starts that get less history than there is, as a user may give
EARLY, EARLY_ODDS = 6, 4  # rows at the start of a run, which are few and unlike the rest
JITTER, MOST_JITTER = 4.0, 0.15  # times the median error of a step; of a usual change
CARRIED, ASTRAY = 0.3, 0.15  # the share of runs that go on; spreads off, at which none does
TRIED = 0.6  # the chance of each extra in a batch of their trial
REDRAW_EVERY = 200  # updates, after which another sample of streamed data is read


class _Ends(NamedTuple):
    rows: np.ndarray
    state: State
    is_near: np.ndarray


class RolloutLoss(Objective):
    """Over the windows of `problem`, whose models share one network.

    Smooth data alone do not teach a network to damp its own errors. So on a grid, half of the runs
    start with noise of the size of those. Noise would spoil a history; with one, some runs go on
    from where the last batch left them. While it is `trying` extras, each is on or off by chance.
    """

    def __init__(self, problem: WindowLoss, fitting: FitOptions) -> None:
        super().__init__()
        self.models: Sequence[FieldStep] = [m for m in problem.models if isinstance(m, FieldStep)]
        self.registered, self.penalties = nn.ModuleList(self.models), problem.penalties
        self.seen, self.unseen, self.redraw = list(problem.seen), problem.unseen, fitting.redraw
        self.trying, self.calls = list[str](), 0
        self.jitter, self.ends = (
            torch.zeros_like(self.models[0].gain),
            dict[tuple[int, int], _Ends](),
        )

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        self.calls += 1
        if self.redraw and self.calls % REDRAW_EVERY == 0:
            self.seen[0], self.ends = Windows(self.redraw(random)), {}
        index = int(random.integers(len(self.models)))
        model, windows = self.models[index], self.seen[index]
        uses = model.uses
        model.facts["uses"] = [e for e in uses if e not in self.trying or random.random() < TRIED]
        starts, state = self._starts(index, steps, size, random)
        batch = windows.cut(starts, steps).to(model.gain)
        errors, end = _errors(model, state, batch)
        roots = (errors.square().flatten(1).mean(1) + 1e-30).sqrt()
        if model.memory:
            rows = starts + np.minimum(windows.steps_left[starts], steps)
            end = State(end.x.detach(), end.hidden.detach())
            self.ends[index, size] = _Ends(rows, end, (roots < ASTRAY).numpy(force=True))
        usual = errors[0, 0].detach().abs().flatten(0, -2).median(0).values.nan_to_num(0, 0)
        self.jitter.lerp_((JITTER * usual).clamp(max=MOST_JITTER * model.gain), 0.05)
        # By the roots, a run that could not have been foreseen does not outweigh the others.
        loss = roots.mean().square() + self._others(index, batch)
        model.facts["uses"] = uses
        return loss.log()  # so that a batch counts alike, whichever extras it had

    def _starts(
        self, index: int, steps: int, size: int, random: np.random.Generator
    ) -> tuple[np.ndarray, State]:
        model, windows = self.models[index], self.seen[index]
        starts = full_starts(windows, steps)
        odds = np.where(windows.row[starts] < EARLY, EARLY_ODDS, 1)
        starts = random.choice(starts, size, p=odds / odds.sum())
        cuts = random.integers(max(model.memory, 1), size=size)
        ages = np.where(random.random(size) < SHORT_PAST, cuts, model.memory)
        state = started(model, windows, starts, ages)
        if model.memory and (last := self.ends.get((index, size))):
            goes_on = last.is_near & (windows.steps_left[last.rows] >= steps)
            goes_on &= random.random(size) < CARRIED
            state = last.state.where(torch.as_tensor(goes_on, device=state.x.device), state)
            return np.where(goes_on, last.rows, starts), state
        if model.space.is_even and not state.hidden.shape[1]:
            shake = per_sample(model.tensor(np.arange(size) % 2), state.x) * torch.randn_like(
                state.x
            )
            state = State(
                state.x + shake * self.jitter * model.free * model.scales.spread, state.hidden
            )
        return starts, state

    def held_out(self, steps: int, size: int, has_past: bool = True) -> Tensor:
        count, losses = -(-size // len(self.models)), []
        for index, (model, windows) in enumerate(zip(self.models, self.unseen)):
            starts = full_starts(windows, steps)
            later = starts[windows.row[starts] >= model.facts.get("history", 0) // 2]
            starts = evenly(later if len(later) else starts, count)
            batch = windows.cut(starts, steps).to(model.gain)
            errors, _ = _errors(
                model, started(model, windows, starts, model.memory * has_past), batch
            )
            losses.append(errors.square().mean() + self._others(index, batch))
        return torch.stack(losses).mean()

    def _others(self, index: int, batch: Batch) -> Tensor | int:
        physics = self.models[index].physics_loss(batch).values()
        return sum([*physics, *(penalty.loss() for penalty in self.penalties[index])])


def started(
    model: FieldStep, windows: Windows, starts: np.ndarray, ages: np.ndarray | int
) -> State:
    """The state at these rows, after at most `ages` steps before them were seen."""
    state = model.initial(model.tensor(windows.guess[starts]))
    if not model.memory:
        return state
    ages = np.minimum(ages, windows.row[starts])
    rows = starts[:, None] - np.minimum(np.arange(model.memory, -1, -1), ages[:, None])
    lengths = model.tensor(windows.dt[rows[:, :-1]] / model.facts["step"]).clamp(min=1e-3)
    changes = model.unmasked(model.tensor(windows.guess[rows])).diff(dim=1) / model.usual_change
    changes = changes / lengths.view(*lengths.shape, *(1,) * (changes.ndim - 2))
    return State(state.x, History.recalled(changes, torch.as_tensor(ages)).flat())


def _errors(model: FieldStep, state: State, batch: Batch) -> tuple[Tensor, State]:
    """Those of free runs in spreads, (batch, steps, *sites, channels); and their last states."""
    states = []
    for u, dt in zip(batch.u.unbind(1), batch.dt.unbind(1)):
        state = model.step(state, u, dt)
        states.append(state.x)
    return model.scales.error(torch.stack(states, 1), batch.x[:, 1:]), state
