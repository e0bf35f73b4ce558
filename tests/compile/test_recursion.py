"""A sweep whose rows depend on each other, compiled and interpreted, against a loop in torch."""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from physzoo.compile import recursion
from physzoo.compile.schedule import Schedule

ROWS = 5


def step(x, u, gain):
    grown = (x * gain + u).abs().sqrt() / (2 + x.flip(0) ** 2) - 0.1
    return {"x_next": torch.where(u < x, grown, u), "same": (u == gain).double()}


@cache
def bound(backward, most):
    schedule = Schedule()
    x, u, same, gain = (schedule.slot(2, rows) for rows in (ROWS + 1, ROWS, ROWS, 1))
    now, then = (x.next, x) if backward else (x, x.next)
    schedule.sweep(step, ROWS, backward, x=now, u=u, gain=gain, x_next=then, same=same)
    memory, spy = np.zeros(schedule.size), mock.Mock(wraps=recursion.bound)
    with mock.patch.multiple(recursion, MOST_NODES=most, bound=spy):
        run = schedule.bound(memory)
    assert spy.called == bool(most)
    return schedule, memory, run


@pytest.mark.parametrize("most", [0, recursion.MOST_NODES], ids=["interpreted", "compiled"])
@pytest.mark.parametrize("backward", [False, True])
@given(seed=st.integers(0, 10**6))
def test_each_row_follows_the_one_before(backward, most, seed):
    schedule, memory, run = bound(backward, most)
    memory[:] = np.random.default_rng(seed).choice([-2, -0.3, 0, 0.7, 1, 3, np.nan], len(memory))
    expected = memory.copy()
    slots = {name: slot.addresses(ROWS) for name, slot in schedule.steps[0].slots.items()}
    for row in range(ROWS)[:: -1 if backward else 1]:
        read = (torch.from_numpy(expected[slots[name][row]]) for name in ("x", "u", "gain"))
        for name, values in step(*read).items():
            expected[slots[name][row]] = values
    run()
    np.testing.assert_allclose(memory, expected, atol=1e-7)


def test_memory_that_is_too_small_is_refused():
    schedule, memory, _ = bound(False, recursion.MOST_NODES)
    with pytest.raises(ValueError, match="does not fit"):
        schedule.bound(memory[:-1])
