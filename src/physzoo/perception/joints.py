"""Finds the fewest hinges and slides that explain the tracks of points.

A point on a mechanism in a plane is linear in its slides, and in the cosine and sine of each link's
direction. A link shows as a point, or the difference of two, that keeps to a circle. So one angle
explains as much as two positions, and is chosen where there is one.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from physzoo.perception.foreground import UNITS

MOST_JOINTS = 8
RIVALS = 3  # sets of one size, with so many times the least error at most
ROUNDER = 1.0  # of a line's error, which a circle must stay under
OVAL = 0.5  # of its radius: how far a link strays from a circle, aslant or partly hidden
SWEPT = 0.3  # of its spread, within runs. A few places of a target lie near some circle too
SHEAR = 0.02  # the price of motion that no turn gives, which tells a cart from the pole on it


class Joint(NamedTuple):
    """`values` (frames, 2) are an angle's cosine and sine, or a position and zero."""

    is_angle: bool
    values: np.ndarray


def explanations(
    tracks: np.ndarray, weights: np.ndarray, runs: np.ndarray
) -> Iterator[list[Joint]]:
    """Yield the best sets of one joint, of two, and so on, with their angles first.

    `tracks` are (frames, points, 2), `weights` the precision of each point, and `runs` the run of
    each frame.
    """
    joints = [hinge for hinge in _hinges(tracks) if turns_in_runs(hinge.values, runs)]
    joints += _slides(tracks)
    terms = np.concatenate([joint.values for joint in joints], 1)
    terms -= terms.mean(0)
    wanted = ((tracks - tracks.mean(0)) * np.sqrt(weights)[:, None]).reshape(len(tracks), -1)
    gram, moments, total = terms.T @ terms, terms.T @ wanted, np.square(wanted).sum()
    is_angle = np.array([joint.is_angle for joint in joints])

    def joined(others: list[int], wants_angle: bool) -> tuple[float, list[int]]:
        """The cost of these joints and the best further one of a kind, and that set."""
        free = np.setdiff1d(np.flatnonzero(is_angle == wants_angle), others)
        if not len(free):
            return np.inf, others
        sets = np.column_stack([np.tile(others, (len(free), 1)), free]).astype(int)
        columns = (2 * sets[..., None] + [0, 1]).reshape(len(sets), -1)
        ridge = 1e-4 * len(terms) * np.eye(columns.shape[1])
        gains = np.linalg.solve(
            gram[columns[..., None], columns[:, None]] + ridge, moments[columns]
        )
        left = total - (gains * moments[columns]).sum((1, 2))
        cos, sin = gains.reshape(*sets.shape, 2, -1, 2).transpose(2, 4, 0, 1, 3)
        shear = (np.square(cos[0] - sin[1]) + np.square(cos[1] + sin[0])).sum(2)
        costs = left + SHEAR * len(terms) * (shear * is_angle[sets]).sum(1)
        return costs.min(), sets[costs.argmin()].tolist()

    best: dict[int, tuple[float, list[int]]] = {0: (total, [])}  # by the number of angles
    for count in range(1, MOST_JOINTS + 1):
        grown: dict[int, tuple[float, list[int]]] = {}
        for (angles, (_, chosen)), wants_angle in product(best.items(), (False, True)):
            cost, chosen = joined(chosen, wants_angle)
            for _ in range(count if cost < np.inf else 0):  # each in turn is chosen anew
                cost, chosen = joined(chosen[1:], is_angle[chosen[0]])
            if cost < grown.get(angles + wants_angle, (np.inf,))[0]:
                grown[angles + wants_angle] = cost, chosen
        best = grown
        ranked = sorted(best.values())
        for cost, chosen in ranked[:RIVALS]:
            if cost < RIVALS * ranked[0][0]:
                yield sorted((joints[i] for i in chosen), key=lambda joint: not joint.is_angle)


def turns_in_runs(directions: np.ndarray, runs: np.ndarray) -> bool:
    """Whether `directions` (frames, 2) are those of a hinge, and not of where a target was put."""
    return within_runs(directions, runs) > SWEPT * directions.std(0).max()


def within_runs(values: np.ndarray, runs: np.ndarray) -> float:
    """Return how far `values` (frames, n) move within a run, but for outliers. NaN is skipped."""
    values, runs = (part[np.isfinite(values).all(1)] for part in (values, runs))
    moves = [values[runs == run] - np.median(values[runs == run], 0) for run in np.unique(runs)]
    return float(np.quantile(np.linalg.norm(np.concatenate(moves), axis=1), 0.8))


def terms_of(joints: list[Joint]) -> np.ndarray:
    """Return (frames, terms): the cosines, then the sines, then the positions."""
    angles = [joint.values for joint in joints if joint.is_angle]
    positions = [joint.values[:, 0] for joint in joints if not joint.is_angle]
    return np.stack([*(a[:, 0] for a in angles), *(a[:, 1] for a in angles), *positions], 1)


def _hinges(tracks: np.ndarray) -> Iterator[Joint]:
    points = tracks.transpose(1, 0, 2)
    for spokes in [*map(_from_centre, points), *(a - b for a, b in combinations(points, 2))]:
        radii = np.linalg.norm(spokes, axis=1) + 1e-12
        off_line = np.linalg.svd(spokes - spokes.mean(0), compute_uv=False)[-1] / len(radii) ** 0.5
        if radii.std() < min(ROUNDER * off_line, OVAL * radii.mean()) and radii.mean() < 2 * UNITS:
            yield Joint(True, spokes / radii[:, None])


def _from_centre(path: np.ndarray) -> np.ndarray:
    """By Taubin's fit, which does not shrink the circle of a short and noisy arc."""
    path = path - path.mean(0)
    squares = np.square(path).sum(1)
    size = 2 * np.sqrt(squares.mean()) + 1e-9
    terms = np.column_stack([(squares - squares.mean()) / size, path])
    curve, *normal = np.linalg.eigh(terms.T @ terms)[1][:, 0]
    return path + size * np.array(normal) / (2 * curve + 1e-12)


def _slides(tracks: np.ndarray) -> Iterator[Joint]:
    for path in tracks.transpose(1, 0, 2):
        main = np.linalg.svd(path - path.mean(0), full_matrices=False)[2][0]
        for direction in (main * np.sign(main[np.abs(main).argmax()]), *np.eye(2)):
            yield Joint(False, np.column_stack([path @ direction, np.zeros(len(path))]))
