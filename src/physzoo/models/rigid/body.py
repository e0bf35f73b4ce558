"""`body`: one free rigid body with no description, such as a drone, a boat or a thrown object.

    v' = g + R F(Rᵀ v, w, a)        w' = T(Rᵀ v, w, a)        lag · a' = u - a

The force F and the torque T act in the body's frame, so the motion is the same at every place and
heading. Gravity g is learned, so any axis may be up. Each motor follows its command with a lag of
its own. Beard and McLain, "Small Unmanned Aircraft" (2012), chapters 3 and 4.
"""

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.models.flow import limit_step
from physzoo.models.interface import Dynamics
from physzoo.models.layers import Network, refuse_domain
from physzoo.models.rigid.forces import BodyForces
from physzoo.numerics import integrators
from physzoo.numerics.matrices import array, placed
from physzoo.system.channels import Position, Velocity
from physzoo.system.geometry import rotated
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

LAGS = (0.03, 0.3, 1, 2, 4, 8, 16)  # steps, which are tried for a start
MEMORY = 24  # rows
import os
H=int(os.environ.get("H",0))

class FreeBody(Dynamics):
    """`hidden` holds the motors' states, in deviations of their commands."""

    family = "body"
    units: Tensor  # (4,): a typical speed, rate of turn, and acceleration of each

    def __init__(self, system: System, *, width: int = 4) -> None:
        super().__init__(system, width=width)
        refuse_domain(system, self.family)
        places, self.v = system.pairs(Velocity)
        if system.size != 13 or len(system.bodies) != 1 or places != system.indices(Position):
            raise PhyszooError(
                "body needs three positions with their velocities, a Quaternion with its "
                "AngularVelocity, and nothing else."
            )
        (turn, spin), drives = system.bodies[0], len(system.inputs)
        self.turn, self.spin = slice(turn, turn + 4), list(range(spin, spin + 3))
        self.kinematics = Kinematics(system)
        self.order = [(self.v + self.spin).index(i) for i in self.kinematics.learned]
        self.forces, self.gravity = BodyForces(drives), nn.Parameter(torch.zeros(3))
        self.log_lags = nn.Parameter(torch.zeros(drives))
        self.network = Network(6 + drives, 6, width, 1) if width else None
        self.log_fade = nn.Parameter(torch.zeros(6*H))
        self.direct = nn.Parameter(torch.zeros(drives,6))
        self.register_buffer("units", torch.ones(4))
        self.register_buffer("trim", torch.zeros(2, 3))

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), 6*H+len(self.system.inputs)))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        return State(state.x, torch.cat([state.hidden[:,:6*H],self.scales.inputs(u)],1))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        h, wanted = dt[:, None], self.scales.inputs(u)
        gust, motors = state.hidden.tensor_split([6*H],1)
        parts = h / self.lags
        left = (-parts).exp()
        mean = wanted + (motors - wanted) * (1 - left) / parts  # over the step
        x = integrators.rk4(lambda x,d:self._rates(x,d,gust,wanted), state.x, mean, h)
        gust = gust*(-h/(50*self.facts.get("step",1.)*self.log_fade.exp())).exp()
        return State(self.geometry.normalised(x), torch.cat([gust,wanted + (motors - wanted) * left],1))

    @property
    def lags(self) -> Tensor:
        """Each motor's time constant, in seconds."""
        return self.facts.get("lag", 1.0) * self.log_lags.exp()

    @property
    def memory(self) -> int:
        return MEMORY

    @property
    def latent_states(self) -> int:
        return 6*H

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        """Start from a regression of the accelerations, under the lag that explains them best."""
        from scipy.signal import lfilter

        super().adapt(data)
        limit_step(self, order=4)
        scales, runs, step = self.scales, data.filled(smooth=True), self.facts["step"]
        sizes = [v[columns] for v in (scales.spread, scales.rate) for columns in (self.v, self.spin)]
        self.units.copy_(torch.stack(sizes).square().mean(1).sqrt().clamp(min=1e-9))
        x = self.tensor(np.concatenate([(x[1:] + x[:-1]) / 2 for x in runs.x]))
        x = self.geometry.normalised(x)
        rates = self.tensor(np.concatenate([np.diff(x, axis=0) / np.diff(t)[:, None] for t, x, _ in runs]))
        turns = torch.stack([rotated(x[:, self.turn], e.expand(len(x), 3)) for e in torch.eye(3).to(x)], 2)
        best = np.inf
        for lag in LAGS:
            keep = np.exp(-1 / lag)
            inputs = [array(scales.inputs(self.tensor(u[:-1]))) for u in runs.u]
            drives = self.tensor(np.concatenate([u[:1] + lfilter([1 - keep], [1, -keep], u - u[:1], 0) for u in inputs]))
            terms = self.forces.terms(*self._speeds(x), drives)
            causes = torch.cat([torch.eye(3).to(x).expand(len(x), 3, 3), (turns[:, :, None] * terms[:, None, :, None]).flatten(2)], 2).flatten(0, 1)
            fits, error = [], 0.0
            for a, b in ((causes, rates[:, self.v].flatten()[:, None] / self.units[2]), (terms, rates[:, self.spin] / self.units[3])):
                ridge = torch.ones(a.shape[1]).to(a)
                fits.append(torch.linalg.solve(a.T @ a + torch.diag(ridge), a.T @ b))
                error += float((a @ fits[-1] - b).square().mean().log())
            if error < best:
                best, self.facts["lag"] = error, lag * step
                weights = torch.cat([fits[0][3:].view(-1, 3), fits[1]], 1)
                self.trim.copy_(torch.stack([fits[0][:3, 0], weights[0, :3]]))
                weights[0, :3] = 0
                self.forces.weight.copy_(weights)
        self.facts["matched"] = True
        if os.environ.get("DBG"): print(self.facts["lag"], self.trim*self.units[2], self.units)

    def _speeds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        own = rotated(x[:, self.turn], x[:, self.v], inverse=True)
        return own / self.units[0], x[:, self.spin] / self.units[1]

    def _rates(self, x: Tensor, drives: Tensor, gust, now) -> Tensor:
        speeds = self._speeds(x)
        loads = self.forces(*speeds, drives) + (now-drives)@self.direct*int(os.environ.get("DIR",0))
        if H: loads = loads + 0.3*gust
        if self.network is not None:
            loads = loads + 0.3 * self.network(torch.cat([*speeds, drives], 1))
        pull = self.trim[0] + self.gravity + rotated(x[:, self.turn], self.trim[1] + loads[:, :3])
        rates = torch.cat([pull * self.units[2], loads[:, 3:] * self.units[3]], 1)
        return self.kinematics(x, rates[:, self.order])
