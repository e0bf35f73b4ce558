"""What a model's state and a controller's actions must obey."""

from physzoo.constraints.constraint import Equality, Inequality, Invariant, Surface
from physzoo.constraints.fields import Boundary, Conserved
from physzoo.constraints.shapes import FrictionCone, Plane, Sphere

__all__ = [
    "Boundary",
    "Conserved",
    "Equality",
    "FrictionCone",
    "Inequality",
    "Invariant",
    "Plane",
    "Sphere",
    "Surface",
]
