"""Finds what an environment does not declare: hidden velocities, late actions, and stops."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.system.channels import Angle, Position, Scalar, Velocity

ADEQUATE = 0.05  # a relative error that needs no explaining
WITH_VELOCITIES, WITH_DELAY = 0.6, 0.85  # of the error without them, for these to be taken
WITH_STOPS = 0.85  # likewise
NEAR, BEYOND, PILE = 0.01, 0.05, 0.03  # of the range: a stop; of the rows: misread past it; at it
LATEST, MOST_CHANNELS = 8, 8  # steps; with more channels, each hypothesis takes too long to fit


def find_structure(
    reader: Reader, dt: float, is_declared: bool, error_of: Callable[[Reader], float]
) -> Reader:
    """Return the reader whose model explains the first episodes best. What was declared stands."""

    def error(hypothesis: Reader) -> float:
        with suppress(PhyszooError):
            return error_of(hypothesis)
        return float("inf")

    system = reader.system
    if (
        system.domain is not None
        or system.size > MOST_CHANNELS
        or (least := error(reader)) < ADEQUATE
    ):
        return reader
    is_bare = not is_declared and not system.indices(Velocity)
    if is_bare and (own := error(moving := _with_velocities(reader))) < WITH_VELOCITIES * least:
        reader, least = moving, own
    best, prompt = reader, least
    for steps in range(1, LATEST + 1) if all(c.delay is None for c in system.inputs) else ():
        inputs = [replace(each, delay=float(f"{steps * dt:.10g}")) for each in system.inputs]
        late = replace(reader, system=replace(reader.system, inputs=inputs))
        if not (own := error(late)) < least:
            break
        best, least = late, own
    return best if least < WITH_DELAY * prompt else reader


def find_stops(
    reader: Reader, runs: list[np.ndarray], error_of: Callable[[Reader], float]
) -> Reader:
    """Return the reader with limits where the `runs` of observations pile up at their ends, if the
    model is clearly better for them."""
    least = None
    for column in reader.system.indices(Angle, Position):
        state, paths = list(reader.system.state), [reader(run)[:, column] for run in runs]
        own, paths = state[column], [path[np.isfinite(path)] for path in paths]
        values = np.concatenate(paths)
        if isinstance(own, Angle):
            turned = np.concatenate([abs(np.unwrap(path)) > 1.2 * np.pi for path in paths])
            values = values if turned.mean() < BEYOND else values[:0]
        if not len(values):
            continue
        low, high = own.limits or (None, None)
        low, high = -low if low else _pile(-values), high or _pile(values)
        with suppress(PhyszooError):
            state[column] = replace(own, limits=(low and -low, high))
            if state[column] != own:
                limited = replace(reader, system=replace(reader.system, state=state))
                least = least or error_of(reader)
                if (error := error_of(limited)) < WITH_STOPS * least:
                    reader, least = limited, error
    return reader


def _pile(values: np.ndarray) -> float | None:
    """The inner edge of the greatest values, if many lie together there."""
    near = NEAR * np.ptp(values)
    places = np.quantile(values, np.linspace(1 - BEYOND - PILE / 2, 1, 40))
    shares = (abs(values[:, None] - places) < near).mean(0)
    place = places[shares.argmax()]
    inside = (abs(values - place + 4 * near) < near).mean()
    return float(place - near) if shares.max() > max(PILE, 2 * inside) else None


def _with_velocities(reader: Reader) -> Reader:
    system = reader.system
    coordinates = [Position(c.name) if isinstance(c, Scalar) else c for c in system.state]
    rates = [Velocity(f"{c.name}_rate", of=c.name) for c in coordinates]
    sources = reader.sources or [(place,) for place in range(system.size)]
    return Reader(replace(system, state=coordinates + rates), [*sources, *[()] * len(rates)])
