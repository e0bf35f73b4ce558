"""Adam with a schedule of windows and early stopping, on one device or, by Lightning, several."""

import math
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from physzoo.budget import is_spent
from physzoo.compile.kernel import trainable
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.numerics.soap import THRIFT, Soap
from physzoo.runtime import seeded

if TYPE_CHECKING:
    from lightning.fabric import Fabric

HELD_OUT = 0.15  # of the data, by which the descent is stopped
CHECKS = 24  # of the held-out loss, in a fit that runs its course
PROGRESS = 2e-3  # a smaller relative fall of the held-out loss is a stall
CUT = 4.0  # by which a stall divides the rate


@dataclass(frozen=True)
class Plan:
    """`stages` holds (steps in a window, share of the updates, windows in a batch)."""

    stages: tuple[tuple[int, float, int], ...]
    updates: int
    rate: float = 5e-3
    patience: int = 4  # checks without progress, after which a stage ends
    seed: int = 0
    devices: int = 1  # processes or GPUs that share each batch
    progress: bool = False
    preconditioned: bool = False  # whether linear layers are stepped by SOAP
    interval: int | None = None  # updates between checks, in place of a share of them all
    least_gain: float = PROGRESS
    cuts: int = 0  # stalls that are answered with a lower rate, before one ends the stage


class Objective(nn.Module, ABC):
    """A loss over this module's trainable parameters."""

    @abstractmethod
    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        """On `size` training samples drawn with `random`."""

    @abstractmethod
    def held_out(self, steps: int, size: int) -> Tensor:
        """On the same unseen samples at every call."""


def descend(problem: Objective, plan: Plan) -> tuple[float, float]:
    """Leave the weights that did best on held-out data. Returns that loss before and after."""
    if not trainable(problem):
        return math.nan, math.nan
    was_training = [module.training for module in problem.modules()]
    try:
        if plan.devices == 1:
            return _descend(problem, plan, None)
        return _launch(problem, plan)
    finally:
        for module, mode in zip(problem.modules(), was_training):
            module.training = mode


def _descend(problem: Objective, plan: Plan, fabric: "Fabric | None") -> tuple[float, float]:
    rank, processes = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
    parameters, updates = trainable(problem), plan.updates
    step = _optimiser(problem, plan)
    random = np.random.default_rng([plan.seed, rank])
    interval = plan.interval or max(updates // CHECKS, min(updates, 25))

    def check() -> float:
        steps, _, size = plan.stages[-1]
        with seeded(0), torch.no_grad():
            try:
                loss = problem.eval().held_out(steps, 2 * size).nan_to_num(math.inf, math.inf)
            except DivergenceError:
                loss = torch.tensor(math.inf)
        problem.train()
        return float(loss) if fabric is None else fabric.broadcast(float(loss))

    def is_over() -> bool:
        return fabric is None and is_spent()  # several processes would not stop at one update

    first = best = check()
    kept = [parameter.detach().clone() for parameter in parameters]
    typical, end, taken, warm_up = math.inf, 0.0, 0, min(0.03 * updates, 2 * interval)
    bar = tqdm(total=updates, desc="fitting", disable=rank > 0 or not plan.progress, leave=False)
    with bar, seeded(int(random.integers(2**31))), torch.enable_grad():
        for steps, share, size in plan.stages:
            begin, end = end, end + share * updates
            stalled, lowest, cuts = 0, math.inf, 0
            for update in range(round(begin), round(end)):
                taken += 1
                decay = min(1, 1.5 * (1 - update / updates)) * min(1, taken / warm_up)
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
                    step(plan.rate * decay / steps**0.25 / CUT**cuts)
                bar.update()
                if taken % interval and update + 1 < round(end) and not is_over():
                    continue
                loss = check()
                stalled = 0 if loss < lowest - plan.least_gain * abs(loss) else stalled + 1
                lowest = min(lowest, loss)
                if loss < best or best == math.inf:
                    best, kept = loss, [parameter.detach().clone() for parameter in parameters]
                if stalled == plan.patience and cuts < plan.cuts:
                    stalled, cuts = 0, cuts + 1
                if stalled == plan.patience or is_over():
                    break
            typical = math.inf
    _assign(parameters, kept)
    return first, best


def _optimiser(problem: Objective, plan: Plan) -> Callable[[float], None]:
    """Return the step at a given rate, against the gradients that the parameters hold."""
    soap = Soap(problem if plan.preconditioned else nn.Module(), (0.95, 0.99), THRIFT)
    others = [p for p in trainable(problem) if not any(p is own for own in soap.tuned)]
    adam = torch.optim.AdamW(
        [{"params": others}], betas=(0.9, 0.99), weight_decay=1e-4, foreach=True
    )

    def step(rate: float) -> None:
        adam.param_groups[0]["lr"] = rate
        adam.step()
        soap.step([cast(Tensor, parameter.grad) for parameter in soap.tuned], rate)

    return step


def _gradients(
    problem: Objective, steps: int, size: int, random: np.random.Generator
) -> list[Tensor]:
    """NaN if the batch diverged, so that every process skips the update."""
    parameters = trainable(problem)
    try:
        loss = problem.loss(steps, size, random)
    except DivergenceError:
        return [torch.full_like(parameter, math.nan) for parameter in parameters]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.resolve_conj().contiguous().clone() for gradient in gradients]


def _launch(problem: Objective, plan: Plan) -> tuple[float, float]:
    """Each of Lightning's processes takes a share of every batch, and they average gradients."""
    from lightning.fabric import Fabric

    parameters = trainable(problem)
    kind = parameters[0].device.type
    most = torch.cuda.device_count() if kind == "cuda" else 64
    if not (isinstance(plan.devices, int) and 1 <= plan.devices <= most):
        raise PhyszooError(f"devices must be 1 to {most} on {kind}, not {plan.devices!r}.")
    strategy = "ddp_fork" if kind == "cpu" and sys.platform == "linux" else "ddp_spawn"
    fabric = Fabric(accelerator=kind, devices=plan.devices, strategy=strategy)
    with tempfile.TemporaryDirectory() as folder:
        # Lightning reads its result pipe only after the workers end, so weights would block it.
        path = Path(folder, "weights")
        losses = fabric.launch(_work, problem, plan, path)  # type: ignore[arg-type]
        weights = safetensors.torch.load(path.read_bytes())
    _assign(parameters, [weights[str(index)] for index in range(len(parameters))])
    return losses


def _work(fabric: "Fabric", problem: Objective, plan: Plan, path: Path) -> tuple[float, float]:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    losses = _descend(problem.to(fabric.device), plan, fabric)
    if fabric.is_global_zero:
        weights = {str(i): p.detach().cpu().contiguous() for i, p in enumerate(trainable(problem))}
        safetensors.torch.save_file(weights, path)
    return losses


@torch.no_grad()
def _assign(parameters: Sequence[nn.Parameter], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values):
        parameter.copy_(value)
        parameter.grad = None
