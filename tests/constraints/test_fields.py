import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import physzoo as pz
import zoo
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


@pytest.mark.parametrize("family", ["fno", "gnn"])
def test_a_field_family_is_filtered_projected_and_saved(family, tmp_path):
    inner = zoo.make(family)
    data = zoo.runs(inner.system.domain)
    run, filtered = data[0], pz.Filtered(inner, order=1, bandwidth=50)
    rules = [Conserved("heat", mean=0.1), Boundary("heat", 0.3, [2])]
    model = pz.Projected(filtered, rules, limits={"heat": (-0.5, None)})
    model.save(tmp_path)
    x = pz.load(tmp_path).predict(run.t, run.x[:10])[10:, :, 0]
    assert np.abs(x.mean(1) - 0.1).max() < 1e-6 and np.abs(x[:, 2] - 0.3).max() < 1e-6
    assert x.min() >= -0.5 and model.audit(run.t, run.x[:10]).violation[0] > 0.05
    plain, corrected = (m.predict(run.t[:12], run.x[:10]) for m in (inner, filtered.tuned(data)))
    assert np.abs(corrected - run.x[:12]).max() < np.abs(plain - run.x[:12]).max() / 2


def test_the_actions_on_a_field_are_compensated_and_guarded():
    heaters = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]]).double()

    class Heated(pz.Flow):
        family = "heated"

        def derivative(self, x, u):
            return (u @ heaters)[..., None] - x

    inputs = [pz.Input(name, limits=(-3, 3)) for name in "ab"]
    system = pz.System([pz.Scalar("c", limits=(None, 1))], inputs, pz.Grid((4,), (1.0,)))
    model, x = Heated(system).double(), np.zeros((4, 1))
    compensator, guard = pz.Compensator(model, 0.1), pz.SafetyFilter(model, 0.1)
    for _ in range(60):
        u = guard(x, compensator(x, [3.0, 0.5]))
        compensator.applied(u)
        x = x + (1 - np.exp(-0.1)) * ((u + np.array([0.2, -0.7])).repeat(2)[:, None] - x)
        assert x.max() < 1
    assert x[0, 0] > 0.7 and x[3, 0] == pytest.approx(0.5, abs=0.02)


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
