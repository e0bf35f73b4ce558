import os

import numpy as np
import pytest
import torch

import physzoo as pz
import zoo
from physzoo.numerics.adam import Objective, Plan, descend


class Halves(Objective):
    """Each process sees only its own coordinate, so both are right only if gradients are shared."""

    def __init__(self):
        super().__init__()
        self.place = torch.nn.Parameter(torch.zeros(2))

    def loss(self, steps, size, random):
        return (self.place[int(os.environ.get("LOCAL_RANK", 0))] - 1).square()

    def held_out(self, steps, size):
        return (self.place - 1).square().sum()


@pytest.mark.parametrize(("devices", "expected"), [(1, [1, 0]), (2, [1, 1])])
def test_two_processes_share_their_gradients(devices, expected):
    problem = Halves()
    descend(problem, Plan(((1, 1.0, 2),), 80, 0.1, devices=devices))
    assert problem.place.tolist() == pytest.approx(expected, abs=0.05)


def test_a_field_network_is_fitted_on_two_processes():
    data, options = (
        zoo.runs(zoo.DOMAINS["fno"]),
        {"path": False, "width": 12, "depth": 1, "modes": 2},
    )
    model, run = (
        pz.fit("fno", data, devices=2, updates=60, holdout=0, **options),
        data[0].rows(0, 3),
    )
    assert np.linalg.norm(model.predict(run.t, run.x[:1]) - run.x) < 0.7 * np.linalg.norm(
        run.x - run.x[0]
    )
