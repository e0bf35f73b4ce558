"""Simulated systems on graphs: heat on irregular meshes, and a chain of springs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from physzoo.data.meshes import graph_of_cells
from physzoo.data.trajectories import Trajectories
from physzoo.errors import require
from physzoo.system.channels import Input, Position, Scalar, Velocity
from physzoo.system.domains import Graph
from physzoo.system.system import System


def irregular_mesh(nodes: int, seed: int, size: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """About `nodes` scattered points in a random oval about `size` across, and their triangles."""
    from scipy.spatial import Delaunay

    random = np.random.default_rng(seed)
    stretch, lobes, turn = random.uniform(0.8, 1.25), random.uniform(0, 0.07), random.uniform(0, 7)
    rings = max(2, round(math.sqrt(nodes / math.pi) - 0.5))
    points = [np.zeros(1, complex)]
    for ring in range(1, rings + 1):
        count = round(math.tau * ring)
        circle = ring * np.exp(1j * (np.arange(count) / count * math.tau + random.uniform(0, 7)))
        shake = (
            0.3 * np.sqrt(random.random(count)) * np.exp(1j * random.uniform(0, math.tau, count))
        )
        points.append((circle + shake * (ring < rings)) / rings)
    disc = np.concatenate(points)
    oval = size * 0.6 * disc * (1 + lobes * np.abs(disc) * np.cos(3 * np.angle(disc) + turn))
    positions = np.stack([oval.real * stretch, oval.imag / stretch], 1)
    return positions, Delaunay(positions).simplices


def heat_mesh(
    nodes: int = 200,
    runs: int = 4,
    rows: int = 31,
    diffusivity: float = 0.01,
    dt: float = 0.1,
    seed: int = 0,
    size: float = 1.0,
    radiation: float = 0.0,
) -> Trajectories:
    """T_t = diffusivity ΔT - radiation T |T|³ on a random irregular mesh whose rim is held at zero.

    Quadratic finite elements solve it, and only their values at the corners are kept.
    """
    from scipy.sparse.linalg import splu

    graph, basis, stiffness, mass = _elements(nodes, seed, size)
    inner, random = basis.complement_dofs(basis.get_dofs()), np.random.default_rng([seed, 1])
    stiffness, mass = (matrix[inner][:, inner].tocsc() for matrix in (stiffness, mass))
    waves = np.stack([_waves(basis.doflocs.T[inner], random) for _ in range(runs)], 1)
    state = splu(mass + 2e-3 * stiffness).solve(mass @ waves)  # to meet the rim smoothly
    h = diffusivity * dt / 8
    solver, explicit = splu(mass + h / 2 * stiffness), mass - h / 2 * stiffness
    fields = np.zeros((runs, rows, basis.N))
    for row in range(rows):
        fields[:, row, inner] = state.T
        for _ in range(8):
            state = solver.solve(explicit @ state)
            state = state / np.cbrt(1 + 3 * radiation * dt / 8 * abs(state) ** 3)
    system = System([Scalar("T")], domain=graph)
    return Trajectories(system, [dt * np.arange(rows)] * runs, list(fields[..., : graph.sites[0]]))


def steady_heat(nodes: int = 200, seed: int = 0) -> tuple[np.ndarray, np.ndarray, Graph]:
    """Conductivity k and heating f (nodes, 2), the T with -∇·(k∇T) = f and a cold rim, the mesh."""
    graph, basis, _, mass = _elements(nodes, seed, 1.0)
    import skfem
    from skfem.helpers import dot, grad

    random, places = np.random.default_rng([seed, 1]), basis.doflocs.T
    k, f = np.exp(0.4 * _waves(places, random)), 1 + _waves(places, random)
    form = skfem.BilinearForm(lambda u, v, w: w["k"] * dot(grad(u), grad(v)))
    matrix = form.assemble(basis, k=basis.interpolate(k))
    field = skfem.solve(*skfem.condense(matrix, mass @ f, D=basis.get_dofs()))
    corners = graph.sites[0]
    return np.stack([k, f], 1)[:corners], field[:corners, None], graph


def chain_system(masses: int) -> System:
    """Node 0 is the wall. `q` is a node's displacement from its place at rest."""
    nodes = np.arange(masses + 1)
    return System(
        [Position("q"), Velocity("v", of="q")],
        [Input("force", limits=(-3, 3))],
        Graph(np.stack([nodes[:-1], nodes[1:]], 1), nodes[:, None].astype(float)),
    )


def chain_step(x: Any, force: Any, dt: float, parts: int = 4) -> Any:
    """Unit masses on hardening, lightly damped springs; `force` acts on the mass by the wall.

    `x` is (..., masses + 1, 2), as a NumPy array or a tensor.
    """

    def rate(x: Any) -> Any:
        gap, slope = x[..., 1:, :] - x[..., :-1, :], 0 * x
        tension = 10 * gap[..., 0] + 20 * gap[..., 0] ** 3 + 0.1 * gap[..., 1]
        slope[..., 1:, 0] = x[..., 1:, 1]
        slope[..., 1:, 1] = -tension - 0.05 * x[..., 1:, 1]
        slope[..., 1:-1, 1] += tension[..., 1:]
        slope[..., 1, 1] += force
        return slope

    return runge_kutta(rate, x, dt, parts)


def runge_kutta(rate: Callable[[Any], Any], x: Any, dt: float, parts: int) -> Any:
    h = dt / parts
    for _ in range(parts):
        a = rate(x)
        b = rate(x + h / 2 * a)
        c = rate(x + h / 2 * b)
        x = x + h / 6 * (a + 2 * (b + c) + rate(x + h * c))
    return x


def spring_chain(
    masses: int = 8, runs: int = 8, rows: int = 101, dt: float = 0.1, seed: int = 0
) -> Trajectories:
    """The chain of `chain_step` from random starts, under random held forces."""
    random = np.random.default_rng(seed)
    u = random.uniform(-3, 3, (rows // 5 + 1, runs)).repeat(5, 0)[:rows]
    x = [random.normal(0, [0.1, 0.3], (runs, masses + 1, 2))]
    x[0][:, 0] = 0
    for force in u[:-1]:
        x.append(chain_step(x[-1], force, dt, parts=8))
    t = [dt * np.arange(rows)] * runs
    return Trajectories(chain_system(masses), t, list(np.stack(x, 1)), list(u.T))


def _elements(nodes: int, seed: int, size: float) -> tuple[Graph, Any, Any, Any]:
    """A mesh, its quadratic basis, and the stiffness and mass matrices."""
    skfem, forms = (require(name, "fields") for name in ("skfem", "skfem.models.poisson"))
    positions, triangles = irregular_mesh(nodes, seed, size)
    mesh = skfem.MeshTri(np.ascontiguousarray(positions.T), np.ascontiguousarray(triangles.T))
    basis = skfem.Basis(mesh, skfem.ElementTriP2())
    graph = graph_of_cells(positions, {"triangle": triangles})
    return graph, basis, forms.laplace.assemble(basis), forms.mass.assemble(basis)


def _waves(places: np.ndarray, random: np.random.Generator, count: int = 12) -> np.ndarray:
    """A smooth random field of variance about one."""
    phases = places @ random.normal(0, 5, (2, count)) + random.uniform(0, math.tau, count)
    return np.cos(phases).sum(1) * math.sqrt(2 / count)
