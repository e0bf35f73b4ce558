"""`mujoco`: a robot's description, stepped by MuJoCo, with its parameters fitted to a log.

    M(q) v' + b(q, v) = actuators + springs + dampers + constraints + residual

Every joint, actuator, tendon and contact is MuJoCo's own. Inertias are those of real bodies, and
friction only dissipates. The residual force guarantees nothing; it is held over each row. Without
it, plain MuJoCo reproduces the model from the MJCF that it writes. Derivatives are by differences.
Todorov, Erez and Tassa, "MuJoCo: A physics engine for model-based control" (2012).
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.compile.functions import Differenced, refuse_tracing
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.io.files import expanded, write_atomically
from physzoo.models.described import Described, WeightKinds
from physzoo.models.interface import Dynamics
from physzoo.models.layers import Network, refuse_domain
from physzoo.models.rigid import description
from physzoo.models.rigid.description import Source
from physzoo.models.rigid.engine import Engine
from physzoo.models.rigid.matching import fitted_to, layout_of
from physzoo.models.rigid.parameters import Parameters
from physzoo.models.rigid.residual import ResidualForce
from physzoo.models.table import build
from physzoo.numerics.matrices import array, placed
from physzoo.system.channels import Position
from physzoo.system.system import System

TYPICAL_ROWS = 300  # that are kept as typical of the data
HIDDEN_ROWS = 16  # in which the actuators' states forget their start, if they are not declared


class Simulator(Described):
    """`mjcf` is MJCF or URDF, as a path or as text; the saved model needs no file.

    `gains` are the stiffness and damping of servos that the description has as plain motors.
    `residual` forces or forbids the learned force, which by default held-out data decide on.
    `hidden` holds the actuators' states, unless the system declares them.
    """

    family = "mujoco"
    residual: ResidualForce
    units: Tensor  # of the weights
    sizes: Tensor  # of the entries of the engine's row

    def __init__(
        self,
        system: System,
        *,
        mjcf: Source | None = None,
        gains: Sequence[float] | None = None,
        residual: bool | None = None,
    ) -> None:
        refuse_domain(system, self.family)
        if mjcf is None:
            raise PhyszooError("mujoco needs mjcf=, an MJCF or URDF as a path or as text.")
        if gains is not None and not (np.shape(gains) == (2,) and min(gains) > 0):
            raise PhyszooError(f"gains must be a stiffness and a damping above 0, not {gains!r}.")
        gains, assumed = gains and list(map(float, gains)), {}
        self.original = None if isinstance(mjcf, dict) else mjcf
        if not isinstance(mjcf, dict):
            spec = description.explicit(description.read_description(mjcf))
            assumed = fitted_to(spec, system, gains)
            for actuator in spec.actuators:  # `declared` has made their delays the system's
                actuator.delay, actuator.nsample = 0, 0
            mjcf = description.standalone(spec) | (
                {"guessed": "gains"} if "servos" in assumed else {}
            )
        super().__init__(system, mjcf=mjcf, gains=gains, residual=residual)
        self.engine = engine = Engine(mjcf)
        self.layout = layout = layout_of(engine.model, system)
        self.own = layout.qpos + layout.qvel + layout.act
        self.rest = [column for column in range(system.size) if column not in self.own]
        self.weights = nn.Parameter(torch.zeros(engine.count))
        self.residual = ResidualForce(engine.model).requires_grad_(False)
        seen = self.geometry.embedded_size + len(system.inputs)
        self.rest_rates = Network(seen, len(self.rest), 0, 1) if self.rest else None
        if self.rest:  # such a channel may be a function of the pose, as a hand's place is
            poses = self._pose(torch.zeros(1, system.size)).shape[1]
            self.pose_map = nn.Parameter(torch.zeros(len(self.rest), poses))
        self.register_buffer("units", torch.ones(engine.count))
        self.register_buffer("sizes", torch.ones(int(engine.edges[-1])))
        self.facts.update(assumed=list(assumed.values()), residual=False)

    @classmethod
    def declared(cls, system: System, options: Mapping[str, Any]) -> System:
        """An actuator's delay in the description is that of its input."""
        if not isinstance(options.get("mjcf"), str | Path) or system.domain is not None:
            return system
        spec = description.read_description(options["mjcf"])
        if not any(actuator.delay for actuator in spec.actuators):
            return system
        bare = replace(system, outputs=())
        fitted_to(spec := description.explicit(spec), bare, options.get("gains"))
        model = description.compiled_model(spec)
        delays = np.repeat(model.actuator_delay, model.actuator_ctrlnum).tolist()
        late = dict(zip(layout_of(model, bare).ctrl, delays))
        inputs = [
            replace(each, delay=late[place] or None) if each.delay is None else each
            for place, each in enumerate(system.inputs)
        ]
        return replace(system, inputs=inputs)

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), self.engine.size - len(self.own)))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        refuse_tracing(
            "MuJoCo steps it, and of the families that take a description only diffsim exports"
        )
        z, ctrl = torch.cat([state.x[:, self.own], state.hidden], 1), self._controls(u)
        qpos, qvel = z.tensor_split(self.engine.edges[:2].tolist(), 1)[:2]
        self.engine.by_force = self.facts["residual"]
        force = (
            self.residual(qpos, qvel, ctrl) if self.facts["residual"] else torch.zeros_like(qvel)
        )
        rows = torch.cat([z, ctrl, force, dt[:, None]], 1)
        if torch.is_grad_enabled():
            # As two nodes, so that autograd skips the simulations of one that it does not need.
            z = Differenced.apply(self.engine, self.engine, rows, self._shared.detach())
            z = z + Differenced.apply(self.engine.zero, self.engine, rows.detach(), self._shared)
        else:
            z = self.engine(rows, self._shared).to(rows)
        x = placed(state.x, self.own, z[:, : len(self.own)])
        if self.rest_rates is not None:
            rates = self.rest_rates(torch.cat([self.scales.state(x), self.scales.inputs(u)], 1))
            carried = (self._pose(x) - self._pose(state.x)) @ self.pose_map.T
            rate, spread = self.scales.rate[self.rest], self.scales.spread[self.rest]
            change = dt[:, None] * rate * rates + spread * (rate > 0) * carried
            x = placed(x, self.rest, x[:, self.rest] + change)
        return State(x, z[:, len(self.own) :])

    def free_run(self, z: Tensor, sequence: Tensor) -> Tensor | None:
        if self.facts["residual"] or self.rest:
            return None
        places = [*self.own, *range(self.system.size, z.shape[1])]
        given = self._controls(sequence[..., :-1]), sequence[..., -1]
        states = self.engine.run(*map(array, (z[:, places], *given, self._shared)))
        return torch.from_numpy(states[..., np.argsort(places)]).to(z)

    def to_mjcf(self, original: Source | None = None) -> str:
        """Return the calibrated MJCF, without the residual force.

        It holds what is only drawn if the `original` description is at hand: if it is given, or
        this model was fitted from it and not loaded.
        """
        return description.as_text(self._calibrated(original))

    def write_mjcf(
        self, path: str | Path, original: Source | None = None, *, overwrite: bool = False
    ) -> None:
        """Write `to_mjcf`, with the paths of any meshes relative to the new file."""
        spec, folder = self._calibrated(original), expanded(path).resolve().parent
        spec.modelfiledir, spec.meshdir, spec.texturedir = f"{folder}/", "", ""
        for asset in (
            asset for asset in (*spec.meshes, *spec.hfields, *spec.textures) if asset.file
        ):
            asset.file = Path(os.path.relpath(asset.file, folder)).as_posix()
        write_atomically(path, description.as_text(spec), overwrite=overwrite)

    @property
    def names(self) -> list[str]:
        return self.engine.parameters.names

    def values(self, weights: np.ndarray) -> np.ndarray:
        return self.engine.parameters.values(weights, array(self.units))

    @property
    def kinds(self) -> WeightKinds:
        return self.engine.parameters.kinds

    def differentiate_by(self, active: np.ndarray, by_state: bool = True) -> None:
        self.engine.active, self.engine.by_state = active, by_state

    def use_residual(self, is_used: bool) -> None:
        self.facts["residual"] = is_used
        self.residual.requires_grad_(is_used)

    def parts_replaced(self) -> None:
        self.use_residual(self.facts.get("residual", False))

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        engine, layout, scales = self.engine, self.layout, self.scales
        stride = data.rows // TYPICAL_ROWS + 1
        x, u = (self.tensor(np.concatenate(part)[::stride]) for part in (data.filled().x, data.u))
        z, ctrl = torch.cat([x[:, self.own], self.initial(x).hidden], 1), self._controls(u)
        rows = np.pad(array(torch.cat([z, ctrl], 1)), ((0, 0), (0, engine.model.nv + 1)))
        contacts, *loads = engine.forward(rows, "ncon", "qfrc_bias", "qfrc_actuator")
        self.facts["impacts"] = bool(np.ptp(contacts))
        speed = array(x[:, layout.qvel].square().mean(0).sqrt())
        speed = speed.clip(min=1e-3 * speed.max() + 1e-9)
        rate = np.maximum(array(scales.rate[layout.qvel]), 1e-3 * speed / self.facts["step"])
        squares = sum(np.nan_to_num(load).var(0) for load in loads)
        force = np.sqrt(squares + (engine.model.dof_M0 * rate) ** 2)
        self.units.copy_(self.tensor(engine.parameters.units(force, speed, rate)))
        self.residual.adapt(
            x[:, layout.qpos], x[:, layout.qvel], ctrl, self.tensor(speed), self.tensor(force)
        )
        sizes = rows[:, : engine.edges[-2]].std(0).clip(min=1e-2)
        self.sizes.copy_(self.tensor(np.r_[sizes, force]))

    def settle(self, data: Trajectories) -> None:
        self.divide_for(self.facts.get("delays", ()))

    def divide_for(self, delays: Sequence[float]) -> None:
        step, steps = self.facts["step"], np.array(delays) / self.facts["step"]
        is_within = bool((np.abs(steps - steps.round()) > 1e-4).any())
        self.facts["longest_step"] = step / float(
            self.engine.substeps(np.float64(step * is_within))
        )

    def guessed(self, data: Trajectories, smooth: bool = False) -> list[np.ndarray]:
        """Smoothing would round off each impact."""
        return super().guessed(data)

    @property
    def has_stops(self) -> bool:
        return True

    @property
    def is_smooth(self) -> bool:
        return False

    @property
    def has_impacts(self) -> bool:
        return self.engine.can_collide

    @property
    def is_physical(self) -> bool:
        return True

    @property
    def memory(self) -> int:
        return HIDDEN_ROWS * (self.engine.size > len(self.own))

    @property
    def cost(self) -> float:
        """A rule of thumb, from the control suite's robots."""
        model = self.engine.model
        step = (
            1e-6 * (3 + 0.8 * model.nv + 0.02 * model.nv**2) * (1 + 3 * (model.opt.integrator == 1))
        )
        return float(step * self.engine.substeps(np.float64(self.facts.get("step", 0))))

    def smooth_twin(self) -> Dynamics | None:
        if self.has_impacts or self.facts["residual"]:
            return None
        with suppress(PhyszooError):
            return build("diffsim", self.system, mjcf=self.to_mjcf(), contacts=False)
        return None

    def remarks(self) -> list[tuple[str, str]]:
        return [("assumed", message) for message in self.facts["assumed"]] + super().remarks()

    @property
    def _shared(self) -> Tensor:
        return torch.cat([self.weights, self.units, self.sizes])

    def _pose(self, x: Tensor) -> Tensor:
        positions = (x / self.scales.spread)[:, self.system.indices(Position)]
        return torch.cat([positions, *self.geometry.links(x), *self.geometry.rotations(x)], 1)

    def _controls(self, u: Tensor) -> Tensor:
        return torch.cat([u, u.new_zeros(*u.shape[:-1], 1)], -1)[..., self.layout.ctrl]

    def _calibrated(self, original: Source | None) -> description.Spec:
        source = original or self.original
        if not (original or description.is_text(source) or expanded(str(source)).is_file()):
            source = None
        spec = description.read_description(source or self.options["mjcf"])
        fitted_to(spec := description.explicit(spec), self.system, self.options["gains"])
        parameters = Parameters(spec)
        if parameters.names != self.names:
            raise PhyszooError("This is not the description that the model was fitted from.")
        parameters.assign(self.values(array(self.weights)))
        step = self.facts.get("step", spec.option.timestep)
        spec.option.timestep = step / float(self.engine.substeps(np.float64(step)))
        late = [*self.facts.get("delays", [0] * len(self.system.inputs)), 0]
        for actuator in spec.actuators:
            delay = late[self.layout.ctrl[self.engine.model.actuator_ctrladr[actuator.id]]]
            actuator.delay, actuator.interp = delay, 1 if delay else 0  # linear
            actuator.nsample = int(delay / spec.option.timestep + 2) * bool(delay)
        return spec
