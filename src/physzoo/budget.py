"""A limit on CPU seconds, which solvers heed between their steps. Forked workers share it."""

import math
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import numpy as np

_end = ContextVar("end", default=math.inf)  # of this process's clock
_pool: "tuple[Pool, int] | None" = None  # set in a worker, with its job's number


def clock() -> float:
    """Return the CPU seconds of this process, and of the workers that it has ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def seconds_left() -> float:
    own = _end.get() - clock()
    return own if _pool is None else min(own, _pool[0].left(_pool[1]))


def is_spent() -> bool:
    return seconds_left() <= 0


@contextmanager
def budget(seconds: float) -> Iterator[None]:
    """Allow so many seconds, or fewer if a budget around this one ends sooner."""
    token = _end.set(min(_end.get(), clock() + seconds))
    try:
        yield
    finally:
        _end.reset(token)


def share(part: float) -> AbstractContextManager[None]:
    """Allow this part of what is left."""
    return budget(part * seconds_left())


class Pool:
    """What is left before a fork, and what each of `count` jobs has since used of it."""

    def __init__(self, count: int) -> None:
        self.seconds, self.began = seconds_left(), 0.0
        self.used = np.frombuffer(mmap.mmap(-1, 8 * count))

    def join(self, job: int) -> None:
        """Call it in a worker, as a job begins."""
        global _pool
        _pool, self.began = (self, job), clock()
        _end.set(math.inf)

    def left(self, job: int) -> float:
        self.used[job] = clock() - self.began
        return self.seconds - float(self.used.sum())
