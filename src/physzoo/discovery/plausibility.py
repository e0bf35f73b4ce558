"""How a candidate behaves away from the data, which is all that sets apart those that fit alike."""

import numpy as np

from physzoo.discovery.candidates import Explicit
from physzoo.discovery.likelihood import Fit
from physzoo.discovery.track import Track
from physzoo.sparse.terms import Points
from physzoo.system.channels import Angle, Scalar

# Terms far smaller than their derivative are rarely real, and far larger ones only cancel.
USUAL_SIZES = (0.01, 5.0)
ODD = 3.0  # the prior cost of each habit that real systems seldom have
PLACES = 24  # along the path
FAR = 10.0  # times the largest value seen


def oddity(form: Explicit, track: Track, fit: Fit) -> float:
    """Return a prior cost for terms of unusual size, for shapes that are flat, for an amount that
    could fall below zero, and for a quantity that could reach infinity in finite time."""
    sizes = np.maximum(fit.sizes, 1e-12)
    cost = ODD * np.abs(np.log(sizes / np.clip(sizes, *USUAL_SIZES))).sum()
    x, u = _places(track, fit)
    for shape in fit.candidate.shapes:
        values = Points(form.system, x, u)(shape.text, shape.inner)
        cost += 4 * ODD * (np.ptp(values) < 0.02 * np.abs(values).max())
    for channel in set(form.channels) - set(form.system.indices(Angle)):
        size = np.abs(x[:, channel]).max()
        moved = np.tile(x, (5, 1, 1))
        moved[..., channel] = size * np.array([1e-9, FAR, 2 * FAR, -FAR, -2 * FAR])[:, None]
        empty, *far = form.field(fit.candidate, moved, u)[..., channel]
        sides = [(far[0], far[1])]
        if not is_amount(form.system.columns[channel], fit.path[:, channel]):
            sides.append((-far[2], -far[3]))
        elif np.mean(empty * track.dt.sum() < -0.01 * size) > 0.25:
            cost += ODD
        cost += ODD * any(np.mean((a > 0) & (b > 2.5 * a)) > 0.5 for a, b in sides)
    return float(cost)


def is_amount(channel: object, values: np.ndarray) -> bool:
    return isinstance(channel, Scalar) and values.min() > -0.02 * values.max()


def are_one(form: Explicit, track: Track, first: Fit, second: Fit) -> bool:
    """Whether two fits agree far beyond the data too, as sin(x) and sin(1.001 x) do."""
    x, u = _places(track, first)
    random = np.random.default_rng(0)
    x = np.stack([random.permutation(column) for column in x.T], 1) * random.uniform(
        0.3, 3, x.shape
    )
    a, b = (np.nan_to_num(form.field(fit.candidate, x, u)) for fit in (first, second))
    return bool((np.abs(a - b).sum(0) <= 0.02 * np.abs(a).sum(0)).all())


def _places(track: Track, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    steps = np.linspace(0, len(track.dt) - 1, PLACES).astype(int)
    return fit.path[track.left[steps]], track.u[steps]
