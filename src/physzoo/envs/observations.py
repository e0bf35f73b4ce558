"""How an environment's observation maps to a system's state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from physzoo.errors import PhyszooError
from physzoo.system.channels import (
    Angle,
    AngularVelocity,
    Channel,
    Input,
    Momentum,
    Position,
    Scalar,
    Velocity,
)
from physzoo.system.system import System

Source = Sequence[int]  # a place in the observation; those of a cosine and a sine; or none
SPAN = 3  # steps over which a coordinate's motion is set against a velocity, to quieten noise


@dataclass(frozen=True)
class Reader:
    """`sources` has one entry a state column; without it, the observation is the state."""

    system: System
    sources: Sequence[Source] | None = None

    @property
    def size(self) -> int:
        """How many numbers an observation holds."""
        if self.sources is None:
            return math.prod(self.system.sites) * self.system.size
        return sum(map(len, self.sources))

    @property
    def unmeasured(self) -> list[int]:
        """The columns that no observation holds."""
        return [column for column, source in enumerate(self.sources or ()) if not source]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """(T, size) to (T, *sites, channels), with NaN in the `unmeasured` columns."""
        if self.sources is None:
            return observations.reshape(-1, *self.system.sites, self.system.size)
        return np.stack([_read(observations, source) for source in self.sources], 1)


def bounded(system: System, bounds: np.ndarray) -> System:
    """The system with inputs of these `bounds` (2, inputs), named u0, u1, ... if it has none."""
    unnamed = [Input(f"u{i}") for i in range(bounds.shape[1])]
    named = system.inputs if len(system.inputs) == len(unnamed) else unnamed
    inputs = [replace(c, limits=tuple(ends)) for c, ends in zip(named, bounds.T.tolist())]
    return replace(system, inputs=inputs)


def observed(system: System, size: int) -> System:
    """Return the part of a system that `size` numbers hold.

    That is all of it; or its outputs alone; or all but its velocities, as encoders give.
    """
    still = [c for c in system.state if not isinstance(c, Velocity | Momentum | AngularVelocity)]
    for state in (system.state, (), still) if system.domain is None else (system.state,):
        if not (state or system.outputs):
            continue
        part = replace(system, state=state)
        declared = [pair for c in state if isinstance(c, Angle) and (pair := c.cos_sin)]
        if len(declared) <= size - Reader(part).size <= len(part.indices(Angle)):
            if len(set().union(*declared) & {*range(size)}) != 2 * len(declared):
                raise PhyszooError(f"cos_sin must name different places, from 0 to {size - 1}.")
            return part
    count = Reader(system).size + sum(bool(c.cos_sin) for c in still if isinstance(c, Angle))
    raise PhyszooError(
        f"The system ({', '.join(system.names)}) describes {count} numbers, but an observation "
        f"holds {size}. Declare one channel for each, in order; a cosine and sine together are one "
        "Angle. An observation may also hold the outputs alone, or all but the velocities."
    )


def match(system: System, runs: list[np.ndarray]) -> tuple[Reader, float | None]:
    """The reader for a declared system, and the step that its velocities imply."""
    size, reader = runs[0].shape[1], Reader(system)
    if system.domain is not None:
        return reader, None
    if (part := observed(system, size)) != system:
        own = match(part, runs)[0].sources or [(place,) for place in range(size)]
        named = dict(zip(part.names, own))
        return Reader(system, [named.get(name, ()) for name in system.names]), None
    partners = dict(zip(*system.pairs(Velocity)))
    if size != system.size:
        angles = {i: c.cos_sin for i, c in enumerate(system.columns) if isinstance(c, Angle)}
        pairs: dict[int, Source] = {i: pair for i, pair in angles.items() if pair}
        used = {place for pair in pairs.values() for place in pair}
        found = [pair for pair in _circles(runs) if used.isdisjoint(pair)]
        undeclared = [i for i in angles if i not in pairs]
        if size != system.size + len(pairs):
            if len(found) != len(undeclared) or size != system.size + len(angles):
                raise PhyszooError(
                    f"An observation holds {size} numbers for {system.size} channels. Say where "
                    "each angle's cosine and sine stand, as in Angle('q', cos_sin=(0, 1))."
                )
            pairs |= zip(undeclared, found)
        rest = iter(sorted(set(range(size)).difference(*pairs.values())))
        sources = [pairs.get(i) or (next(rest),) for i in range(system.size)]
        for i in set(undeclared) & set(partners) & set(pairs):
            if _follows(runs, sources[i], sources[partners[i]][0], True)[0] < 0:
                sources[i] = sources[i][::-1]  # the sine came first
        reader = Reader(system, sources)

    places, steps = reader.sources or [(i,) for i in range(size)], []
    for coordinate, velocity in partners.items():
        wraps = isinstance(system.columns[coordinate], Angle)
        fits = [_follows(runs, places[coordinate], place, wraps) for place in range(size)]
        best = int(np.argmax([abs(fit[0]) for fit in fits]))
        agreement, step = fits[places[velocity][0]]
        if abs(fits[best][0]) > 0.99 and agreement < 0.8:
            raise PhyszooError(
                f"The system does not match the observations: {system.names[velocity]!r} is "
                f"declared as the velocity of {system.names[coordinate]!r}, which follows "
                f"{'minus ' * int(fits[best][0] < 0)}number {best} of the observation."
            )
        steps += [step] if agreement > 0.8 else []
    return reader, float(np.median(steps)) if steps else None


def infer(runs: list[np.ndarray], dt: float | None) -> tuple[Reader, float | None]:
    """Find angles and velocities in the observations of an environment that declares nothing."""
    circles = _circles(runs)
    singles = sorted(set(range(runs[0].shape[1])).difference(*circles))
    sources: list[Source] = sorted([*circles, *((place,) for place in singles)], key=min)
    channels: dict[int, Channel] = {}
    for i, source in enumerate(sources):
        name = f"x{source[0]}"
        free = [place for place in singles if place not in channels and place != source[0]]
        if source[0] in channels:
            continue
        channels[source[0]] = Angle(name) if len(source) == 2 else Scalar(name)
        for place in free:
            agreement, step = _follows(runs, source, place, False)
            if len(source) == 2 and agreement < 0:
                agreement, step, turned = -agreement, -step, source[::-1]
            else:
                turned = source
            if agreement > 0.98 and math.isclose(step, dt or step, rel_tol=0.1):
                channels[source[0]] = (Angle if len(source) == 2 else Position)(name)
                channels[place] = Velocity(f"x{place}", of=name)
                sources[i], dt = turned, dt or step
                break
    return Reader(System([channels[min(source)] for source in sources]), sources), dt


def _read(observations: np.ndarray, source: Source) -> np.ndarray:
    if len(source) < 2:
        return observations[:, source[0]] if source else np.full(len(observations), np.nan)
    return np.arctan2(observations[:, source[1]], observations[:, source[0]])


def _circles(runs: list[np.ndarray]) -> list[Source]:
    """The pairs of places whose squares sum to one."""
    squares = np.concatenate(runs) ** 2
    pairs: list[Source] = []
    for i, j in combinations(range(squares.shape[1]), 2):
        miss = np.abs(squares[:, i] + squares[:, j] - 1).mean()
        is_new = all(i not in pair and j not in pair for pair in pairs)
        if is_new and miss < 0.1 * squares[:, [i, j]].std(0).min():
            pairs.append((i, j))
    return pairs


def _follows(
    runs: list[np.ndarray], source: Source, place: int, wraps: bool
) -> tuple[float, float]:
    """How well a coordinate moves at the rate in `place`, from -1 to 1; and over what step."""
    moves, rates = [], []
    for run in runs:
        coordinate = _read(run, source)
        coordinate = np.unwrap(coordinate) if wraps or len(source) == 2 else coordinate
        travelled = np.cumsum(run[:, place]) - run[:, place] / 2
        moves.append(coordinate[SPAN:] - coordinate[:-SPAN])
        rates.append(travelled[SPAN:] - travelled[:-SPAN])
    move, rate = np.concatenate(moves), np.concatenate(rates)
    sizes = np.linalg.norm(move) * np.linalg.norm(rate)
    return (move @ rate / sizes, move @ rate / (rate @ rate)) if sizes > 0 else (0.0, 0.0)
