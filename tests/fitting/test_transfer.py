from functools import partial

import pytest
import torch
from rigs import CARTPOLE, PENDULUM, cartpole, free_run_error, pendulum, simulate

import physzoo as pz


@pytest.mark.filterwarnings("ignore::physzoo.errors.FitWarning")
def test_two_seconds_of_noisy_logs_fine_tune_a_model_to_other_masses():
    other = partial(cartpole, cart=1.3, bob=0.21)
    few = simulate(CARTPOLE, other, runs=2, rows=50, noise=0.01, seed=1)
    test = simulate(CARTPOLE, other, rows=50, seed=2)
    base = pz.fit("lnn", simulate(CARTPOLE, cartpole, runs=12, rows=80, reach=3))
    before = [parameter.clone() for parameter in base.parameters()]
    error = free_run_error(pz.fit(base, few), test)
    assert error < 0.2 * min(free_run_error(model, test) for model in (base, pz.fit("lnn", few)))
    assert all(map(torch.equal, before, base.parameters()))


@pytest.mark.filterwarnings("ignore::physzoo.errors.FitWarning")
@pytest.mark.parametrize("family", ["lnn", "phnn", "diffsim"])
def test_a_model_of_a_frictionless_plant_can_gain_friction(family):
    base = pz.fit(family, simulate(PENDULUM, partial(pendulum, damping=0), rows=100))
    with torch.no_grad():  # where a fit to exact data ends, but for rounding
        for name, weights in base.named_parameters():
            weights *= "friction" not in name
    damped = partial(pendulum, damping=0.5)
    tuned = pz.fit(base, simulate(PENDULUM, damped, runs=2, rows=100, noise=0.01, seed=1))
    assert free_run_error(tuned, simulate(PENDULUM, damped, rows=100, seed=2)) < 0.02
