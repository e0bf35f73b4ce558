import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from physzoo.kernels.kernel import Eager, Kernel, compiled

UNARY = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.atan, torch.abs, torch.neg]
UNARY += [functional.silu, functional.softplus, lambda a: (1 + a * a).sqrt().log()]
UNARY += [lambda a: a.clamp(-0.5, 0.7), lambda a: a.flip(1), lambda a: a.cumsum(1)]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (1 + b * b)]
BINARY += [lambda a, b: torch.where(a > 0.1, a, b), lambda a, b: torch.linalg.cross(a, b)]
PROGRAMS = st.recursive(
    st.sampled_from([lambda x: x[:, :3], lambda x: x[:, 3:], lambda x: x[:, ::2] * 0.5 + 1]),
    lambda inner: (
        st.builds(lambda f, a: lambda x: f(a(x)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: lambda x: f(a(x), b(x)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)


def samples(count, size=6):
    return torch.randn(count, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def solves(x):
    matrix = x[:, :4].reshape(-1, 2, 2)
    factor = torch.linalg.cholesky_ex(matrix @ matrix.mT + torch.eye(2))[0]
    first = torch.cholesky_solve(x[:, 4:, None], factor)
    return torch.linalg.solve(matrix + 4 * torch.eye(2).flip(0), first)[..., 0]


def assert_same(function, x):
    kernel, eager = Kernel(function, x[:1]), Eager(function, None)
    weights = torch.ones_like(eager(x)).cumsum(1)
    torch.testing.assert_close(kernel(x), eager(x))
    torch.testing.assert_close(kernel.pull(x, weights), eager.pull(x, weights))


@given(PROGRAMS)
def test_any_traced_program_equals_torch_in_value_and_gradient(function):
    assert_same(function, samples(5))


@pytest.mark.parametrize("batch", [1, 3, 150])
def test_linear_solves_equal_torch_at_any_batch_size(batch):
    assert_same(solves, samples(batch))


def test_a_kernel_follows_its_tuned_parameters():
    network = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x = samples(7)
    kernel, eager = Kernel(network, x[:1], network), Eager(network, network)
    with torch.no_grad():
        network[0].weight.mul_(2)
    torch.testing.assert_close(kernel.jacobian(x, 2), eager.jacobian(x, 2))
    sequence = samples(7, 20).view(7, 5, 4)
    torch.testing.assert_close(kernel.scan(x[:, :2], sequence), eager.scan(x[:, :2], sequence))


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: torch.fft.fft(x).real]
)
def test_what_cannot_be_traced_runs_in_torch(function):
    x = samples(4)
    result = compiled(function, x[:1])
    assert not isinstance(result, Kernel)
    torch.testing.assert_close(result(x), function(x))


def test_a_sample_that_is_not_finite_spares_the_others():
    x = samples(9)
    x[4] = torch.nan
    assert Kernel(solves, x[:1])(x).isfinite().all(1).tolist() == [i != 4 for i in range(9)]
