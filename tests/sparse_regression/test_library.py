import bodies
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from physzoo.sparse.library import ROTATION, standard_terms
from physzoo.sparse.terms import Points

DATA = bodies.flown(bodies.DRONE, bodies.drone, rows=2)
X, U = np.concatenate(DATA.x), np.concatenate(DATA.u)


def test_the_rotation_terms_are_the_rotation_matrix():
    points, names = Points(bodies.DRONE, X, U), {axis: f"o_{axis}" for axis in "wxyz"}
    entries = np.stack([points(entry.format(**names)) for entry in ROTATION], 1)
    matrices = Rotation.from_quat(X[:, :4], scalar_first=True).as_matrix()
    assert entries.reshape(-1, 3, 3) == pytest.approx(matrices)


def test_no_term_tells_a_quaternion_from_its_negative():
    flipped = np.c_[-X[:, :4], X[:, 4:]]
    one, other = (Points(bodies.DRONE, x, U) for x in (X, flipped))
    assert all(np.allclose(one(text), other(text)) for text in standard_terms(bodies.DRONE))
