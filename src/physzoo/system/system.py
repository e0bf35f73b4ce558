"""The declaration of a system: its channels and its domain, and none of its physics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import KINDS, Angle, Channel, Input, Momentum, Position, Velocity
from physzoo.system.domains import DOMAINS, Graph, Grid


@dataclass(frozen=True)
class System:
    """Arrays of states are `(..., *sites, channels)`, with channels in the order of `state`."""

    state: Sequence[Channel]
    inputs: Sequence[Input] = ()
    domain: Grid | Graph | None = None

    def __post_init__(self) -> None:
        for part in ("state", "inputs"):
            given = getattr(self, part)
            object.__setattr__(self, part, tuple(given if isinstance(given, Iterable) else [given]))
        if not isinstance(self.domain, Grid | Graph | None):
            raise PhyszooError(f"domain must be a Grid or a Graph, not {self.domain!r:.100}.")
        if not self.state:
            raise PhyszooError("A system needs at least one state channel.")
        for channel in self.state:
            if not isinstance(channel, Channel) or isinstance(channel, Input):
                raise PhyszooError(f"{channel!r} is not a state channel, such as Scalar('y').")
        for channel in self.inputs:
            if not isinstance(channel, Input):
                raise PhyszooError(f"{channel!r} is not an input, such as Input('u').")
        for name, count in Counter(self.names + self.input_names).items():
            if count > 1:
                raise PhyszooError(f"The name {name!r} is used for {count} channels.")
        free = {channel.name for channel in self.state if isinstance(channel, Position | Angle)}
        for channel in self.state:
            if isinstance(channel, Velocity | Momentum):
                if channel.of not in free:
                    raise PhyszooError(
                        f"{channel.name!r} is declared of={channel.of!r}, which must be a position "
                        "or angle of the system that has no other velocity or momentum."
                    )
                free.remove(channel.of)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each state column."""
        return tuple(name for channel in self.state for name in channel.names)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.inputs)

    @cached_property
    def columns(self) -> tuple[Channel, ...]:
        """The channel of each state column; a quaternion stands four times."""
        return tuple(channel for channel in self.state for _ in channel.names)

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
            fields = {key: value for key, value in asdict(channel).items() if value}
            return {"kind": type(channel).__name__.lower(), **fields}

        return {
            "state": [describe(channel) for channel in self.state],
            "inputs": [describe(channel) for channel in self.inputs],
            "domain": None if self.domain is None else self.domain.to_dict(),
        }

    @classmethod
    def from_dict(cls, description: dict[str, Any]) -> "System":
        def build(table: dict[str, Any], fields: dict[str, Any], default: str) -> Any:
            fields = dict(fields)
            kind = fields.pop("kind", default)
            if kind not in table:
                raise unknown("kind", kind, table)
            return table[kind](**fields)

        try:
            domain = description.get("domain")
            return cls(
                [build(KINDS, fields, "scalar") for fields in description["state"]],
                [build(KINDS, fields, "input") for fields in description.get("inputs", ())],
                None if domain is None else build(DOMAINS, domain, "grid"),
            )
        except PhyszooError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise PhyszooError(f"This does not describe a system: {error!r}") from error
