from functools import partial

import pytest
import torch
from rigs import CARTPOLE, cartpole, free_run_error, simulate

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
