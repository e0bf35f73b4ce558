"""The structured quadratic program against a dense solver, on random problems."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from physzoo.compile.schedule import Schedule
from physzoo.numerics.matrices import convexifying, symmetric, upper
from physzoo.numerics.stage_qp import QPStage, StageQP

STAGES, CAP = 4, 5.0
SHAPES = (2, 3), (2,), (3, 3), (3,), (3, 3), (3,)  # one soft row, and the input's two limits
SIZES = [int(np.prod(shape)) for shape in SHAPES]


@cache
def solver():
    def unpacked(stored):
        return QPStage(*(part.view(shape) for part, shape in zip(stored.split(SIZES), SHAPES)))

    caps = torch.tensor([CAP, torch.inf, torch.inf], dtype=torch.float64)
    qp = StageQP(schedule := Schedule(), STAGES, sum(SIZES), unpacked, caps)
    qp.solve()
    memory = np.zeros(schedule.size)
    return qp, memory, schedule.bound(memory)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_it_finds_the_minimum_from_the_duals_of_any_other_problem(seed):
    (qp, memory, solve), random = solver(), np.random.default_rng(seed)
    stages = [QPStage(*(random.normal(size=shape) for shape in SHAPES)) for _ in range(STAGES)]
    for stage in stages:
        stage.hessian[:] = stage.hessian @ stage.hessian.T + 0.01 * np.eye(3)
        stage.normals[1:], stage.values[1:] = [[0, 0, 1], [0, 0, -1]], 0.5
    qp.stage.of(memory, STAGES)[:] = [np.concatenate([*map(np.ravel, stage)]) for stage in stages]
    solve()

    def walked(inputs):
        x, cost, rows = np.zeros(2), 0.0, []
        for stage, u in zip(stages, inputs):
            w = np.r_[x, u]
            cost += w @ stage.hessian @ w / 2 + stage.gradient @ w
            rows.append(stage.values[0] + stage.normals[0] @ w)
            x = stage.dynamics @ w + stage.gap
        return cost, np.array(rows)

    def merit(inputs):
        cost, rows = walked(inputs)
        return cost - CAP * rows.clip(max=0).sum()

    best = minimize(
        lambda v: walked(v[:STAGES])[0] + CAP * v[STAGES:].sum(),
        np.r_[np.zeros(STAGES), np.full(STAGES, 10.0)],
        bounds=[(-0.5, 0.5)] * STAGES + [(0, None)] * STAGES,
        constraints={"type": "ineq", "fun": lambda v: walked(v[:STAGES])[1] + v[STAGES:]},
        tol=1e-10,
    )
    found = qp.step.of(memory, STAGES)[:, 2]
    assert qp.done.of(memory) and abs(found).max() < 0.502
    assert merit(found) == pytest.approx(merit(best.x[:STAGES]), rel=1e-3, abs=0.01)


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_a_diagonal_makes_any_symmetric_matrix_positive_and_spares_one_that_is(seed, size):
    root = torch.from_numpy(np.random.default_rng(seed).normal(size=(size, size)))
    matrix = symmetric(upper(root))
    assert torch.equal(matrix.triu(), root.triu()) and torch.equal(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix + convexifying(matrix, 1e-3).diag()).min() > -1e-12
    assert convexifying(root @ root.T, 1e-6).max() < 2e-6
