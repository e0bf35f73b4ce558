"""Coordinates from frames, with no labels: the linear features whose motion is smoothest.

Wiskott and Sejnowski, "Slow Feature Analysis" (2002); Sprekeler et al., "An Extension of Slow
Feature Analysis for Nonlinear Blind Source Separation" (2014).
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from physzoo.errors import PhyszooError

COMPONENTS = 48  # principal ones, among which slow features are sought
MAX_NUMBERS = 5_000_000  # of the frames, from which the principal components are taken
PHASE = 0.5  # radians of the slowest motion between the rows that a difference takes


def slow_coordinates(runs: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Weights (values + 1, count), the last row an offset, that give coordinates of variance 1."""
    frames = np.concatenate(runs)
    mean, sample = frames.mean(0), frames[:: frames.size // MAX_NUMBERS + 1]
    _, sizes, directions = np.linalg.svd(sample - mean, full_matrices=False)
    kept = min(COMPONENTS, max(len(sample) // 10, count), int((sizes > 1e-3 * sizes[0]).sum()))
    longest = max(map(len, runs))
    if kept < count or longest < 3:
        raise PhyszooError(
            f"The data vary in too few ways, or for too few rows, for {count} latent coordinates."
        )
    whiten = directions[:kept].T / sizes[:kept] * len(sample) ** 0.5
    white, ends = (frames - mean) @ whiten, np.cumsum([len(run) for run in runs])[:-1]

    def roughness(values: np.ndarray, order: int, lag: int) -> np.ndarray:
        parts = np.split(values, ends)
        for _ in range(order):
            parts = [part[lag:] - part[:-lag] for part in parts]
        changes = np.concatenate(parts)
        return changes.T @ changes / len(changes)

    phase = np.sqrt(max(np.linalg.eigvalsh(roughness(white, 1, 1))[0], 1e-12))
    lag, chosen = int(np.clip(PHASE / phase, 1, max(longest // 8, 1))), np.zeros((kept, 0))
    for _ in range(count):
        # Any function of a coordinate is smooth too, so the next is sought in what those leave.
        known = _powers(white @ chosen)
        left = white - known @ np.linalg.lstsq(known, white)[0]
        variances, axes = np.linalg.eigh(left.T @ left / len(left))
        fresh = variances > 0.5 * variances[-1]
        axes = axes[:, fresh] / np.sqrt(variances[fresh])
        # Second differences, unlike first, do not flatten a coordinate at the ends of its range.
        best = axes @ np.linalg.eigh(roughness(left @ axes, 2, lag))[1][:, 0]
        chosen = np.column_stack([chosen, best / (white @ best).std()])
    weights = whiten @ chosen
    return np.vstack([weights, -mean @ weights])


def _powers(coordinates: np.ndarray) -> np.ndarray:
    count = coordinates.shape[1]
    degrees = range({1: 9, 2: 6}.get(count, 3))
    terms = (term for d in degrees for term in combinations_with_replacement(range(count), d))
    return np.column_stack([coordinates[:, list(term)].prod(1) for term in terms])
