"""Nested observations and discrete actions, as flat numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError
from physzoo.perception.pictures import Pictures
from physzoo.system.system import System

Path = Sequence[str | int]


class Sight(NamedTuple):
    """An observation that holds a picture."""

    frame: np.ndarray  # (height, width, 3) bytes
    sensors: np.ndarray  # (size,): all the rest


@dataclass(frozen=True)
class Spaces:
    """`paths` lead to the arrays of a nested observation, in the order that they are joined.

    A discrete action has an input for each of its values, which is 1 if that is chosen and else 0.
    `choices` holds the first value and the count of each, and `shape` is that of the action.
    If an observation holds one of the `pictures`, `lens` is the path to it.
    """

    paths: Sequence[Path] = ()
    choices: Sequence[Sequence[int]] = ()
    shape: Sequence[int] = ()
    pictures: Pictures | None = None
    lens: Path = ()

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Spaces":
        pictures = saved.get("pictures")
        return replace(cls(**saved), pictures=Pictures(**pictures) if pictures else None)

    @classmethod
    def of(cls, observed: spaces.Space, acted: spaces.Space, system: System | None) -> "Spaces":
        """Keys that are all among a system's names take their order. A field is no picture."""
        names, leaves = system.names if system else (), list(_leaves(observed))
        seen = [
            (Pictures.of(leaf), path) for path, leaf in leaves if not (system and system.domain)
        ]
        seen = [pair for pair in seen if pair[0]]
        if len(seen) > 1:
            raise PhyszooError(
                f"An observation holds {len(seen)} pictures. Keep one, or join them side by side."
            )
        pictures, lens = seen[0] if seen else (None, [])
        paths = [path for path, _ in leaves if path and path != lens]
        if all(path[0] in names for path in paths):
            paths.sort(key=lambda path: list(names).index(str(path[0])))
        if isinstance(acted, spaces.Box):
            return cls(paths, pictures=pictures, lens=lens)
        if isinstance(acted, spaces.MultiBinary):
            acted = spaces.MultiDiscrete(np.full(acted.shape, 2))
        if not isinstance(acted, spaces.Discrete | spaces.MultiDiscrete):
            raise PhyszooError(
                f"Actions must be a Box or discrete, not {acted}: flatten them into one."
            )
        counts = acted.n if isinstance(acted, spaces.Discrete) else acted.nvec
        choices = np.column_stack([np.ravel(acted.start), np.ravel(counts)]).tolist()
        return cls(paths, choices, list(np.shape(counts)), pictures, lens)

    @property
    def counts(self) -> list[int]:
        return [count for _, count in self.choices]

    def flat(self, observation: Any) -> Any:
        """Join the arrays of a nested observation, or give the `Sight` of one with a picture. Any
        other comes back as it is."""
        is_nested = self.paths and isinstance(observation, Mapping | tuple)
        if isinstance(observation, Sight) or not (is_nested or self.pictures):
            return observation
        paths = [*self.paths, *[self.lens] * bool(self.pictures)]
        try:
            parts = [reduce(getitem, path, observation) for path in paths]  # type: ignore[arg-type]
        except (LookupError, TypeError) as error:
            listed = ", ".join("/".join(map(str, path)) for path in paths)
            raise PhyszooError(f"An observation must hold {listed}.") from error
        numbers = [
            real_numbers(part, "An observation").ravel() for part in parts[: len(self.paths)]
        ]
        sensors = np.concatenate([np.zeros(0), *numbers])
        return Sight(self.pictures.frame(parts[-1]), sensors) if self.pictures else sensors

    def size_of(self, observed: spaces.Space) -> int:
        """How many numbers an observation holds beside its picture."""
        sizes = [int(np.prod(leaf.shape or ())) for _, leaf in _leaves(observed)]
        return sum(sizes) - (int(np.prod(self.pictures.shape)) if self.pictures else 0)

    def action(self, inputs: np.ndarray) -> Any:
        """The environment's own action for these inputs: where discrete, the largest counts."""
        if not self.choices:
            return inputs
        groups = np.split(inputs, np.cumsum(self.counts)[:-1])
        chosen = [first + int(group.argmax()) for (first, _), group in zip(self.choices, groups)]
        return np.reshape(chosen, self.shape) if self.shape else chosen[0]

    def inputs(self, action: Any) -> np.ndarray:
        """The inputs that act, for an action or for any inputs."""
        values = np.ravel(action)
        if not self.choices:
            return values
        chosen = values if len(values) == len(self.choices) else np.ravel(self.action(values))
        marks = [np.arange(n) + first == value for (first, n), value in zip(self.choices, chosen)]
        return np.concatenate(marks).astype(float)


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[list[str | int], spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, [*path, key])
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield list(path), space
    else:
        raise PhyszooError(
            f"Observations must be numbers, in a Box or in a Dict or Tuple of those, not {space}. "
            "Wrap the environment in gymnasium.wrappers.FlattenObservation."
        )
