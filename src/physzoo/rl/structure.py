"""Finds what an environment does not declare: hidden velocities, and actions that act late."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from physzoo.envs.observations import Reader
from physzoo.errors import PhyszooError
from physzoo.system.channels import Position, Scalar, Velocity

ADEQUATE = 0.05  # a relative error that needs no explaining
WITH_VELOCITIES, WITH_DELAY = 0.6, 0.85  # of the error without them, for these to be taken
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


def _with_velocities(reader: Reader) -> Reader:
    system = reader.system
    coordinates = [Position(c.name) if isinstance(c, Scalar) else c for c in system.state]
    rates = [Velocity(f"{c.name}_rate", of=c.name) for c in coordinates]
    sources = reader.sources or [(place,) for place in range(system.size)]
    return Reader(replace(system, state=coordinates + rates), [*sources, *[()] * len(rates)])
