"""Seeds, threads and devices, set for one piece of work and then put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from physzoo.errors import PhyszooError


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Small tensors gain nothing from more threads, whose waiting costs CPU time."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise PhyszooError(f"Device {str(name)!r} cannot be used: {reason}") from error
