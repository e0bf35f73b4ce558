import multiprocessing
import os
import signal
import sys

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from physzoo import PhyszooError
from physzoo.parallel import side_by_side

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.mark.parametrize("start", ["together", "first", "last"])
def test_jobs_run_elsewhere_and_come_back_in_order(start):
    indices, processes = zip(*side_by_side(lambda index: (index, os.getpid()), 5, 2, start))
    assert indices == tuple(range(5)) and os.getpid() not in processes


def test_the_work_of_a_worker_that_dies_is_done_again():
    parent = os.getpid()
    assert list(side_by_side(lambda i: i if os.getpid() == parent else os._exit(1), 2, 2)) == [0, 1]


def test_closing_ends_the_jobs_that_are_left():
    results = side_by_side(lambda index: signal.pause() if index else 0, 4, 2, "first")
    assert next(results) == 0
    results.close()
    assert not multiprocessing.active_children()


def test_a_job_has_one_thread_and_starts_no_workers_of_its_own():
    def job(_):
        pools = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        inner = set(side_by_side(lambda _: os.getpid(), 2, 2))
        return {torch.get_num_threads(), *pools}, inner == {os.getpid()}

    with threadpool_limits(2):
        assert list(side_by_side(job, 2, 2)) == [({1}, True)] * 2


def test_a_refusal_reaches_the_caller():
    def refuse(index):
        raise PhyszooError("no")

    with pytest.raises(PhyszooError, match="no"):
        list(side_by_side(refuse, 2, 2))
