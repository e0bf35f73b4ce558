import math

from physzoo.budget import budget, clock, is_spent, seconds_left, share
from physzoo.parallel import side_by_side


def test_an_inner_budget_never_outlasts_the_outer():
    with budget(100):
        with budget(1000):
            assert seconds_left() <= 100
        with share(0.25):
            assert seconds_left() <= 25
        assert seconds_left() > 50
    assert seconds_left() == math.inf


def test_workers_spend_one_budget_between_them():
    def job(_):
        began = clock()
        while not is_spent():
            pass
        return clock() - began

    with budget(0.4):
        used = list(side_by_side(job, 2, 2))
    assert sum(used) < 0.7  # each on its own would use 0.4
