"""`diffsim`: a differentiable rigid-body simulator.

    M(q) v' + b(q, v) = motors + contacts - springs - friction

The tree of hinges and slides comes from MJCF, in SI units. Whatever is learned stays physical:
masses are positive, inertias are those of a real body, and friction only dissipates. Unfitted, it
reproduces MuJoCo's RK4, Euler and implicitfast steps, and refuses a description for which it would
not. Its contacts and joint limits act, unless `contacts=False`. Dry friction that it does not
name is smooth. The optional residual guarantees nothing.
Sutanto et al., "Encoding Physical Constraints in Differentiable Newton-Euler Algorithm" (2020).
"""

import copy
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.errors import FitWarning, PhyszooError, unknown
from physzoo.models.energy.basis import NETWORK_WEIGHT
from physzoo.models.energy.forces import FIRST_ROOT, STICKING_SPEED, off_zero, scaled_inputs
from physzoo.models.fit_options import FitOptions
from physzoo.models.flow import Flow
from physzoo.models.interface import InertiaSource, Learner
from physzoo.models.layers import Network, joint_columns, refuse_domain
from physzoo.models.rigid.contacts import Contacts
from physzoo.models.rigid.mechanism import Frame, Mechanism
from physzoo.models.rigid.tree import Tree, from_mjcf, planar_chain
from physzoo.numerics import integrators
from physzoo.numerics.matrices import solve_positive
from physzoo.system.channels import Angle, Velocity
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

GROUPS = ("inertia", "friction", "gears", "lengths", "springs", "contacts")


class RigidBodies(Flow):
    """`mjcf` is a path or XML text; the saved model holds the tree and needs no file. Without it,
    the joints are taken to form a chain in a vertical plane, with relative angles.

    `learn` names what is fitted, from `GROUPS`: by default inertia and friction, and also gears
    and lengths where no file gives them.
    """

    family = "diffsim"
    force: Tensor  # (joints,) a typical force
    nominal: Tensor  # (3, joints) the square roots of damping, dry friction and armature
    stiffness: Tensor
    slack: Tensor

    def __init__(
        self,
        system: System,
        *,
        mjcf: str | Path | Tree | None = None,
        learn: Sequence[str] | None = None,
        contacts: bool | None = None,
        residual: bool = False,
        width: int = 8,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        refuse_domain(system, self.family)
        q, v = joint_columns(system, self.family, Velocity)
        if not isinstance(mjcf, str | Path | dict | None):
            raise PhyszooError(f"mjcf must be a path or XML text, not {type(mjcf).__name__}.")
        given = from_mjcf(mjcf, contacts) if isinstance(mjcf, str | Path) else mjcf
        tree = given or planar_chain([system.columns[column] for column in q])
        if stops := _stops(tree.pop("ignored", None), system, _matched(system, tree, q, v)[0]):
            assert isinstance(mjcf, str | Path)
            try:
                given = tree = from_mjcf(mjcf, contacts=True)
                contacts = True
            except PhyszooError as reason:
                message = f"diffsim leaves out {stops}, so it is wrong where they act: {reason}"
                warnings.warn(f"{message} Fit mujoco, or give contacts=False.", FitWarning, 3)
        if contacts and "contacts" not in tree:
            raise PhyszooError("contacts needs mjcf: the shapes of the bodies and of the ground.")
        if learn is None:
            learn = GROUPS[: 4 if given is None else 2 if tree["motors"] else 3]
            learn += ("contacts",) * bool(contacts)
        learn = [learn] if isinstance(learn, str) else list(learn)
        for group in set(learn) - set(GROUPS):
            raise unknown("group to learn:", group, GROUPS)
        options = {"mjcf": given, "learn": learn, "residual": residual, "width": width}
        super().__init__(system, integrator=integrator, adjoint=adjoint, **options)
        self.options |= {"contacts": True} if contacts else {}
        self.tree, self.mechanism = tree, Mechanism(tree, learn)
        self.q, self.v = _matched(system, tree, q, v)
        self.drives = _drives(system, tree)
        self.kinematics = Kinematics(system)
        self.rest = [i for i in self.kinematics.learned if i not in v]
        self.order = [(self.v + self.rest).index(i) for i in self.kinematics.learned]
        if given is not None:
            self.facts["longest_step"] = tree["timestep"]
            if integrator == "auto":
                self.facts["integrator"] = tree["integrator"]

        def column(key: str) -> Tensor:
            return torch.tensor([joint[key] for joint in tree["joints"]])

        self.register_buffer("force", torch.ones(len(q)))
        self.register_buffer("nominal", column("friction").T.sqrt(), persistent=False)
        self.register_buffer("stiffness", column("stiffness"), persistent=False)
        self.register_buffer("slack", column("slack"), persistent=False)
        self.friction = nn.Parameter(torch.zeros(3, len(q)), "friction" in learn)
        self.gears = nn.Parameter(torch.zeros(len(system.inputs), len(q)), "gears" in learn)
        self.springs = nn.Parameter(torch.zeros(len(q))) if "springs" in learn else None
        sizes = len(tree["bodies"]), len(q)
        found = tree["contacts"] if contacts else tree.get("dry")
        is_learned = bool(contacts) and "contacts" in learn
        self.contacts = None if found is None else Contacts(found, *sizes, is_learned)
        outputs = len(q) * bool(residual) + len(self.rest)
        seen = self.geometry.embedded_size + len(system.inputs)
        self.network = Network(seen, outputs, width, 1) if outputs else None

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        return self._slope(x, u, None)

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        if self.facts["integrator"] != "semi-implicit" or not self.tree.get("implicit_damping"):
            return super().advance(state, u, dt, generator)
        h = dt[:, None]
        x = integrators.semi_implicit(
            lambda x, u: self._slope(x, u, h), state.x, u, h, self.q, self.v
        )
        return State(self.geometry.turned(state.x, x, h, lateness=1), state.hidden)

    def energy(self, x: Tensor) -> Tensor:
        """Kinetic, gravitational and spring energy (batch,), in joules."""
        q, v = x[:, self.q], x[:, self.v]
        mass, _, potential = self.mechanism(self._frames(x))
        momentum = (mass @ v[..., None])[..., 0] + self._losses()[2] * v
        return potential + 0.5 * (momentum * v + self._springs() * (q - self.slack).square()).sum(1)

    def inertia(self, x: Tensor) -> Tensor:
        mass = self.mechanism(self._frames(x))[0] + torch.diag_embed(self._losses()[2])
        order = [self.q.index(column) for column in sorted(self.q)]
        return mass[:, order][:, :, order]

    @property
    def inertia_source(self) -> InertiaSource:
        return "bodies"

    @torch.no_grad()
    def physical(self) -> dict[str, dict[str, Any]]:
        """The present values, by the names of bodies and joints. Motion fixes only combinations."""
        columns = zip(*self.mechanism.inertias(), self.mechanism.positions())
        keys = "mass", "center", "inertia", "position"
        return {
            "bodies": {
                body["name"]: {key: value.tolist() for key, value in zip(keys, values)}
                for body, values in zip(self.tree["bodies"], columns)
            },
            "joints": {
                self.system.names[column]: dict(zip(("damping", "dry", "armature"), values))
                for column, values in zip(self.q, self._losses().T.tolist())
            },
        }

    @torch.no_grad()
    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        if self.contacts is not None and self.contacts.fastest:
            stable = max(self.tree["timestep"], 1 / self.contacts.fastest)
            self.facts["longest_step"] = min(self.facts["longest_step"], stable)
        center = self.scales.center[None]
        mass = self.mechanism(self._frames(center))[0][0].diagonal()
        self.force.copy_((mass + self.nominal[2].square()) * self.scales.rate[self.v])
        if self.friction.requires_grad:
            self.friction.copy_(FIRST_ROOT * (self.nominal == 0))

    @torch.no_grad()
    def leave_bounds(self) -> None:
        if self.friction.requires_grad:
            self.friction.copy_(off_zero(self.friction).where(self.nominal == 0, self.friction))

    @property
    def has_stops(self) -> bool:
        return "contacts" in self.options

    def learner(self) -> Learner:
        is_guessed = self.options["mjcf"] is None and "lengths" in self.options["learn"]
        is_open = is_guessed and len(self.q) > 2 and not self.facts.get("started")
        return self._start if is_open and super().learner() == "second-order" else super().learner()

    def _start(self, data: Trajectories, fitting: FitOptions) -> None:
        """A long chain has wrong minima. Try it hanging and standing, and go on from the best."""
        assert fitting.learn is not None
        self.facts["started"], trials = True, []
        for length in () if fitting.warm else (0.0, 1.5, -1.5):
            trial = copy.deepcopy(self)
            is_link = trial.mechanism.position[:, 2] != 0
            trial.mechanism.position_offset.data[is_link, 2] = length
            fitting.learn(trial, data, FitOptions(fitting.seed, quick=True))
            trials.append(trial)
        if trials:
            best = min(trials, key=lambda trial: math.prod(trial.facts["error"]))
            self.load_state_dict(best.state_dict())
        fitting.learn(self, data, fitting)

    def _frames(self, x: Tensor) -> list[Frame]:
        return self.mechanism.frames(x[:, self.q], x[:, self.v])

    def _springs(self) -> Tensor:
        """Only the springs that the file names are there to be learned."""
        return self.stiffness if self.springs is None else self.stiffness * self.springs.exp()

    def _losses(self) -> Tensor:
        """Damping, dry friction and armature, (3, joints)."""
        speed, rate = self.scales.spread[self.v], self.scales.rate[self.v].clamp(min=1e-30)
        units = torch.stack([self.force / speed, self.force, self.force / rate])
        return (self.nominal + units.sqrt() * self.friction).square()

    def _slope(self, x: Tensor, u: Tensor, h: Tensor | None) -> Tensor:
        """With `h`, damping acts at the velocity after a step that long, as in MuJoCo's Euler."""
        scales, q, v = self.scales, x[:, self.q], x[:, self.v]
        mass, bias, _ = self.mechanism(frames := self._frames(x))
        damping, dry, armature = self._losses()
        smooth = dry if self.contacts is None else dry * (self.contacts.sticking[1] == 0)
        friction = damping * v + smooth * (v / (STICKING_SPEED * scales.spread[self.v])).tanh()
        driven, servo_damping = self._motors(q, v, u)
        force = driven - bias - friction - self._springs() * (q - self.slack)
        rates = x[:, :0]
        if self.network is not None:
            learned = self.network(torch.cat([scales.state(x), scales.inputs(u)], 1))
            rates = learned[:, : len(self.rest)] * scales.rate[self.rest]
            if self.options["residual"]:
                force = force + NETWORK_WEIGHT * self.force * learned[:, len(self.rest) :]
        if self.contacts is not None:
            whole = mass + torch.diag_embed(armature)
            force = force + self.contacts(frames, q, v, whole, force, dry)
        if self.tree.get("implicit_servos"):
            damping = damping + servo_damping
        mass = mass + torch.diag_embed(armature if h is None else armature + h * damping)
        return self.kinematics(x, torch.cat([solve_positive(mass, force), rates], 1)[:, self.order])

    def _motors(self, q: Tensor, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The motors' forces on the joints, and how fast those fall with the joints' speeds."""
        forces, drives = [torch.zeros_like(q[:, 0])] * len(self.q), scaled_inputs(u, self.scales)
        dampings, clamped = list(forces), list(u.unbind(1))
        for motor, drive in zip(self.tree["motors"], self.drives):
            joint, gear, (constant, by_length, by_speed) = (
                motor["joint"],
                motor["gear"],
                motor["bias"],
            )
            clamped[drive] = clamped[drive].clamp(*motor["input_range"])
            own = motor["gain"] * clamped[drive] + constant
            own = own + gear * (by_length * q[:, joint] + by_speed * v[:, joint])
            forces[joint] = forces[joint] + gear * own.clamp(*motor["force_range"])
            low, high = motor["force_range"]
            is_free = ((own > low) & (own < high)).to(own)
            dampings[joint] = dampings[joint] - gear**2 * by_speed * is_free
        if clamped:
            drives = scaled_inputs(torch.stack(clamped, 1), self.scales)
        return torch.stack(forces, 1) + self.force * (drives @ self.gears), torch.stack(dampings, 1)


def _drives(system: System, tree: Tree) -> list[int]:
    """Each motor's input: by name if all names agree, else in their order."""
    names = [motor.get("name") for motor in tree["motors"]]
    if set(names) == set(system.input_names):
        return [system.input_names.index(name) for name in names]
    return list(range(len(names)))


def _stops(ignored: dict[str, Any] | None, system: System, q: list[int]) -> str:
    """Name what needs contacts. A limit that the system declares does not: `Projected` has it."""
    if not ignored:
        return ""
    joints = [system.columns[q[joint]] for joint in ignored["limits"]]
    found = [f"the limits of {joint.name!r}" for joint in joints if joint.limits is None]
    return " and ".join(["the contacts"] * ignored["shapes"] + found)


def _matched(system: System, tree: Tree, q: list[int], v: list[int]) -> tuple[list[int], list[int]]:
    """The columns in the order of the joints: by name if all names agree, else as they are."""
    joints, names = tree["joints"], [system.names[column] for column in q]
    motors, inputs = len(tree["motors"]), len(system.inputs)
    if len(joints) != len(q) or motors not in (0, inputs):
        raise PhyszooError(
            f"The MJCF has {len(joints)} joints and {motors} actuators, and the system has "
            f"{len(q)} coordinates and {inputs} inputs. They must agree."
        )
    if {joint["name"] for joint in joints} == set(names):
        order = [names.index(joint["name"]) for joint in joints]
        q, v = [q[i] for i in order], [v[i] for i in order]
    for joint, column in zip(joints, q):
        if not joint["hinge"] and isinstance(system.columns[column], Angle):
            raise PhyszooError(
                f"{system.names[column]!r} is an Angle, and its MJCF joint is a slide. "
                "Name the channels after the joints, or list them in the same order."
            )
    return q, v
