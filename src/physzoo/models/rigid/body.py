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
from physzoo.numerics.matrices import array
from physzoo.system.channels import Position, Velocity
from physzoo.system.geometry import rotated
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

LAGS = (0.03, 0.3, 1, 2, 4, 8, 16)  # steps, which are tried for a start
MEMORY = 24  # rows


class FreeBody(Dynamics):
    """`hidden` holds the motors' states, in deviations of their commands. A `width` above zero
    adds a network of so many units to the forces."""

    family = "body"
    remembers = True
    units: Tensor  # (4,): a typical speed, rate of turn, and acceleration of each
    trim: Tensor  # (2, 3): gravity and the usual thrust at the start of the fit

    def __init__(self, system: System, *, width: int = 0) -> None:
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
        self.forces, self.pull = BodyForces(drives), nn.Parameter(torch.zeros(3))
        self.log_lags = nn.Parameter(torch.zeros(drives))
        self.network = Network(6 + drives, 6, width, 1) if width else None
        self.register_buffer("units", torch.ones(4))
        self.register_buffer("trim", torch.zeros(2, 3))

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), len(self.system.inputs)))

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        return State(state.x, self.scales.inputs(u))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        h, wanted = dt[:, None], self.scales.inputs(u)
        motors, parts = state.hidden, h / self.motor_lags
        left = (-parts).exp()
        mean = wanted + (motors - wanted) * (1 - left) / parts  # over the step
        x = integrators.rk4(self._rates, state.x, mean, h)
        return State(self.geometry.normalised(x), wanted + (motors - wanted) * left)

    @property
    def motor_lags(self) -> Tensor:
        """Each motor's time constant, in seconds."""
        return self.facts.get("lag", 1.0) * self.log_lags.exp()

    @property
    def gravity(self) -> Tensor:
        """In the world's frame, (3,)."""
        return (self.trim[0] + self.pull) * self.units[2]

    @property
    def is_physical(self) -> bool:
        return True

    @property
    def memory(self) -> int:
        return MEMORY

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        """Start from a regression of the accelerations, under the lag that explains them best."""
        super().adapt(data)
        limit_step(self, order=4)
        scales, runs = self.scales, data.filled(smooth=True)
        sizes = [
            v[columns] for v in (scales.spread, scales.rate) for columns in (self.v, self.spin)
        ]
        self.units.copy_(torch.stack(sizes).square().mean(1).sqrt().clamp(min=1e-9))
        middles = np.concatenate([(x[1:] + x[:-1]) / 2 for x in runs.x])
        x = self.geometry.normalised(self.tensor(middles))
        rates = self.tensor(np.concatenate([np.diff(x, axis=0) for x in runs.x]))
        rates /= self.tensor(runs.intervals[:, None])
        fits = {lag: self._regressed(x, rates, self._lagged(runs, lag)) for lag in LAGS}
        lag = min(fits, key=lambda each: fits[each][0])
        _, gravity, weights = fits[lag]
        # These two are large and nearly cancel, so no prior may shrink them.
        self.trim.copy_(torch.stack([gravity, weights[0, :3]]))
        weights[0, :3] = 0
        self.forces.weight.copy_(weights)
        self.facts.update(lag=lag * self.facts["step"], matched=True)

    def _lagged(self, runs: Trajectories, steps: float) -> Tensor:
        """Return the motors' states in mid-step, under a lag of so many steps."""
        from scipy.signal import lfilter

        keep, found = np.exp(-1 / steps), []
        for inputs in runs.u:
            u = array(self.scales.inputs(self.tensor(inputs[:-1])))
            before = u[:1] + lfilter([0, 1 - keep], [1, -keep], u - u[:1], 0)
            found.append(u + (before - u) * (1 - keep) * steps)
        return self.tensor(np.concatenate(found))

    def _regressed(self, x: Tensor, rates: Tensor, drives: Tensor) -> tuple[float, Tensor, Tensor]:
        """Return the logarithm of the error, gravity, and the weights of the forces."""
        terms, axes = self.forces.terms(*self._speeds(x), drives), torch.eye(3).to(x)
        turns = torch.stack([rotated(x[:, self.turn], e.expand(len(x), 3)) for e in axes], 2)
        pushes = (turns[:, :, None] * terms[:, None, :, None]).flatten(2)
        pushes = torch.cat([axes.expand(len(x), 3, 3), pushes], 2).flatten(0, 1)
        force, first = _ridge(pushes, rates[:, self.v].reshape(-1, 1) / self.units[2], 6)
        torque, second = _ridge(terms, rates[:, self.spin] / self.units[3], 1)
        return first + second, force[:3, 0], torch.cat([force[3:].view(-1, 3), torque], 1)

    def _speeds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        own = rotated(x[:, self.turn], x[:, self.v], inverse=True)
        return own / self.units[0], x[:, self.spin] / self.units[1]

    def _rates(self, x: Tensor, drives: Tensor) -> Tensor:
        speeds = self._speeds(x)
        loads = self.forces(*speeds, drives)
        if self.network is not None:
            loads = loads + 0.3 * self.network(torch.cat([*speeds, drives], 1))
        pull = self.trim[0] + self.pull + rotated(x[:, self.turn], self.trim[1] + loads[:, :3])
        rates = torch.cat([pull * self.units[2], loads[:, 3:] * self.units[3]], 1)
        return self.kinematics(x, rates[:, self.order])


def _ridge(causes: Tensor, effects: Tensor, free: int) -> tuple[Tensor, float]:
    """Return weights under a prior of order one, but for the first `free`; and the log error."""
    prior = torch.ones(causes.shape[1]).to(causes)
    prior[:free] = 1e-4
    weights = torch.linalg.solve(causes.T @ causes + torch.diag(prior), causes.T @ effects)
    return weights, float((causes @ weights - effects).square().mean().log())
