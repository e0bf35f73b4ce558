"""Independent pieces of work on several cores."""

import gc
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal, TypeVar

from physzoo.budget import Pool
from physzoo.runtime import one_thread

Result = TypeVar("Result")

CROWDING = 3  # processes for each core: five equal jobs end sooner all at once than in three rounds

_job: Callable[[int], Any] | None = None  # set in the workers only


def side_by_side(
    job: Callable[[int], Result],
    count: int,
    cores: int,
    start: Literal["together", "first", "last"] = "together",
) -> Generator[Result, None, None]:
    """`job(0)` to `job(count - 1)`. Results come in order, and `close()` ends the other jobs.

    Equal jobs should `start` together. Start with the first if the later ones may not be needed,
    and with the last if those take longest.

    Jobs may run in forked processes, so only what they return is sure to be seen: plain values
    and NumPy arrays. Forking is safe on Linux only; elsewhere they run one after another.
    """
    may_fork = sys.platform == "linux" and not (_job or multiprocessing.current_process().daemon)
    if min(cores, count) < 2 or not may_fork:
        yield from map(job, range(count))
        return
    shared = Pool(count)

    def counted(index: int) -> Result:
        shared.join(index)
        return job(index)

    is_crowded = start == "together" and count <= CROWDING * cores
    context, others = multiprocessing.get_context("fork"), set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        count if is_crowded else min(cores, count), context, _prepare, (counted,)
    )
    order = reversed(range(count)) if start == "last" else range(count)
    with one_thread(), warnings.catch_warnings(action="ignore"):  # of idle thread pools
        futures = {index: pool.submit(_run, index) for index in order}
    workers = set(multiprocessing.active_children()) - others
    try:
        for index, future in sorted(futures.items()):
            # A job that failed runs again here, where it succeeds or raises with its traceback.
            yield job(index) if future.exception() else future.result()
    finally:
        for worker in workers:
            worker.kill()
        pool.shutdown()


def _prepare(job: Callable[[int], object]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker at once, and in silence
    gc.freeze()  # or the collector would copy every page that the parent's objects lie on


def _run(index: int) -> Any:
    assert _job
    return _job(index)
