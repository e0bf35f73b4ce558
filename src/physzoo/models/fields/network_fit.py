"""Trains the network of a `FieldStep` on rollouts, after a trial of the extras that it may read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from physzoo.budget import budget, clock, seconds_left
from physzoo.data.smoothing import white_noise
from physzoo.data.windows import Windows
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.grid_network import GridNetwork
from physzoo.models.fields.history import SPANS
from physzoo.models.fields.network import HISTORY, OWN, PLACE
from physzoo.models.fields.particle_network import PairNetwork
from physzoo.models.fields.particle_space import ParticleSpace
from physzoo.models.fields.rollout_loss import RolloutLoss
from physzoo.models.fields.step import FieldStep
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss, evenly
from physzoo.numerics.adam import Plan, descend
from physzoo.system.channels import Position

SITES = 1024  # or edges, in a batch of single steps
EVALUATIONS = 11_000  # of a network on such a batch, in a whole fit
BESIDE_TERMS, TRIAL = 0.3, 0.2  # shares of those: for a correction, and for the trial of extras
RATE, BRIEF = 1e-2, 150  # updates of a network that has little to learn
# Steps in a rollout, with their share of the work. Under noise, a single step shows little.
EXACT_STAGES, NOISY_STAGES = ((1, 0.35), (3, 0.35), (8, 0.3)), ((3, 0.35), (8, 0.35), (16, 0.3))
NOISY = 2e-3  # spreads
JUDGED = 12  # steps of the held-out rollouts by which a choice is made
# The share of the squared error that an extra may leave. A history asks for a past at every start,
# and a site's own weights cannot be moved to another domain.
WORTH, HISTORY_WORTH, OWN_WORTH = 0.88, 0.45, 0.4
WHITE = 0.65  # the largest variance over squared step that passes for white noise
MOST_PARTS = 4
MOST_SITES = 2**18  # over the steps of a rollout, which bounds the memory


class NetworkFit:
    """The models of `problem` share one network."""

    def __init__(self, problem: WindowLoss, fitting: FitOptions) -> None:
        self.loss, self.fitting = RolloutLoss(problem, fitting), fitting
        self.models, self.windows = self.loss.models, problem.seen[0]
        self.first = self.models[0]

    def start(self, gain: torch.Tensor) -> None:
        """Give the models a new network, whose rates are about `gain`."""
        first, windows = self.first, self.windows
        first.add_network()
        assert first.network is not None
        rows = evenly(np.arange(len(windows.x)), max(8, 200_000 // first.free.numel()))
        z = first.scaled(first.tensor(windows.guess[rows]))
        inputs = z.new_zeros(*z.shape[:-1], len(first.system.inputs))
        first.network.adapt(torch.cat([z, inputs], -1), first.space)
        if isinstance(first.network, GridNetwork) and first.is_alone:
            first.network.closed.copy_(_is_conserved(first, windows))
        if isinstance(first.space, ParticleSpace):  # every direction of space has one unit
            moved, spread = first.velocities or first.system.indices(Position), first.scales.spread
            gain[moved] = (gain * spread)[moved].square().mean().sqrt() / spread[moved]
            self._set(cutoff=first.facts["cutoff"])
        for model in self.models:
            model.network, model.gain, model.is_alone = first.network, gain, first.is_alone
        self._set(uses=[PLACE] * isinstance(first.network, GridNetwork), noisy=False)

    def run(self, is_new: bool, is_brief: bool) -> None:
        first, fitting = self.first, self.fitting
        if is_brief:
            return self._descend(Plan(((1, 1.0, self._batch),), fitting.updates or BRIEF, RATE))
        stages = NOISY_STAGES if self.is_noisy else EXACT_STAGES
        work, pace, share = EVALUATIONS * (1 if first.is_alone else BESIDE_TERMS), 0.0, 0.0
        if is_new:
            share = float(np.clip(BRIEF / (fitting.updates or math.inf), TRIAL, 0.5))
            plan, began = self._plan(stages[:1], share * work, share), clock()
            self._try_extras(plan)
            done = share * work * max(self.loss.calls, 1) / plan.updates  # time may have run out
            work, pace = (1 - share) * work, (clock() - began) / done
        work = min(work, 0.85 * seconds_left() / (pace + 1e-300))
        self._descend(self._plan(stages, work, 1 - share))
        if self.loss.trying:
            self._keep(HISTORY, self._needs_history())

    def judged(self, steps: int = JUDGED, has_past: bool = True) -> float:
        with torch.no_grad():
            error = self.loss.eval().held_out(steps, max(2 * self._batch, 8), has_past)
        return float(error.nan_to_num(math.inf, math.inf))

    def _try_extras(self, plan: Plan) -> None:
        """Train with each extra on or off by chance, and keep those that held-out runs need."""
        first, network = self.first, self.first.network
        assert network is not None
        rows = min(int(SPANS[-1]), int(self.windows.row.max()) // 4)
        barred = [HISTORY] * (not rows) + [OWN] * (len(self.models) > 1)
        self.loss.trying = uses = [extra for extra in network.extras if extra not in barred]
        self._set(uses=uses, history=rows, noisy=self.is_noisy and HISTORY in network.extras)
        with budget(2 * TRIAL * seconds_left()):
            self._descend(plan)
        is_needed = HISTORY in uses and self._needs_history()
        # So short a trial may have left a history unstable. Then the whole fit tries it further.
        is_open = HISTORY in uses and not is_needed and self._share_left(HISTORY, 2) < HISTORY_WORTH
        self._keep(HISTORY, is_needed)
        for extra in (extra for extra in uses if extra != HISTORY):
            left = min(self._share_left(extra, steps) for steps in (2, JUDGED))
            self._keep(extra, left < (OWN_WORTH if extra == OWN else WORTH))
        if isinstance(network, PairNetwork):
            self._shorten_reach(self.judged())
        if first.is_alone and network.is_flow:
            self._divide_steps()
        self._keep(HISTORY, is_needed or is_open)
        self.loss.trying = [HISTORY] * is_open

    def _needs_history(self) -> bool:
        """Any network gains by carrying the last change on, but then it loses where a run starts
        from one row. A history that stands for a hidden field loses nothing there."""
        left = self._share_left(HISTORY, JUDGED) * self._share_left(HISTORY, JUDGED, has_past=False)
        return left < HISTORY_WORTH**2

    def _share_left(self, extra: str, steps: int, has_past: bool = True) -> float:
        """The squared error with an extra that is in use, over that without it."""
        error = self.judged(steps, has_past)
        self._keep(extra, False)
        without = self.judged(steps)
        self._keep(extra, True)
        return error / max(without, 1e-300)

    def _keep(self, extra: str, is_kept: bool) -> None:
        self._set(uses=sorted([e for e in self.first.uses if e != extra] + [extra] * is_kept))

    def _shorten_reach(self, error: float) -> None:
        """Far pairs that do nothing would only add up their errors, the more among many."""
        errors = {(reach := self.first.facts["cutoff"]): error}
        while error < 3 * min(errors.values()) and len(errors) < 20:
            self._set(cutoff=(reach := 0.8 * reach))
            errors[reach] = error = self.judged()
        self._set(cutoff=min(r for r in errors if errors[r] <= 1.1 * min(errors.values())))

    @torch.no_grad()
    def _divide_steps(self) -> None:
        """Take more parts to a step for as long as the integrator's error is not negligible."""
        first, windows = self.first, self.windows
        batch = windows.cut(evenly(windows.starts(), 8 * self._batch), 1).to(first.gain)

        def stepped(parts: int) -> torch.Tensor:
            self._set(parts=parts)
            return first.step(first.initial(batch.start), batch.u[:, 0], batch.dt[:, 0]).x

        parts, coarse = 1, stepped(1)
        missed = first.scales.error(coarse, batch.x[:, 1]).norm()
        while parts < MOST_PARTS:
            fine = stepped(2 * parts)
            if not first.scales.error(fine, coarse).norm() > 0.3 * missed:
                break
            parts, coarse = 2 * parts, fine
        self._set(parts=parts)

    def _plan(self, stages: Sequence[tuple[int, float]], work: float, share: float) -> Plan:
        """`work` counts evaluations. Any number of updates that the user gave has this `share`."""
        first, batch = self.first, self._batch
        is_flow = first.is_alone and first.network is not None and first.network.is_flow
        work /= 2 * first.facts["parts"] if is_flow else 1  # four stages, each about half the cost
        longest = max(MOST_SITES // self._sites, 1)
        stages = [(min(steps, longest), part) for steps, part in stages]
        sizes = [max(round(batch / steps**0.5), 2) for steps, _ in stages]
        # Half of the time of a full batch goes between the operations.
        costs = [n * (1 + size * self._sites / SITES) / 2 for (n, _), size in zip(stages, sizes)]
        counts = np.array([part / cost for (_, part), cost in zip(stages, costs)])
        counts *= work / sum(part for _, part in stages)
        updates = (
            share * self.fitting.updates if self.fitting.updates else max(counts.sum(), 100 * share)
        )
        shares = (counts / counts.sum()).tolist()
        return Plan(tuple(zip((n for n, _ in stages), shares, sizes)), math.ceil(updates), RATE, 24)

    @property
    def _sites(self) -> int:
        space = self.first.space
        if isinstance(space, GraphSpace):
            return max(space.layout.count, 1) * 2
        pairs = 4 if isinstance(space, ParticleSpace) else 1  # for each particle, as a rule
        return pairs * math.prod(self.first.system.sites)

    @property
    def _batch(self) -> int:
        return int(np.clip(SITES // self._sites, 2, 64))

    @cached_property
    def is_noisy(self) -> bool:
        rows = self.windows.guess[: max(64, 10**6 // self.first.free.numel())]
        noise = white_noise(rows, range(rows.ndim - 1 if self.first.space.is_even else 1))
        return bool((noise > NOISY * self.first.scales.spread.numpy(force=True)).any())

    def _descend(self, plan: Plan) -> None:
        fixed = [self.first.weights, *(model.loads for model in self.models)]
        for parameter in fixed:
            parameter.requires_grad_(False)
        try:
            fitting = replace(self.fitting, updates=None)
            descend(self.loss, replace(fitting.applied_to(plan), preconditioned=True))
        finally:
            for parameter in fixed:
                parameter.requires_grad_(True)

    def _set(self, **facts: object) -> None:
        for model in self.models:
            model.facts.update(facts)


def wander_and_jitter(runs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The variance within runs, and the mean squared step, which is twice that for white noise."""
    wander = torch.stack([run.var(0) for run in runs]).mean(0)
    return wander, torch.stack([run.diff(dim=0).square().mean(0) for run in runs]).mean(0)


def _is_conserved(model: FieldStep, windows: Windows) -> torch.Tensor:
    """Whether nothing but noise moves each channel's total within a run, (channels,)."""
    z = model.scaled(model.tensor(windows.guess)) * model.free
    runs = z.flatten(1, -2).mean(1).tensor_split(np.flatnonzero(windows.row == 0)[1:].tolist())
    wander, jitter = wander_and_jitter(runs)
    pace = (model.usual_change / model.scales.spread).square()
    return (wander < 1e-4 * pace) | ((wander < WHITE * jitter) & (jitter < 0.02 * pace))
