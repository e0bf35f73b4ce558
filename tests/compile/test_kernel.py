import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from physzoo.compile.kernel import Eager, Kernel, compiled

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


@given(PROGRAMS, PROGRAMS)
def test_a_continued_kernel_equals_both_functions_in_turn(first, second):
    def last(value, more):
        return second(torch.cat([value, more], 1))

    x = samples(5, 9)
    kernel = Kernel(first, x[:1, :6]).then(last, x[:1, 6:])
    assert isinstance(kernel, Kernel)
    torch.testing.assert_close(kernel(x), last(first(x[:, :6]), x[:, 6:]))


def test_a_continued_kernel_follows_the_parameters_and_may_leave_the_graph():
    network, x = nn.Linear(2, 2).double(), samples(5, 4)
    first = Kernel(network, x[:1, :2], network)
    kernel = first.then(lambda value, more: network(value * more), x[:1, 2:])
    with torch.no_grad():
        network.weight.mul_(2)
        torch.testing.assert_close(kernel(x), network(network(x[:, :2]) * x[:, 2:]))
        branching = first.then(lambda value, more: value if more[0, 0] < 99 else more, x[:1, 2:])
        assert branching.reason
        torch.testing.assert_close(branching(x), network(x[:, :2]))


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


@pytest.mark.parametrize("batch", [1, 4, 37])
def test_a_wide_network_is_compiled_with_its_derivatives(batch):
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes).double() for sizes in ((6, 250), (250, 250), (250, 30), (30, 24))]

    def network(x):
        wide = layers[1](layers[1](layers[0](x).tanh()).sin())
        return layers[3](layers[2](wide))[:, 3:6] + wide[:, :3]

    x = samples(batch)
    kernel, eager = Kernel(network, x[:1]), Eager(network, None)
    assert len(kernel.graph.nodes) < 10_000 < 100_000 < kernel.work
    assert_same(network, x)
    torch.testing.assert_close(kernel.jacobian(x, 4), eager.jacobian(x, 4))
    sequence = samples(batch, 9).view(batch, 3, 3)
    torch.testing.assert_close(kernel.scan(x[:, :3], sequence), eager.scan(x[:, :3], sequence))


@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.tanh, torch.exp, torch.floor])
def test_elementary_functions_are_exact_to_rounding(function):
    sizes = torch.logspace(-12, 6, 2000, dtype=torch.float64)
    quarters = torch.arange(-50, 50, dtype=torch.float64) * torch.pi / 2
    special = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([sizes, -sizes, quarters, special])[:, None]
    found = Kernel(function, x[:1])(x)
    torch.testing.assert_close(found, function(x), rtol=3e-15, atol=1e-18, equal_nan=True)
    if function in (torch.sin, torch.cos):
        assert Kernel(function, x[:1])(sizes[:, None] * 1e200).abs().max() <= 1


def test_a_result_does_not_depend_on_the_batch_around_it():
    x = samples(70)
    kernel = Kernel(lambda x: solves(x.sin()).tanh().abs() ** x[:, :2], x[:1])
    assert torch.equal(kernel(x), torch.cat([kernel(part) for part in x.split(3)]))
    assert kernel(x[:0]).shape == (0, 2)
    with pytest.raises(ValueError, match="do not fit"):
        kernel(x[:, :5])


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
