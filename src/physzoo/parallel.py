"""Independent pieces of work on several cores."""

import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")

CROWDING = 3  # processes for each core: five equal jobs end sooner all at once than in three rounds

_job: Callable[[int], Any]  # set in the workers only


def side_by_side(job: Callable[[int], Result], count: int) -> Iterator[Result]:
    """`job(0)` to `job(count - 1)`, on as many cores as torch may use. Results come in order.

    Jobs may run in forked processes, so only what they return is sure to be seen: plain values
    and NumPy arrays. Forking is safe on Linux only; elsewhere they run one after another.
    """
    cores, is_worker = torch.get_num_threads(), multiprocessing.current_process().daemon
    if min(cores, count) < 2 or sys.platform != "linux" or is_worker:
        yield from map(job, range(count))
        return
    workers = count if count <= CROWDING * cores else cores
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _prepare, (job,))
    try:
        with warnings.catch_warnings(action="ignore"):  # that idle thread pools are not forked
            futures = [pool.submit(_run, index) for index in range(count)]
        for index, future in enumerate(futures):
            # A job that failed runs again here, where it succeeds or raises with its traceback.
            yield job(index) if future.exception() else future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(job: Callable[[int], object]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker at once, and in silence
    torch.set_num_threads(1)
    threadpool_limits(1)


def _run(index: int) -> Any:
    return _job(index)
