"""The force that `mujoco` adds for what no physical parameter explains."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.models.rigid.forces import BodyForces, JointForces
from physzoo.models.rigid.matching import BALL, FREE
from physzoo.system.geometry import rotated

SHARE = 0.1  # of a typical force, which a weight of one gives


class ResidualForce(nn.Module):
    """For the joints of a `mujoco.MjModel`. A ball joint gets none.

    Beyond the range of the log, the force stays as it is at the edge of that.
    """

    center: Tensor  # of qpos, then of the loads, then of ctrl
    spread: Tensor  # likewise
    span: Tensor  # likewise, the least and the greatest
    speed: Tensor  # (nv,)
    fastest: Tensor  # (nv,)
    force: Tensor  # (nv,)
    by_ctrl: Tensor
    by_qpos: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        is_single = model.jnt_type > BALL
        self.q, self.v = model.jnt_qposadr[is_single].tolist(), model.jnt_dofadr[is_single].tolist()
        free = np.flatnonzero(model.jnt_type == FREE)
        self.free = [(int(model.jnt_qposadr[j]), int(model.jnt_dofadr[j])) for j in free]
        # The drives of a body that has further joints act on those.
        self.drives = model.nu * (model.njnt == 1)
        self.joints = JointForces(len(self.q))
        self.bodies = nn.ModuleList(BodyForces(self.drives) for _ in self.free)
        self.sizes, self.dofs = [len(self.q), len(self.q), self.drives], model.nv
        for name, size in (("spread", sum(self.sizes)), ("speed", model.nv), ("force", model.nv)):
            self.register_buffer(name, torch.ones(size))
        self.register_buffer("fastest", torch.ones(model.nv))
        self.register_buffer("span", torch.zeros(2, sum(self.sizes)))
        self.register_buffer("center", torch.zeros(sum(self.sizes)))
        # A joint's load is what its actuators ask for: a command, or a servo's error.
        by_ctrl, by_qpos = np.zeros((model.nu, len(self.q))), np.zeros(len(self.q))
        for index in np.flatnonzero(model.actuator_trntype < 2):
            if (dof := model.jnt_dofadr[model.actuator_trnid[index, 0]]) in self.v:
                gear, place = (
                    model.actuator_gear[model.actuator_outadr[index], 0],
                    self.v.index(dof),
                )
                by_ctrl[model.actuator_ctrladr[index], place] = (
                    gear * model.actuator_gainprm[index, 0]
                )
                is_affine = model.actuator_biastype[index] == 1
                by_qpos[place] += gear**2 * model.actuator_biasprm[index, 1] * is_affine
        self.register_buffer("by_ctrl", torch.tensor(by_ctrl), persistent=False)
        self.register_buffer("by_qpos", torch.tensor(by_qpos), persistent=False)

    def forward(self, qpos: Tensor, qvel: Tensor, ctrl: Tensor) -> Tensor:
        """Return MuJoCo's `qfrc_applied`, (batch, nv)."""
        seen = self._seen(qpos, ctrl).clamp(self.span[0], self.span[1])
        q, load, drives = ((seen - self.center) / self.spread).split(self.sizes, 1)
        v = qvel.clamp(-self.fastest, self.fastest) / self.speed
        parts, dofs = [self.joints(q, v[:, self.v], load)], list(self.v)
        for body, (first, dof) in zip(self.bodies, self.free):
            turn = qpos[:, first + 3 : first + 7]
            own = rotated(turn, v[:, dof : dof + 3], inverse=True)
            force, torque = body(own, v[:, dof + 3 : dof + 6], drives).chunk(2, 1)
            parts, dofs = [*parts, rotated(turn, force), torque], [*dofs, *range(dof, dof + 6)]
        whole = torch.cat([*parts, torch.zeros_like(v[:, :1])], 1)
        order = [dofs.index(dof) if dof in dofs else -1 for dof in range(self.dofs)]
        return SHARE * self.force * whole[:, order]

    def adapt(self, qpos: Tensor, qvel: Tensor, ctrl: Tensor, speed: Tensor, force: Tensor) -> None:
        seen = self._seen(qpos, ctrl)
        self.fastest.copy_(qvel.abs().amax(0))
        if seen.numel():
            self.span.copy_(torch.stack([seen.amin(0), seen.amax(0)]))
            self.center.copy_(seen.mean(0))
            self.center[len(self.q) : 2 * len(self.q)] = 0  # no load is none
            spread = (seen - self.center).square().mean(0).sqrt()
            self.spread.copy_(spread.where(spread > 1e-9, 1))
        self.speed.copy_(speed)
        self.force.copy_(force)
        for sizes in (self.speed, self.force):
            for _, dof in self.free:  # these turn into the body's frame, so no axis is special
                sizes[dof : dof + 3] = sizes[dof : dof + 3].square().mean().sqrt()

    def _seen(self, qpos: Tensor, ctrl: Tensor) -> Tensor:
        q = qpos[:, self.q]
        return torch.cat([q, ctrl @ self.by_ctrl + q * self.by_qpos, ctrl[:, : self.drives]], 1)
