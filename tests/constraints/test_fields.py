import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import physzoo as pz
from physzoo.constraints import Boundary, Conserved, Equality, Plane


class Leaky(pz.Flow):
    family = "leaky"

    def derivative(self, x, u):
        return x.roll(1, 1) - 1.5 * x - 0.3


def projected(constraints, shape=(12,), limits=None):
    grid = pz.Grid(shape, (1.0,) * len(shape), periodic=False)
    system = pz.System([pz.Scalar("c", limits=limits), pz.Scalar("d")], domain=grid)
    return pz.Projected(Leaky(system).double(), constraints)


def fields(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(0, 1, (*shape, 2)))


def test_total_rim_and_limits_hold_together_in_a_run():
    model = projected([Conserved("c"), Boundary("c", 0.1), Boundary("d")], (5, 6), (0, 0.9))
    start = 0.75 * fields(1, 5, 6).numpy()
    x = model.predict(0.1 * np.arange(30), start)[1:]
    np.testing.assert_allclose(x[..., 0].sum((1, 2)), start[..., 0].sum(), atol=1e-11)
    assert (x[:, [0, -1], :, 0] == 0.1).all() and (x[:, :, [0, -1], 0] == 0.1).all()
    assert (x[:, 0, :, 1] == start[0, 0, :, 1]).all() and x[-1, 2, 2, 1] != start[0, 2, 2, 1]
    assert x[..., 0].min() >= 0 and x[..., 0].max() == 0.9


def test_a_weighted_total_agrees_with_slsqp_and_has_the_right_gradient():
    weights, before = np.linspace(1, 3, 12), fields(1, 12)
    model = projected([Conserved("c", weights=weights), Boundary("c", 0.5, [0])], limits=(0, 1))
    x = 3 * fields(1, 12, seed=1) - 0.5
    start, total = x[0, :, 0].numpy(), weights @ before[0, :, 0].numpy()
    theirs = minimize(
        lambda c: weights @ (c - start) ** 2,
        np.full(12, 0.5),
        bounds=[(0.5, 0.5)] + [(0, 1)] * 11,
        constraints={"type": "eq", "fun": lambda c: weights @ c - total},
        tol=1e-13,
    )
    np.testing.assert_allclose(model.project(x, before).x[0, :, 0], theirs.x, atol=1e-5)
    inputs = x.requires_grad_(), before.requires_grad_()
    assert torch.autograd.gradcheck(lambda *s: model.project(*s).x, inputs, fast_mode=True)


def test_a_total_that_the_limits_cannot_hold_is_infeasible():
    for constraint in (Conserved("c", mean=2.0), Boundary("c", 2.0)):
        found = projected([constraint], limits=(0, 1)).project(fields(2, 12))
        assert not found.feasible.any() and (found.remaining >= 1).all()


def test_a_pointwise_constraint_holds_at_every_site():
    found = projected([Plane(["c", "d"], [1, 1], 1.0)]).project(fields(3, 12))
    assert found.violation.min() > 0.1 and found.x.sum(2).min() > 1 - 1e-12


@pytest.mark.parametrize(
    "constraints",
    [
        [Boundary("c", sites=[12])],
        [Boundary("c", [1, 2, 3])],
        [Boundary("c", 0), Boundary("c", 1)],
        [Conserved("e")],
        [Conserved("c", weights=[1, 2])],
        [Conserved("c"), Equality("c - d")],
    ],
)
def test_bad_input_is_refused(constraints):
    with pytest.raises(pz.PhyszooError):
        projected(constraints)
