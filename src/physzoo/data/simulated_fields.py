"""Simulated fields on grids. Each is solved on a finer grid and clock than it is sampled on."""

import math
from collections.abc import Callable

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.system.channels import Scalar
from physzoo.system.domains import Grid
from physzoo.system.system import System


def burgers(
    runs: int = 32,
    rows: int = 51,
    points: int = 128,
    viscosity: float = 0.01,
    dt: float = 0.02,
    seed: int = 0,
) -> Trajectories:
    """u_t + u u_x = viscosity u_xx on a periodic unit interval, from smooth random starts."""
    fine = points * math.ceil(256 / points)
    waves = 2 * np.pi * np.fft.rfftfreq(fine, 1 / fine)
    transport = -0.5j * waves * (waves < 2 / 3 * waves[-1])

    def nonlinear(spectrum: np.ndarray) -> np.ndarray:
        return transport * np.fft.rfft(np.fft.irfft(spectrum, fine) ** 2)

    start = np.fft.rfft(0.5 * random_fields(runs, (fine,), seed))
    spectra = integrate(start, -viscosity * waves**2, nonlinear, dt, rows, math.ceil(dt * fine * 3))
    u = np.fft.irfft(spectra, fine)[..., :: fine // points]
    return _runs("u", Grid((points,), (1.0,)), dt, u)


def navier_stokes(
    runs: int = 16,
    rows: int = 51,
    points: int = 32,
    viscosity: float = 1e-3,
    dt: float = 0.25,
    seed: int = 0,
) -> Trajectories:
    """Vorticity w on a periodic unit square: w_t + v·∇w = viscosity Δw + f, with v from w.

    The forcing is f = 0.1 (sin + cos)(2π (x + y)), as in Li et al., "Fourier Neural Operator for
    Parametric Partial Differential Equations" (2021).
    """
    from scipy.fft import irfft2, rfft2

    fine = points * math.ceil(64 / points)
    modes = np.meshgrid(
        *(f(fine, 1 / fine) for f in (np.fft.fftfreq, np.fft.rfftfreq)), indexing="ij"
    )
    along, across = 2j * np.pi * np.array(modes)
    laplacian, kept = (along**2 + across**2).real, np.abs(modes).max(0) < fine / 3
    stream = -1 / np.where(laplacian < 0, laplacian, np.inf)
    phase = 2 * np.pi * np.add.outer(*[np.arange(fine) / fine] * 2)
    forcing = rfft2(0.1 * (np.sin(phase) + np.cos(phase)))

    def nonlinear(w: np.ndarray) -> np.ndarray:
        u, v = irfft2(across * stream * w, (fine, fine)), irfft2(-along * stream * w, (fine, fine))
        # The divergence form for a flow with no divergence, which needs four transforms.
        advection = along * across * rfft2(v * v - u * u) + (along**2 - across**2) * rfft2(u * v)
        return forcing - kept * advection

    start = rfft2(0.5 * random_fields(runs, (fine, fine), seed))
    spectra = integrate(start, viscosity * laplacian, nonlinear, dt, rows, math.ceil(dt * fine / 4))
    w = irfft2(spectra, (fine, fine))[..., :: fine // points, :: fine // points]
    return _runs("w", Grid((points, points), (1.0, 1.0)), dt, w)


def darcy(
    samples: int = 256, points: int = 32, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Permeabilities a of 3 or 12, the pressures p with -∇·(a∇p) = 1 and p = 0 around, the grid."""
    from scipy.sparse import diags, eye, kron, vstack
    from scipy.sparse.linalg import spsolve

    patches = random_fields(samples, (2 * points, 2 * points), seed)[:, :points, :points]
    a, inner = np.where(patches > 0, 12.0, 3.0), points - 2
    slope = diags([-1.0, 1.0], [-1, 0], shape=(inner + 1, inner)) * (points - 1)
    gradient = vstack([kron(slope, eye(inner)), kron(eye(inner), slope)]).tocsr()
    p = np.zeros_like(a)
    for resistance, pressure in zip(1 / a, p):
        faces = [
            resistance[1:, 1:-1] + resistance[:-1, 1:-1],
            resistance[1:-1, 1:] + resistance[1:-1, :-1],
        ]
        matrix = gradient.T @ diags(2 / np.concatenate([face.ravel() for face in faces])) @ gradient
        pressure[1:-1, 1:-1] = spsolve(matrix.tocsc(), np.ones(inner**2)).reshape(inner, inner)
    return a[..., None], p[..., None], Grid((points, points), (1.0, 1.0), periodic=False)


def forced_pendulum(
    samples: int = 512, points: int = 64, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Torques f(t), angles with q'' = f - 9.81 sin q - 0.5 q' from rest, and the grid of time."""
    from scipy.integrate import solve_ivp

    random, t = np.random.default_rng(seed), np.linspace(0, 4, points)
    frequencies = np.arange(8) * np.pi / 4
    sizes = random.standard_normal((samples, 8, 2)) @ [1, 1j] / (1 + np.arange(8) / 4)

    def torque(time: float) -> np.ndarray:
        return (sizes @ np.exp(1j * frequencies * time)).real

    def derivative(time: float, state: np.ndarray) -> np.ndarray:
        q, w = state.reshape(2, -1)
        return np.concatenate([w, torque(time) - 9.81 * np.sin(q) - 0.5 * w])

    q = solve_ivp(derivative, (0, 4), np.zeros(2 * samples), t_eval=t, rtol=1e-8, atol=1e-10).y
    f = np.stack([torque(time) for time in t], 1)
    return f[..., None], q[:samples, :, None], Grid((points,), (4.0,), periodic=False)


def random_fields(count: int, shape: tuple[int, ...], seed: int, reach: int = 8) -> np.ndarray:
    """Smooth periodic fields of mean 0 and variance 1, the same for a seed at every resolution."""
    orders = np.arange(-reach, reach + 1)
    square = sum(axis**2 for axis in np.meshgrid(*[orders] * len(shape), indexing="ij"))
    sizes = np.where(square > 0, (square + 2.0) ** -1.25, 0)
    draws = np.random.default_rng(seed).standard_normal((count, *sizes.shape, 2)) @ [1, 1j]
    fields = draws * sizes / np.sqrt((sizes**2).sum())
    for points in shape:
        waves = np.exp(2j * np.pi * np.outer(orders, np.arange(points) / points))
        fields = np.tensordot(fields, waves, (1, 0))
    return fields.real


def integrate(
    start: np.ndarray,
    linear: np.ndarray,
    nonlinear: Callable[[np.ndarray], np.ndarray],
    dt: float,
    rows: int,
    parts: int,
) -> np.ndarray:
    """Spectra (runs, rows, *modes), by RK4 under the integrating factor of the linear part."""
    h, state, spectra = dt / parts, start, [start]
    half = np.exp(linear * h / 2)
    for _ in range(rows - 1):
        for _ in range(parts):
            a, middle = half * nonlinear(state), half * state
            b = nonlinear(middle + h / 2 * a)
            c = nonlinear(middle + h / 2 * b)
            d = nonlinear(half * (middle + h * c))
            state = half * (middle + h / 6 * (a + 2 * (b + c))) + h / 6 * d
        spectra.append(state)
    return np.stack(spectra, 1)


def _runs(name: str, grid: Grid, dt: float, values: np.ndarray) -> Trajectories:
    t = dt * np.arange(values.shape[1])
    return Trajectories(System([Scalar(name)], domain=grid), [t] * len(values), list(values))
