"""Adam with a window schedule and held-out early stopping, on one device or several.

It lies below the families so that one of them can follow a closed-form fit with it.
"""

import math
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Windows
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.kernels.kernel import trainable
from physzoo.runtime import seeded

if TYPE_CHECKING:
    from lightning.fabric import Fabric

HELD_OUT = 0.15
CHECKS = 24  # of the held-out loss, in a fit that runs its course
PROGRESS = 2e-3
FINAL_RATE = 0.05  # of the plan's, for weights that have already settled


@dataclass(frozen=True)
class Plan:
    """`stages` holds (steps in a window, share of the updates, windows in a batch)."""

    stages: tuple[tuple[int, float, int], ...]
    updates: int
    rate: float = 5e-3
    patience: int = 4  # checks without progress, after which a stage ends


class Problem(nn.Module, ABC):
    """A loss over this module's trainable parameters."""

    @abstractmethod
    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        """On `size` training samples drawn with `random`."""

    @abstractmethod
    def held_out(self, steps: int, size: int) -> Tensor:
        """On the same unseen samples at every call."""


class WindowProblem(Problem):
    """`model.loss` on windows. Models that share their weights each bring their own runs."""

    def __init__(
        self, models: Sequence[Dynamics], data: Sequence[Trajectories], effort: Effort
    ) -> None:
        super().__init__()
        self.registered, self.models = nn.ModuleList(models), list(models)
        self.penalties = [
            [penalty.bind(*pair) for penalty in effort.penalties] for pair in zip(models, data)
        ]
        # In a learning loop the newest rows matter most, so a quick refit holds none out.
        parts = [(runs, runs) if effort.quick or effort.final else split(runs) for runs in data]
        if effort.held_out is not None:
            parts[0] = data[0], effort.held_out
        self.seen, self.unseen = ([Windows(part[side]) for part in parts] for side in (0, 1))

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        index = int(random.integers(len(self.models)))
        windows, steps = self.seen[index], steps + self.models[index].memory
        return self.total(index, windows, random.choice(full_starts(windows, steps), size), steps)

    def held_out(self, steps: int, size: int) -> Tensor:
        count, steps = math.ceil(size / len(self.models)), steps + self.models[0].memory
        return torch.stack(
            [
                self.total(index, windows, evenly(full_starts(windows, steps), count), steps)
                for index, windows in enumerate(self.unseen)
            ]
        ).mean()

    def total(self, index: int, windows: Windows, starts: np.ndarray, steps: int) -> Tensor:
        model = self.models[index]
        terms = model.loss(windows.cut(starts, steps).to(model.scales.center))
        penalties = [penalty.loss() for penalty in self.penalties[index]]
        return torch.stack([*terms.values(), *penalties]).sum()


def full_starts(windows: Windows, steps: int) -> np.ndarray:
    """Rows that begin a window of `steps`; in a shorter run, its first row."""
    return np.flatnonzero((windows.steps_left >= steps) | (windows.row == 0))


def evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.unique(np.linspace(0, len(values) - 1, count).round().astype(int))]


def split(data: Trajectories) -> tuple[Trajectories, Trajectories]:
    """Runs to learn from and runs to judge by: whole ones if there are enough, or else the ends.

    Data too short to spare any are both.
    """
    runs = list(data)
    if len(runs) >= 4:
        count = max(1, round(HELD_OUT * len(runs)))
        chosen = set(((np.arange(count) + 0.5) * len(runs) / count).astype(int))
        seen = [run for index, run in enumerate(runs) if index not in chosen]
        unseen = [runs[index] for index in sorted(chosen)]
    else:
        cuts = [len(run.t) - int(HELD_OUT * len(run.t)) for run in runs]
        seen = [run.rows(0, cut) for run, cut in zip(runs, cuts)]
        unseen = [run.rows(cut - 1) for run, cut in zip(runs, cuts) if cut < len(run.t)]
    if not unseen or sum(len(run.t) for run in seen) < 0.6 * data.rows:
        return data, data
    return Trajectories.from_runs(data.system, seen), Trajectories.from_runs(data.system, unseen)


def descend(problem: Problem, plan: Plan, effort: Effort) -> tuple[float, float]:
    """Leave the weights that did best on held-out data. Returns that loss before and after."""
    if not trainable(problem):
        return math.nan, math.nan
    was_training = [module.training for module in problem.modules()]
    try:
        if effort.devices == 1:
            return _descend(problem, plan, effort, None)
        return _launch(problem, plan, effort)
    finally:
        for module, mode in zip(problem.modules(), was_training):
            module.training = mode


def _descend(
    problem: Problem, plan: Plan, effort: Effort, fabric: "Fabric | None"
) -> tuple[float, float]:
    rank, processes = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
    parameters, updates = trainable(problem), effort.updates or plan.updates
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=1e-4, foreach=True)
    random = np.random.default_rng([effort.seed, rank])
    rate = plan.rate * (FINAL_RATE if effort.final else 1)
    interval = max(updates // CHECKS, min(updates, 25))

    def check() -> float:
        steps, _, size = plan.stages[-1]
        with seeded(0), torch.no_grad():
            try:
                loss = problem.eval().held_out(steps, 2 * size).nan_to_num(math.inf, math.inf)
            except DivergenceError:
                loss = torch.tensor(math.inf)
        problem.train()
        return float(loss) if fabric is None else fabric.broadcast(float(loss))

    first = best = check()
    kept = [parameter.detach().clone() for parameter in parameters]
    typical, end, taken = math.inf, 0.0, 0
    with effort.bar(updates) as bar, seeded(int(random.integers(2**31))), torch.enable_grad():
        bar.disable |= rank > 0
        for steps, share, size in plan.stages:
            begin, end = end, end + share * updates
            stalled, lowest = 0, math.inf
            for update in range(round(begin), round(end)):
                taken += 1
                decay = min(1, 1.5 * (1 - update / updates)) * min(1, taken / (0.03 * updates))
                optimizer.param_groups[0]["lr"] = rate * decay / steps**0.25
                gradients = _gradients(problem, steps, math.ceil(size / processes), random)
                if fabric is not None:
                    gradients = list(fabric.all_reduce(gradients))
                for parameter, gradient in zip(parameters, gradients):
                    parameter.grad = gradient
                # The bound follows the gradient, which shrinks by decades as the error does.
                norm = float(nn.utils.get_total_norm(gradients))
                if 0 < norm < math.inf:
                    norm, scale = min(norm, 3 * typical), min(1, 3 * typical / norm)
                    typical = norm if typical == math.inf else 0.9 * typical + 0.1 * norm
                    torch._foreach_mul_(gradients, scale / typical)
                    optimizer.step()
                bar.update()
                if taken % interval and update + 1 < round(end):
                    continue
                loss = check()
                stalled = 0 if loss < lowest - PROGRESS * abs(loss) else stalled + 1
                lowest = min(lowest, loss)
                if loss < best or best == math.inf:
                    best, kept = loss, [parameter.detach().clone() for parameter in parameters]
                if stalled == plan.patience:
                    break
            typical = math.inf
    _assign(parameters, kept)
    return first, best


def _gradients(
    problem: Problem, steps: int, size: int, random: np.random.Generator
) -> list[Tensor]:
    """NaN if the batch diverged, so that every process skips the update."""
    parameters = trainable(problem)
    try:
        loss = problem.loss(steps, size, random)
    except DivergenceError:
        return [torch.full_like(parameter, math.nan) for parameter in parameters]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.resolve_conj().contiguous().clone() for gradient in gradients]


def _launch(problem: Problem, plan: Plan, effort: Effort) -> tuple[float, float]:
    """Each of Lightning's processes takes a share of every batch, and they average gradients."""
    from lightning.fabric import Fabric

    parameters = trainable(problem)
    kind = parameters[0].device.type
    most = torch.cuda.device_count() if kind == "cuda" else 64
    if not (isinstance(effort.devices, int) and 1 <= effort.devices <= most):
        raise PhyszooError(f"devices must be 1 to {most} on {kind}, not {effort.devices!r}.")
    strategy = "ddp_fork" if kind == "cpu" and sys.platform == "linux" else "ddp_spawn"
    fabric = Fabric(accelerator=kind, devices=effort.devices, strategy=strategy)
    with tempfile.TemporaryDirectory() as folder:
        # Lightning reads its result pipe only after the workers end, so weights would block it.
        path = Path(folder, "weights")
        losses = fabric.launch(_work, problem, plan, effort, path)  # type: ignore[arg-type]
        weights = safetensors.torch.load(path.read_bytes())
    _assign(parameters, [weights[str(index)] for index in range(len(parameters))])
    return losses


def _work(
    fabric: "Fabric", problem: Problem, plan: Plan, effort: Effort, path: Path
) -> tuple[float, float]:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    losses = _descend(problem.to(fabric.device), plan, effort, fabric)
    if fabric.is_global_zero:
        weights = {str(i): p.detach().cpu().contiguous() for i, p in enumerate(trainable(problem))}
        safetensors.torch.save_file(weights, path)
    return losses


@torch.no_grad()
def _assign(parameters: Sequence[nn.Parameter], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values):
        parameter.copy_(value)
        parameter.grad = None
