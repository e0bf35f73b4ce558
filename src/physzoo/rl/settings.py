"""Everything that shapes a training run, apart from the environment."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from physzoo.errors import PhyszooError, unknown


@dataclass(frozen=True)
class Settings:
    """None means that the value is taken from the environment or the step budget."""

    model: Any = "auto"  # a family's name, or a model to start from
    options: dict[str, Any] = field(default_factory=dict)  # of the family
    steps: int = 5000
    seed: int = 0
    eval_episodes: int = 5

    dt: float | None = None  # seconds in one step of the environment
    action_repeat: int | None = None
    episode_steps: int | None = None  # where a training episode is cut off

    safety: bool = False  # keep to the system's limits, by `SafetyFilter`
    phyfilter: bool = False  # cancel what the model misses, by `Compensator`

    updates: int = 200  # of actor and critic, after each round of episodes
    batch: int = 64
    horizon: int = 16  # imagined decisions
    discount: float = 0.98  # for each decision
    trace: float = 0.95  # lambda
    width: int = 64
    rate: float = 4e-3
    noise: float = 0.3  # on the action before it is squashed
    x: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("seed", "eval_episodes", "updates"):
            self._check(name, int, 0)
        for name in ("steps", "action_repeat", "episode_steps", "batch", "horizon", "width"):
            self._check(name, int, 1)
        for name in ("dt", "rate"):
            self._check(name, float, 1e-12)
        self._check("noise", float, 0)
        self._check("trace", float, 0, 1)
        self._check("discount", float, 0, 0.9999)

    @classmethod
    def of(cls, **values: Any) -> "Settings":
        names = [setting.name for setting in fields(cls)]
        for name in values.keys() - names:
            raise unknown("setting", name, names)
        return cls(**values)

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
