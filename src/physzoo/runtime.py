"""Seeds, threads and devices, set for one piece of work and then put back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from physzoo.errors import PhyszooError


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a piece of work whose result depends on its seed, and not on the caller's state."""
    with torch.random.fork_rng(), ordinary_tensors():
        torch.manual_seed(seed)
        yield


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leave the caller's inference mode, in which torch gives every derivative as zero."""
    is_recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recording):
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """In torch, NumPy and SciPy. Small arrays gain nothing from more, whose waiting costs time."""
    before, blas = torch.get_num_threads(), _blas("scipy.linalg" in sys.modules)
    # After a fork, setting any limit would start OpenBLAS's threads again.
    is_threaded = any(library.num_threads > 1 for library in blas.lib_controllers)
    torch.set_num_threads(1)
    try:
        with blas.limit(limits=1) if is_threaded else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _blas(has_scipy: bool) -> ThreadpoolController:
    """Finding the libraries takes milliseconds, so it is redone only when SciPy adds its own."""
    return ThreadpoolController().select(user_api="blas")


def usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise PhyszooError(f"Device {str(name)!r} cannot be used: {reason}") from error
