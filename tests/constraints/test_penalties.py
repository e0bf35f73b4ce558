from functools import cache

import numpy as np
import pytest
import torch
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.compile.kernel import trainable
from zoo import quickly, runs, scrambled

ENERGY = "w^2/2 - 9.81*cos(q)"
# The data break each of these, so only a penalty can make a model keep them.
RULES = {
    "energy": lambda **how: pz.EnergyPenalty(ENERGY, conserved=True, **how),
    "invariant": lambda **how: pz.InvariantPenalty(lambda x: x[..., 1] + x[..., 0], **how),
    "residual": lambda **how: pz.ResidualPenalty({"w": "-5*sin(q) + u"}, **how),
    "penetration": lambda **how: pz.PenetrationPenalty("1 - w", **how),
}


@cache
def noisy():
    return simulate(PENDULUM, pendulum, runs=3, rows=60, noise=0.01)


def fitted(*penalties):
    return quickly("mlp", noisy(), penalties, width=6, depth=1)


plain = cache(fitted)


def violation(penalty, model):
    return float(penalty.bind(model, noisy()).residuals().square().sum())


@pytest.mark.parametrize("rule", RULES)
def test_a_heavy_penalty_is_obeyed(rule):
    model = fitted(RULES[rule](weight=1e3))
    assert violation(RULES[rule](), model) < 0.1 * violation(RULES[rule](), plain())


@pytest.mark.parametrize("family", ["lnn", "linear"])
def test_a_fitted_model_is_moved_by_a_penalty_that_the_data_break(family):
    model, penalty = pz.fit(family, noisy()), RULES["residual"]
    again = pz.fit(model, noisy(), penalties=[penalty(weight=1e3)])
    assert violation(penalty(), again) < 0.5 * violation(penalty(), model)


def test_the_gradient_learner_heeds_a_penalty_too():
    penalty, models = RULES["residual"], []
    for weight in (0, 100):
        model = scrambled("mlp", noisy(), width=6, depth=1)
        model.learner = lambda: "gradient"
        models.append(quickly(model, noisy(), [penalty(weight=weight)], updates=80))
    assert violation(penalty(), models[1]) < 0.5 * violation(penalty(), models[0])


def test_the_true_model_breaks_no_true_rule():
    known = {"w": "-9.81*sin(q) - 0.2*w + u"}
    model = scrambled("ude", known=known, learned=[])
    assert violation(pz.EnergyPenalty(ENERGY), model) < 1e-12
    assert violation(pz.ResidualPenalty(known), model) < 1e-6
    assert violation(pz.EnergyPenalty(ENERGY, conserved=True), model) > 1e-4


def test_the_jacobian_is_that_of_the_residuals():
    model = scrambled("lnn")
    term, weights = RULES["energy"]().bind(model, runs()), trainable(model)
    direction = torch.from_numpy(np.random.default_rng(0).normal(size=len(term.points)))
    total = term.violations(term.points)[:, 0] @ direction / len(term.points) ** 0.5
    expected = torch.autograd.grad(total, weights, materialize_grads=True)
    torch.testing.assert_close(
        direction @ term.jacobian(), torch.cat([g.flatten() for g in expected])
    )


@pytest.mark.parametrize(
    "make",
    [
        pz.EnergyPenalty,
        pz.PenetrationPenalty,
        lambda: pz.PenetrationPenalty("-1 - q^2"),
        lambda: pz.InvariantPenalty("q + z"),
        lambda: pz.InvariantPenalty(lambda x: x),
        lambda: pz.InvariantPenalty("q", weight=-1),
        lambda: pz.ResidualPenalty({}),
        lambda: pz.ResidualPenalty(lambda x, u: x[:, 0]),
    ],
)
def test_a_penalty_that_cannot_apply_is_refused(make):
    with pytest.raises(pz.PhyszooError):
        make().bind(plain(), noisy())
