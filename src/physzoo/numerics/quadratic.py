"""Many small quadratic programs at once, by principal pivoting on their multipliers."""

import numpy as np

RIDGE = 1e-13  # keeps repeated or opposed constraints solvable; rows should be of unit length


def multipliers(
    gram: np.ndarray, values: np.ndarray, equal: np.ndarray, active: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Solve `slack = values + gram @ m`, with slack = 0 where `equal`, else 0 <= m ⊥ slack >= 0.

    For `gram = J Jᵀ` (batch, rows, rows), `Jᵀ m` is the shortest step d with `values + J d >= 0`.
    Returns m and the active rows, both (batch, rows). If no step exists m is huge: check the step.
    """
    active = equal | (values < 0 if active is None else active)
    result, left = np.zeros_like(values), np.arange(len(values))
    identity = np.eye(values.shape[1])
    for _ in range(20 + 10 * values.shape[1]):
        on, matrix = active[left], gram[left]
        system = np.where(on[:, :, None] & on[:, None], matrix + RIDGE * identity, identity)
        result[left] = found = np.linalg.solve(system, -(values[left] * on)[..., None])[..., 0]
        slack = values[left] + (matrix @ found[..., None])[..., 0]
        wrong = ~equal & np.where(on, found < 0, slack < -10 * RIDGE)
        unsolved = wrong.any(1)
        left = left[unsolved]
        if not len(left):
            break
        active[left, wrong[unsolved].argmax(1)] ^= True  # Murty's rule, which cannot cycle
    return result, active
