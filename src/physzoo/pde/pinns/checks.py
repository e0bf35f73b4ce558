"""The checks of `fitting.validation`, for a network that was fitted to scattered measurements."""

import numpy as np
from torch import Tensor

from physzoo.data.sentinels import Sentinel, sentinels
from physzoo.fitting.diagnostics import Note, warned
from physzoo.fitting.validation import missed_share, undetermined, unexplained
from physzoo.pde.pinns.collocation import Collocation

UNEXPLAINED = 0.03  # of a field's spread; unlike a free run, a solution has no start to estimate


def checked(fit: Collocation, names: list[str], misfit: float, tolerance: float) -> list[Note]:
    """Noise differs from a point to its neighbour, and what the equations miss does not."""
    from scipy.spatial import KDTree

    shares, count, box = {}, 0, fit.network.box
    for rule, values in zip(fit.rules, fit.residuals()):
        if rule.is_measured:
            places, errors = (rule.points / (box[1] - box[0])).numpy(), values.numpy()
            nearest = KDTree(places).query(places, [min(2, len(places))])[1][:, 0]
            noise = np.mean((errors - errors[nearest]) ** 2) / 2
            shares[rule.name] = float(missed_share(np.mean(errors**2), noise, np.ones(())))
            count += len(errors)
    notes = list(unexplained(shares, "the solved equations", max(UNEXPLAINED, 10 * tolerance)))
    if names:
        information = count / max(misfit, tolerance) ** 2 * fit.curvature().numpy()
        notes += undetermined(names, information + np.eye(len(names)))
    return notes


def without_leaps(name: str, rows: Tensor) -> Tensor:
    """Return the rows, each a place and then a value, whose value is no sentinel."""
    values = rows[:, -1].numpy()
    for mask in sentinels([values], codes_only=True):
        if mask.any():
            found = Sentinel(name, float(values[mask][0]), int(mask.sum()))
            warned([Note("sentinel", found.message)])
            return rows[~mask]
    return rows
