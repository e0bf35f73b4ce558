import os
import sys

import pytest
import torch

from physzoo import PhyszooError
from physzoo.parallel import side_by_side

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_jobs_run_elsewhere_and_come_back_in_order():
    indices, processes = zip(*side_by_side(lambda index: (index, os.getpid()), 7))
    assert indices == tuple(range(7)) and os.getpid() not in processes


def test_the_work_of_a_worker_that_dies_is_done_again():
    parent = os.getpid()
    assert list(side_by_side(lambda i: i if os.getpid() == parent else os._exit(1), 2)) == [0, 1]


def test_a_refusal_reaches_the_caller():
    def refuse(index):
        raise PhyszooError("no")

    with pytest.raises(PhyszooError, match="no"):
        list(side_by_side(refuse, 2))
