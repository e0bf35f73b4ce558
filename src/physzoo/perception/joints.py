"""Finds the fewest hinges and slides that explain the tracks of points.

Written as a complex number, a point on a mechanism in a plane is linear in its slides and in
exp(i direction) of each link. A link shows as a point, or the difference of two, that keeps to a
circle. So one angle explains as much as two positions, and is chosen where there is one.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from physzoo.perception.foreground import UNITS

MOST_JOINTS = 8
RIVALS = 3  # sets of one size, with so many times the least error at most
OVAL = 0.5  # of its radius: how far a link strays from a circle, aslant or partly hidden
SWEPT = 0.3  # of its spread, within runs. A few places of a target lie near some circle too


class Joints(NamedTuple):
    directions: np.ndarray  # (frames, angles)
    positions: np.ndarray  # (frames, positions)


def explanations(tracks: np.ndarray, weights: np.ndarray, runs: np.ndarray) -> Iterator[Joints]:
    """Yield the best sets of one joint, of two, and so on.

    `tracks` are (frames, points, 2), `weights` the precision of each point, and `runs` the run of
    each frame.
    """
    points = tracks @ [1, 1j]
    hinges = [turn for turn in _hinges(points.T) if turns_in_runs(turn, runs)]
    values = np.column_stack([*hinges, *_slides(points.T)])
    terms, wanted = values - values.mean(0), (points - points.mean(0)) * np.sqrt(weights)
    gram, moments = terms.conj().T @ terms, terms.conj().T @ wanted
    total, is_angle = np.square(abs(wanted)).sum(), np.arange(len(gram)) < len(hinges)

    def joined(others: list[int], wants_angle: bool) -> tuple[float, list[int]]:
        """The error of these joints and the best further one of a kind, and that set."""
        free = np.setdiff1d(np.flatnonzero(is_angle == wants_angle), others)
        if not len(free):
            return np.inf, others
        sets = np.column_stack([np.tile(others, (len(free), 1)), free]).astype(int)
        ridge = 1e-4 * len(terms) * np.eye(sets.shape[1])
        gains = np.linalg.solve(gram[sets[..., None], sets[:, None]] + ridge, moments[sets])
        errors = total - (gains.conj() * moments[sets]).real.sum((1, 2))
        return errors.min(), sets[errors.argmin()].tolist()

    best: dict[int, tuple[float, list[int]]] = {0: (total, [])}  # by the number of angles
    for count in range(1, MOST_JOINTS + 1):
        grown: dict[int, tuple[float, list[int]]] = {}
        for (angles, (_, chosen)), wants_angle in product(best.items(), (False, True)):
            error, chosen = joined(chosen, wants_angle)
            for _ in range(count if error < np.inf else 0):  # each in turn is chosen anew
                error, chosen = joined(chosen[1:], is_angle[chosen[0]])
            if error < grown.get(angles + wants_angle, (np.inf,))[0]:
                grown[angles + wants_angle] = error, chosen
        best, ranked = grown, sorted(grown.values())
        for error, chosen in ranked[:RIVALS]:
            if error <= RIVALS * ranked[0][0]:
                own, turning = values[:, chosen], is_angle[chosen]
                yield Joints(np.angle(own[:, turning]), own[:, ~turning].real)


def turns_in_runs(turns: np.ndarray, runs: np.ndarray) -> bool:
    """Whether `turns`, exp(i direction), are those of a hinge and not of where a target was put."""
    return within_runs(turns, runs) > SWEPT * turns.std()


def within_runs(values: np.ndarray, runs: np.ndarray) -> float:
    """Return how far `values` (frames,) move within a run, but for outliers. NaN is skipped."""
    values, runs = (part[np.isfinite(values)] for part in (values, runs))
    own = (values[runs == run] for run in np.unique(runs))
    moves = [part - np.median(part.real) - 1j * np.median(part.imag) for part in own]
    return float(np.quantile(abs(np.concatenate(moves)), 0.8)) if moves else 0.0


def _hinges(paths: np.ndarray) -> Iterator[np.ndarray]:
    for spokes in [*map(_from_centre, paths), *(a - b for a, b in combinations(paths, 2))]:
        radii = abs(spokes) + 1e-12
        off_line = (spokes / _main_direction(spokes)).imag.std()
        if radii.std() < min(off_line, OVAL * radii.mean()) and radii.mean() < 2 * UNITS:
            yield spokes / radii


def _slides(paths: np.ndarray) -> Iterator[np.ndarray]:
    for path in paths:
        yield from ((path / _main_direction(path)).real, path.real, -path.imag)


def _main_direction(path: np.ndarray) -> complex:
    return np.exp(0.5j * np.angle(np.square(path - path.mean()).sum()))


def _from_centre(path: np.ndarray) -> np.ndarray:
    """By Taubin's fit, which does not shrink the circle of a short and noisy arc."""
    path = path - path.mean()
    squares = np.square(abs(path))
    size = 2 * np.sqrt(squares.mean()) + 1e-9
    terms = np.column_stack([(squares - squares.mean()) / size, path.real, path.imag])
    curve, right, down = np.linalg.eigh(terms.T @ terms)[1][:, 0]
    return path + size * complex(right, down) / (2 * curve + 1e-12)
