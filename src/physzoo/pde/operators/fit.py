"""`fit_operator`: from pairs of fields to an `Operator`."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.data.splitting import held_rows
from physzoo.dynamics.threads import MANY_SITES
from physzoo.errors import PhyszooError
from physzoo.models.layers import whole_number
from physzoo.numerics.adam import CHECKS, HELD_OUT, Objective, Plan, descend
from physzoo.pde.operators.operator import Domains, Operator, checked_fields, scaled
from physzoo.runtime import one_thread, seeded
from physzoo.system.domains import Grid

SITES = 1000  # in one batch, unless two samples hold more
MOST_HELD = 32  # samples, since all of them are scored at each check
UNTIL_CONVERGED = Plan(
    ((1, 1.0, 1),), 50_000, rate=1e-2, patience=4, interval=50, least_gain=0.03, cuts=2
)


class _Pairs(Objective):
    """Samples are grouped once, since a group of graphs is factorised together."""

    def __init__(self, operator: Operator, inputs: list, outputs: list, domains: list) -> None:
        super().__init__()
        self.operator, order = operator, torch.randperm(len(inputs)).numpy()
        size = int(np.clip(SITES / np.mean([field[..., 0].size for field in inputs]), 2, 16))
        join = np.stack if operator.grid else np.concatenate

        def batches(samples: np.ndarray) -> list[tuple[Any, ...]]:
            return [
                (
                    *operator.batch([inputs[i] for i in group], [domains[i] for i in group]),
                    scaled(join([outputs[i] for i in group]), operator.output_scale),
                )
                for group in np.array_split(samples, max(1, len(samples) // size))
            ]

        held = held_rows(np.array([len(order)]), min(HELD_OUT, MOST_HELD / len(order)))[0]
        self.unseen, self.seen = map(batches, np.split(order, [held]))
        self.updates = 0

    def loss(self, steps: int, size: int, random: np.random.Generator) -> Tensor:
        self.updates += 1
        return self._error(*self.seen[random.integers(len(self.seen))])

    def held_out(self, steps: int, size: int) -> Tensor:
        return torch.stack([self._error(*group) for group in self.unseen]).mean()

    def _error(self, inputs: Tensor, meshes: Any, outputs: Tensor) -> Tensor:
        return (self.operator.network(inputs, meshes) - outputs).square().mean().sqrt()


def fit_operator(
    inputs: Any,
    outputs: Any,
    domain: Domains,
    *,
    width: int = 24,
    depth: int = 3,
    modes: int = 10,
    held: int | None = None,
    updates: int | None = None,
    devices: int = 1,
    seed: int = 0,
    progress: bool = False,
) -> Operator:
    """`inputs` and `outputs` hold an array (*sites, channels) for each sample.

    `modes` is for a grid. On graphs, `held` is the input channel that marks the nodes where the
    output is prescribed; by default they are the mesh's boundary. Without `updates`, it stops once
    the error on held-out samples has ceased to fall.
    """
    given, domains = checked_fields(inputs, domain, "inputs")
    wanted, _ = checked_fields(outputs, domain, "outputs")
    if not len(given) == len(wanted) >= 4:
        raise PhyszooError(
            f"There are {len(given)} inputs and {len(wanted)} outputs. Give four or more pairs."
        )
    options = {"inputs": given[0].shape[-1], "outputs": wanted[0].shape[-1], "width": width}
    options |= {"depth": depth, "modes": modes, "held": held, "grid": None}
    if isinstance(domain, Grid):
        if domain.maps or domain.mask is not None:
            raise PhyszooError("An operator reads no maps or mask. Give them as input channels.")
        grid = {name: value for name, value in domain.to_dict().items() if name != "kind"}
        options |= {"grid": grid, "local": True}
    else:
        unit = float(np.median([np.ptp(graph.positions, axis=0).max() for graph in domains]))
        options |= {"unit": unit or 1.0, "dimensions": domains[0].positions.shape[1]}
    is_small = 2 * max(field[..., 0].size for field in given) < MANY_SITES
    with seeded(seed), one_thread() if is_small else nullcontext():
        operator = Operator(**options)
        for scale, fields in ((operator.input_scale, given), (operator.output_scale, wanted)):
            values = np.concatenate([field.reshape(-1, field.shape[-1]) for field in fields])
            spread = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
            scale.copy_(torch.from_numpy(np.stack([values.mean(0), spread])))
        plan = UNTIL_CONVERGED
        if updates is not None:
            plan = Plan(plan.stages, whole_number(updates, "updates", 1, 10**8), plan.rate, CHECKS)
        plan = replace(plan, seed=seed, devices=devices, progress=progress, preconditioned=True)
        _, error = descend(pairs := _Pairs(operator, given, wanted, domains), plan)
    operator.facts["held_out"] = error  # as a share of the outputs' standard deviation
    operator.facts["updates"] = pairs.updates if devices == 1 else updates
    return operator.eval()
