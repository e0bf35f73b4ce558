from itertools import combinations

import numpy as np
import pytest

from physzoo.sparse.subsets import Subsets


@pytest.mark.parametrize("seed", range(5))
def test_the_beam_finds_what_trying_every_subset_finds(seed):
    random = np.random.default_rng(seed)
    design = random.standard_normal((60, 12)) + 2 * random.standard_normal((60, 1))
    target = design[:, [1, 4, 9]] @ [1, -2, 1] + 0.3 * random.standard_normal(60)

    def score(subset):
        left = target - design[:, subset] @ np.linalg.lstsq(design[:, subset], target)[0]
        return 60 * np.log(left @ left) + 6 * len(subset)

    best = min((list(c) for size in range(1, 6) for c in combinations(range(12), size)), key=score)
    assert Subsets(design, target, np.full(12, 6.0), 60, 0).best(5, 8) == set(best)
