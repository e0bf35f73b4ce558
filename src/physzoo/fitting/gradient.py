"""The learner for large models: Adam on `model.loss`, run by Lightning."""

import numpy as np
import torch

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch, Windows
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics

# (steps in a window, share of the updates)
SCHEDULE = ((1, 0.6), (8, 0.4))


def fit_gradient(model: Dynamics, data: Trajectories, effort: Effort) -> None:
    from lightning.fabric import Fabric

    like, updates = model.scales.center, 300 if effort.quick else 2000
    devices = [like.device.index] if like.is_cuda else 1
    fabric = Fabric(accelerator=like.device.type, devices=devices)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    module, optimizer = fabric.setup(_Objective(model), optimizer)
    windows, random = Windows(data), np.random.default_rng(effort.seed)
    starts = windows.starts()
    with effort.bar(updates) as bar:
        for steps, share in SCHEDULE:
            for _ in range(round(share * updates)):
                loss = module(windows.cut(random.choice(starts, 64), steps).to(like))
                optimizer.zero_grad()
                fabric.backward(loss)
                if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                    optimizer.step()
                    schedule.step()
                bar.update()


class _Objective(torch.nn.Module):
    """The logarithm keeps the gradient's size steady while the error falls by decades."""

    def __init__(self, model: Dynamics) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> torch.Tensor:
        return torch.stack(list(self.model.loss(batch).values())).sum().log()
