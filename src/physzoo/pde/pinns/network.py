"""A tanh network that carries its derivatives forward, so that no autograd call is nested."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations, pairwise

import torch
from torch import Tensor

Along = tuple[int, ...]  # the axes of a derivative, in order; () is the value


@dataclass
class JetNetwork:
    """From points in `box` (2, axes) to fields of about `center` ± `spread`."""

    box: Tensor
    periodic: Sequence[int]
    center: Tensor
    spread: Tensor
    width: int
    depth: int
    weights: Tensor  # flat

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of each layer: its outputs, and its inputs with one more for the bias."""
        inputs = self.box.shape[1] + len(self.periodic)
        sizes = [inputs, *[self.width] * self.depth, len(self.center)]
        return [(after, before + 1) for before, after in pairwise(sizes)]

    def draw(self) -> None:
        layers = [
            torch.randn(shape, dtype=torch.float64) / shape[1] ** 0.5 for shape in self.shapes
        ]
        layers[0] *= 2
        layers[-1] *= 0.1
        self.weights = torch.cat([layer.flatten() for layer in layers])

    def inputs(self, points: Tensor, alongs: Sequence[Along]) -> Tensor:
        """What the first layer reads, and its derivatives: (derivatives, points, inputs)."""
        half, columns = (self.box[1] - self.box[0]) / 2, []
        places = (points - self.box.mean(0)) / half
        for along in alongs:
            order, row = len(along), []
            for axis, place in enumerate(places.T):
                gain = float(set(along) <= {axis}) / half[axis] ** order
                if axis in self.periodic:
                    phase = math.pi * (place + order / 2)
                    row += [gain * math.pi**order * wave for wave in (phase.cos(), phase.sin())]
                else:
                    row.append(gain * (place if order == 0 else 0 * place + (order == 1)))
            columns.append(torch.stack(row, 1))
        return torch.stack(columns)

    def forward(
        self, weights: Tensor, inputs: Tensor, alongs: Sequence[Along]
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The fields (derivatives, points, fields), and what went into and out of each layer."""
        hidden, layers = inputs, list[tuple[Tensor, Tensor]]()
        for shape, flat in zip(self.shapes, weights.split([a * b for a, b in self.shapes])):
            if layers:
                hidden = _tanh(layers[-1][1], alongs)
            matrix = flat.view(shape)
            total = hidden @ matrix[:, :-1].T
            total[0] += matrix[:, -1]
            layers.append((hidden, total.requires_grad_(torch.is_grad_enabled())))
        fields = layers[-1][1] * self.spread
        fields[0] += self.center
        return fields, layers

    @torch.no_grad()
    def __call__(self, points: Tensor, along: Along = ()) -> Tensor:
        """One derivative of every field, (points, fields)."""
        alongs = closure([along])
        pieces = (self.inputs(piece, alongs) for piece in points.split(4096))
        return torch.cat([self.forward(self.weights, piece, alongs)[0][-1] for piece in pieces])


def jacobian(layers: list[tuple[Tensor, Tensor]], gradients: Sequence[Tensor]) -> list[Tensor]:
    """Each point's derivative by the weights, from that by each layer's outputs."""
    blocks = []
    for (hidden, _), gradient in zip(layers, gradients):
        read = torch.nn.functional.pad(hidden.detach(), (0, 1))
        read[0, :, -1] = 1
        blocks.append(torch.bmm(gradient.permute(1, 2, 0), read.transpose(0, 1)).flatten(1))
    return blocks


def closure(wanted: Iterable[Along]) -> list[Along]:
    """These derivatives and all that they are made from, lowest first."""
    parts = {
        part for along in wanted for n in range(len(along) + 1) for part in combinations(along, n)
    }
    return sorted(parts, key=lambda along: (len(along), along))


def _tanh(total: Tensor, alongs: Sequence[Along]) -> Tensor:
    """Faà di Bruno's formula."""
    inner = dict(zip(alongs, total.unbind(0)))
    value, order = inner[()].tanh(), len(alongs[-1])
    outer = [value, 1 - value * value]
    if order > 1:
        outer.append(-2 * value * outer[1])
    if order > 2:
        outer += [outer[1] * (4 - 6 * outer[1]), outer[2] * (4 - 12 * outer[1])]
    results = [value]
    for along in alongs[1:]:
        terms = []
        for parts, count in _partitions(along):
            term = reduce(torch.mul, (inner[part] for part in parts), outer[len(parts)])
            terms.append(term * count if count > 1 else term)
        results.append(sum(terms[1:], terms[0]))
    return torch.stack(results)


@cache
def _partitions(along: Along) -> list[tuple[tuple[Along, ...], int]]:
    """The ways to share the derivatives among factors, and how often each comes up."""

    def split(rest: Along) -> Iterator[list[Along]]:
        if not rest:
            yield []
        for parts in split(rest[1:]) if rest else ():
            yield [rest[:1], *parts]
            for index, part in enumerate(parts):
                yield [*parts[:index], rest[:1] + part, *parts[index + 1 :]]

    return list(Counter(tuple(sorted(parts)) for parts in split(along)).items())
