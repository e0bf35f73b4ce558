import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
from physzoo.data.splitting import held_out


@given(st.lists(st.integers(2, 400), min_size=1, max_size=12), st.floats(0, 0.5))
def test_every_step_is_either_fitted_or_held_out(lengths, share):
    numbers = np.split(np.arange(float(sum(lengths))), np.cumsum(lengths)[:-1])
    data = pz.Trajectories(pz.System([pz.Scalar("y")]), numbers, numbers)
    parts = [part for part in held_out(data, share) if part is not None]
    steps = np.concatenate([x[1:, 0] for part in parts for x in part.x])
    assert sorted(steps) == [number for run in numbers for number in run[1:]]
