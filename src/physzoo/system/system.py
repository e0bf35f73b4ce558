"""The declaration of a system: its channels and its domain, and none of its physics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import (
    KINDS,
    Angle,
    AngularVelocity,
    Channel,
    Input,
    Momentum,
    Output,
    Position,
    Quaternion,
    Velocity,
)
from physzoo.system.domains import Domain, Particles, domain_from_dict


@dataclass(frozen=True)
class System:
    """Arrays of rows are `(..., *sites, channels)`: the columns of `state`, then of `outputs`.

    With no `state`, a model finds its own behind the outputs.
    """

    state: Sequence[Channel] = ()
    inputs: Sequence[Input] = ()
    domain: Domain | None = None
    outputs: Sequence[Output] = ()

    def __post_init__(self) -> None:
        for part in ("state", "inputs", "outputs"):
            given = getattr(self, part)
            object.__setattr__(self, part, tuple(given if isinstance(given, Iterable) else [given]))
        if not isinstance(self.domain, Domain | None):
            raise PhyszooError(
                f"domain must be a Grid, a Graph or Particles, not {self.domain!r:.100}."
            )
        if not (self.state or self.outputs):
            raise PhyszooError("A system needs at least one state channel or output.")
        for channel in self.state:
            if not isinstance(channel, Channel) or isinstance(channel, Input | Output):
                raise PhyszooError(
                    f"{channel!r} is not a state channel, such as Scalar('y'). Inputs go in "
                    "inputs=, and outputs in outputs=."
                )
        for channels, kind in ((self.inputs, Input), (self.outputs, Output)):
            for other in (channel for channel in channels if not isinstance(channel, kind)):
                name = kind.__name__
                raise PhyszooError(f"{other!r} is not an {name.lower()}, such as {name}('a').")
        for name, count in Counter(self.names + self.input_names).items():
            if count > 1:
                raise PhyszooError(f"The name {name!r} is used for {count} channels.")
        free = {channel.name: channel for channel in self.state}
        for channel in self.state:
            if isinstance(channel, Velocity | Momentum | AngularVelocity):
                _check_partner(channel, free.pop(channel.of, None))
        if isinstance(self.domain, Particles):
            axes = len(self.indices(Position))
            if not 1 <= axes <= 3 or len(self.domain.box or range(axes)) != axes:
                raise PhyszooError(
                    "Particles need one to three Position channels, and a box as many sides."
                )

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each column of a row."""
        return tuple(name for channel in (*self.state, *self.outputs) for name in channel.names)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.inputs)

    @cached_property
    def columns(self) -> tuple[Channel, ...]:
        """The channel of each column; a quaternion stands four times."""
        return tuple(channel for channel in (*self.state, *self.outputs) for _ in channel.names)

    @cached_property
    def derived(self) -> list[int]:
        """The columns that are functions of the others: the outputs, if a state is declared."""
        return self.indices(Output) if self.state else []

    @cached_property
    def bodies(self) -> list[tuple[int, int]]:
        """The first column of each quaternion that has an angular velocity, and of that."""
        spins = [channel for channel in self.state if isinstance(channel, AngularVelocity)]
        return [(self.index(f"{spin.of}_w"), self.index(spin.names[0])) for spin in spins]

    @property
    def delays(self) -> list[float]:
        return [channel.delay or 0.0 for channel in self.inputs]

    def undelayed(self) -> "System":
        return replace(self, inputs=[replace(channel, delay=None) for channel in self.inputs])

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def sites(self) -> tuple[int, ...]:
        return () if self.domain is None else self.domain.sites

    @property
    def bounds(self) -> np.ndarray:
        """Lower and upper limits of the state columns, (2, channels); infinite where open."""
        return np.array([channel.bounds for channel in self.columns]).T

    @property
    def input_bounds(self) -> np.ndarray:
        """Lower and upper limits of the inputs, (2, inputs)."""
        return np.array([channel.bounds for channel in self.inputs]).reshape(-1, 2).T

    def index(self, name: str) -> int:
        if name not in self.names:
            raise unknown("channel", name, self.names)
        return self.names.index(name)

    def indices(self, *kinds: type[Channel]) -> list[int]:
        """The state columns of the given kinds."""
        return [i for i, channel in enumerate(self.columns) if isinstance(channel, kinds)]

    def pairs(self, *kinds: type[Velocity] | type[Momentum]) -> tuple[list[int], list[int]]:
        """Columns of the coordinates that have a partner of these kinds, and of the partners."""
        found = sorted(
            (self.index(channel.of), i)
            for i, channel in enumerate(self.columns)
            if isinstance(channel, Velocity | Momentum) and type(channel) in kinds
        )
        return [pair[0] for pair in found], [pair[1] for pair in found]

    def to_dict(self) -> dict[str, Any]:
        def describe(channel: Channel) -> dict[str, Any]:
            fields = {
                key: value for key, value in asdict(channel).items() if value not in (None, "")
            }
            return {"kind": type(channel).__name__.lower(), **fields}

        return {
            "state": [describe(channel) for channel in self.state],
            "inputs": [describe(channel) for channel in self.inputs],
            "domain": None if self.domain is None else self.domain.to_dict(),
        } | ({"outputs": list(map(describe, self.outputs))} if self.outputs else {})

    @classmethod
    def from_dict(cls, description: dict[str, Any]) -> "System":
        def build(fields: dict[str, Any], default: str) -> Any:
            fields = dict(fields)
            kind = fields.pop("kind", default)
            if kind not in KINDS:
                raise unknown("kind", kind, KINDS)
            return KINDS[kind](**fields)

        try:
            domain = description.get("domain")
            return cls(
                [build(fields, "scalar") for fields in description.get("state", ())],
                [build(fields, "input") for fields in description.get("inputs", ())],
                None if domain is None else domain_from_dict(domain),
                [build(fields, "output") for fields in description.get("outputs", ())],
            )
        except PhyszooError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise PhyszooError(f"This does not describe a system: {error!r}") from error


def _check_partner(rate: Velocity | Momentum | AngularVelocity, coordinate: Channel | None) -> None:
    """`coordinate` is None if there is none of that name, or if it has another rate already."""
    is_spin = isinstance(rate, AngularVelocity)
    if isinstance(coordinate, Quaternion if is_spin else Position | Angle):
        return
    wanted = "a quaternion" if is_spin else "a position or angle"
    hint = " Use Velocity." if isinstance(coordinate, Position | Angle) else ""
    raise PhyszooError(
        f"{rate.name!r} is declared of={rate.of!r}, which must be {wanted} of the system that has "
        "no other velocity or momentum."
        + (" Use AngularVelocity." if isinstance(coordinate, Quaternion) else hint)
    )
