"""Linear-quadratic regulators for  x[k+1] = A x[k] + B u[k],  at a cost of |x|² + |u|² a step.

A Jacobian is [A B], and the action is u = -gain x.
"""

import numpy as np

LARGEST_COST = 1e12  # beyond it, a step's own cost is lost in the rounding of the cost to go


def riccati_step(jacobian: np.ndarray, cost_to_go: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain (inputs, n), and the cost to go (n, n) from one step earlier."""
    size = len(cost_to_go)
    both = jacobian.T @ cost_to_go @ jacobian + np.eye(jacobian.shape[1])
    gain = np.linalg.pinv(both[size:, size:], hermitian=True) @ both[size:, :size]
    earlier = both[:size, :size] - both[:size, size:] @ gain
    return gain, (earlier + earlier.T) / 2 * min(1, LARGEST_COST / abs(earlier).max())


def time_varying_gains(jacobians: np.ndarray, cost_to_go: np.ndarray) -> np.ndarray:
    """Return the gains (T, inputs, n) along `jacobians` (T, n, n + inputs), given the last cost."""
    gains = []
    for jacobian in jacobians[::-1]:
        gain, cost_to_go = riccati_step(jacobian, cost_to_go)
        gains.append(gain)
    return np.array(gains[::-1])


def steady_state(jacobian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and the cost to go of an endless run. SciPy raises if there are none."""
    from scipy.linalg import solve_discrete_are

    a, b = np.hsplit(jacobian, [len(jacobian)])
    cost_to_go = solve_discrete_are(a, b, np.eye(len(a)), np.eye(b.shape[1]))
    return riccati_step(jacobian, cost_to_go)[0], cost_to_go
