"""Everything that shapes a training run, apart from the environment."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from physzoo.errors import PhyszooError, unknown
from physzoo.perception.pictures import KEPT, SMALLEST

GRADIENTS = ("auto", "model", "critic", "score")
OBSERVED = ("state", "pixels")
NARROW, WIDE = 64, 128  # the usual widths
# What an agent's networks are built for. A run that starts from an agent keeps these.
STRUCTURE = (
    *("width", "features", "shaping", "base", "mirror", "equivariant"),
    *("invariant", "primitive", "route", "loads", "observe", "picture"),
)


@dataclass(frozen=True)
class Settings:
    """None means that the value is taken from the environment, the data or the step budget."""

    model: Any = "auto"  # a family's name, or a model to start from
    options: dict[str, Any] = field(default_factory=dict)  # of the family
    steps: int = 5000
    seed: int = 0
    eval_episodes: int = 5

    observe: str = "state"  # what the environment gives, or "pixels" that are rendered
    picture: int = 64  # pixels along the longer side of those
    dt: float | None = None  # seconds in one step of the environment
    action_repeat: int | None = None
    episode_steps: int | None = None  # where a training episode is cut off

    # Physics. A formula is equation text, a list of such, or a function of torch tensors.
    reward: Any = None  # a formula of state and inputs, in place of the learned reward
    shaping: Any = None  # a potential, in spans of reward
    features: Any = ()  # more for the actor and critic to see
    base: Any = None  # a controller that the actor adds to: a formula, or "lqr"
    mirror: Any = ()  # the channels and inputs that a symmetry flips, or "all"
    equivariant: bool = False  # build the mirror into the policy as well as the data
    invariant: Any = None  # channels that neither motion nor reward depends on
    primitive: float | None = None  # seconds of a movement primitive, in place of a network
    curriculum: bool = True  # also imagine from around the best state of rest
    randomize: float = 0.0  # the largest relative error that imagination gives the model

    ensemble: int = 1  # members of the model
    explore: float | None = None  # the bonus for disagreement; by default 1 while reward is sparse
    gradient: str = "auto"  # where the actor's comes from: "model" if that is smooth, or "critic"
    plan: int = 0  # plans sampled for each action
    mpc: int = 0  # the horizon of an MPC that acts in place of the actor
    route: int | None = None  # the most decisions of an optimised route to the goal
    pessimism: bool = True  # with no steps: keep to the states and actions of the logs

    safety: bool = False  # keep to the system's limits, by `SafetyFilter`
    phyfilter: bool = False  # cancel what the model misses, by `Compensator`
    loads: float | None = (
        None  # in imagination, as a share of an input's reach; with phyfilter, 0.5
    )

    updates: int | None = None  # of actor and critic, after each round of episodes
    batch: int = 64
    horizon: int = 16  # imagined decisions
    discount: float = 0.98  # for each decision
    trace: float = 0.95  # lambda
    width: int | None = None
    rate: float = 1e-2
    noise: float = 0.3  # on the action before it is squashed
    calming: float = 0.5  # what is left of the noise at the end; less where balance is fine

    def __post_init__(self) -> None:
        for name in ("steps", "seed", "eval_episodes", "updates"):
            self._check(name, int, 0)
        for name in ("action_repeat", "episode_steps"):
            self._check(name, int, 1)
        for name, most in {"batch": 10**5, "horizon": 1000, "width": 4096, "ensemble": 100}.items():
            self._check(name, int, 1, most)
        for name in ("dt", "rate", "primitive", "noise"):
            self._check(name, float, 1e-12, 1e12)
        self._check("picture", int, SMALLEST, KEPT)
        if self.observe not in OBSERVED:
            raise unknown("observe", self.observe, OBSERVED)
        self._check("plan", int, 0, 10**5)
        self._check("mpc", int, 0, 2000)
        self._check("loads", float, 0, 0.9)
        if self.mpc and (self.plan or self.route or self.primitive is not None):
            raise PhyszooError("mpc acts in place of plan, route and primitive. Give one of them.")
        self._check("route", int, 0, 2000)
        self._check("explore", float, 0, 1000)
        self._check("calming", float, 1e-6, 1)
        self._check("trace", float, 0, 1)
        self._check("randomize", float, 0, 0.9)
        self._check("discount", float, 0, 0.9999)
        for name in ("equivariant", "curriculum", "pessimism", "safety", "phyfilter"):
            if getattr(self, name) not in (True, False):
                raise PhyszooError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.gradient not in GRADIENTS:
            raise unknown("gradient", self.gradient, GRADIENTS)
        if not isinstance(self.options, dict):
            raise PhyszooError(f"options must map names to values, not {self.options!r}.")
        if self.mirror != "all" and not isinstance(self.mirror, list | tuple):
            raise PhyszooError(f'mirror must be "all" or a list of names, not {self.mirror!r}.')
        if not isinstance(self.invariant, list | tuple | None):
            raise PhyszooError(f"invariant must be a list of names, not {self.invariant!r}.")
        if self.invariant and self.base == "lqr":
            raise PhyszooError('base="lqr" holds every channel, so none can be invariant.')
        if self.route and (self.base != "lqr" or self.route < 4):
            raise PhyszooError('route needs 4 decisions or more, and base="lqr" to hold the goal.')
        if self.equivariant and not self.mirror:
            raise PhyszooError("equivariant needs mirror: the channels and inputs that flip.")

    @classmethod
    def of(cls, **values: Any) -> "Settings":
        cls.check_names(values)
        return cls(**values)

    @classmethod
    def check_names(cls, values: dict[str, Any]) -> None:
        names = [setting.name for setting in fields(cls)]
        for name in values.keys() - names:
            raise unknown("setting", name, names)

    @property
    def needs_smooth_model(self) -> bool:
        """Options are taken to be those of the first smooth family that accepts them."""
        guards = self.safety or self.phyfilter or self.mpc or self.base == "lqr"
        return bool(guards or self.options or self.gradient == "model" or not self.steps)

    @property
    def is_plain(self) -> bool:
        """Whether the user has said nothing that reads the state, or sets the policy's form."""
        formulas = self.reward, self.shaping, self.base, self.primitive
        return all(f is None for f in formulas) and not (
            self.features or self.mirror or self.safety
        )

    @property
    def rendered(self) -> int:
        """The size of the pictures that are rendered for the agent, or 0."""
        return self.picture * (self.observe == "pixels")

    def noise_at(self, progress: float) -> float:
        return self.noise * self.calming ** min(progress, 1)

    def described(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def _check(self, name: str, kind: type, low: float, high: float = math.inf) -> None:
        value = getattr(self, name)
        if value is None and getattr(Settings, name) is None:
            return
        try:
            is_valid = kind(value) == value and low <= value <= high
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
            number = "a whole number" if kind is int else "a number"
            raise PhyszooError(f"{name} must be {number}, {span}, not {value!r}.")
        object.__setattr__(self, name, kind(value))
