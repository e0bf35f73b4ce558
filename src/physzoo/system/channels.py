"""The kinds of channel that a system's state and inputs are made of."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from physzoo.errors import PhyszooError


@dataclass(frozen=True)
class Channel:
    """A named quantity. `limits` are hard bounds, such as a rail's ends; None is an open side."""

    name: str
    _: KW_ONLY
    limits: tuple[float | None, float | None] | None = None
    unit: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise PhyszooError(f"A channel needs a name, not {self.name!r}.")
        if self.limits is None:
            return
        try:
            low, high = self.bounds
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high:
            raise PhyszooError(
                f"The limits of {self.name!r} must be (low, high) with low < high, "
                f"not {self.limits!r}."
            )
        sides = tuple(side if math.isfinite(side) else None for side in (low, high))
        object.__setattr__(self, "limits", None if sides == (None, None) else sides)

    @property
    def bounds(self) -> tuple[float, float]:
        """The limits, with infinity on an open side."""
        low, high = (None, None) if self.limits is None else self.limits
        return (-math.inf if low is None else float(low), math.inf if high is None else float(high))

    @property
    def names(self) -> tuple[str, ...]:
        """One name for each column that the channel takes in an array."""
        return (self.name,)


@dataclass(frozen=True)
class Scalar(Channel):
    """A state with no further structure: a temperature, a level, a voltage."""


@dataclass(frozen=True)
class Position(Channel):
    """A coordinate along a line."""


@dataclass(frozen=True)
class Angle(Channel):
    """A coordinate on a circle, in radians. Values may be wrapped or run on.

    `cos_sin` gives the two places in an environment's observation that hold its cosine and sine.
    """

    _: KW_ONLY
    cos_sin: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cos_sin is not None:
            object.__setattr__(self, "cos_sin", tuple(self.cos_sin))


@dataclass(frozen=True)
class Velocity(Channel):
    """The time derivative of the position or angle named `of`."""

    of: str


@dataclass(frozen=True)
class Momentum(Channel):
    """The momentum conjugate to the position or angle named `of`."""

    of: str


@dataclass(frozen=True)
class Quaternion(Channel):
    """An orientation. It takes four columns: `<name>_w`, `_x`, `_y` and `_z`."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.name}_{part}" for part in "wxyz")


@dataclass(frozen=True)
class AngularVelocity(Channel):
    """How fast the quaternion named `of` turns, in the body's frame: `<name>_x`, `_y` and `_z`."""

    of: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.name}_{axis}" for axis in "xyz")


@dataclass(frozen=True)
class Output(Channel):
    """A sensor's reading that is no state, but a function of the state."""


@dataclass(frozen=True)
class Input(Channel):
    """A command or a measured disturbance, held over each step. It acts `delay` seconds late."""

    _: KW_ONLY
    delay: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay is None:
            return
        if not (isinstance(self.delay, Real) and 0 <= float(self.delay) < math.inf):
            raise PhyszooError(
                f"The delay of {self.name!r} must be zero or more seconds, not {self.delay!r}."
            )
        object.__setattr__(self, "delay", float(self.delay))


KINDS: dict[str, type[Channel]] = {
    kind.__name__.lower(): kind
    for kind in (
        Scalar,
        Position,
        Angle,
        Velocity,
        Momentum,
        Quaternion,
        AngularVelocity,
        Output,
        Input,
    )
}
