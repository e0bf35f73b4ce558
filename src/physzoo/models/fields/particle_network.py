"""Learned forces between particles, with the symmetries of space built in.

    v_i' = Σ_j [a r̂_ij + b (v_j - v_i)] + c v_i

a, b and c are functions of distances, speeds and attributes, so the motion is the same after any
shift, rotation, reflection or exchange of like particles. Without velocities, the sum moves the
positions. With `place`, an outer field such as a wall or gravity is added.
Satorras et al., "E(n) Equivariant Graph Neural Networks" (2021).
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from physzoo.models.fields.network import (
    BOLD,
    CODE,
    OWN,
    PLACE,
    FieldNetwork,
    Gated,
    Standardised,
    layer,
)
from physzoo.models.fields.particle_space import ParticleSpace
from physzoo.models.fields.space import Space
from physzoo.system.channels import Position, Velocity
from physzoo.system.system import System

MOTION = "motion"  # whether a force between two particles depends on their velocities
STEPS = 16  # soft steps in the logarithm of a distance, which a force is first built from
NEIGHBOURS = 48  # of a usual particle, at most, before the fit has found the reach


class PairNetwork(FieldNetwork):
    extras, is_flow = (OWN, PLACE, MOTION), True
    knots: Tensor  # (STEPS,): logarithms of distances
    units: Tensor  # (2,): a usual speed, and the nearest distance that was seen

    def __init__(self, system: System, space: Space, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.places, self.channels = system.indices(Position), system.size
        self.speeds = system.pairs(Velocity)[1]
        self.scalars = [c for c in range(system.size) if c not in self.places + self.speeds]
        self.moved = self.speeds or self.places
        self.order = [
            (self.moved + self.scalars + self.places).index(c) for c in range(system.size)
        ]
        self.inputs, self.attributes = inputs, Standardised(space.attributes.shape[1])
        node, axes = len(self.scalars) + space.attributes.shape[1] + CODE + 1, len(self.places)
        self.radial, self.motion = layer(STEPS, width), layer(2, width, 0.1)
        self.ends = layer(node, 2 * width, 0.3)
        self.gates = nn.ModuleList(
            Gated(width, width, width, 0.3) for _ in range(max(depth - 2, 1))
        )
        self.force = layer(width, 2 + len(self.scalars), 0)
        self.alone = Gated(node + 1 + len(system.inputs), width, 1 + len(self.scalars), 0)
        self.outer = layer(inputs + node, width)
        self.field = Gated(width, width, axes + len(self.scalars), 0)
        self.pull = layer(inputs, axes, 0)
        self.own_nodes = nn.Parameter(torch.zeros(*system.sites, CODE + 1, dtype=torch.float32))
        self.register_buffer("knots", torch.linspace(-3, 0, STEPS, dtype=torch.float32))
        self.register_buffer("units", torch.ones(2, dtype=torch.float64))

    def adapt(self, field: Tensor, space: Space) -> None:
        assert isinstance(space, ParticleSpace)
        x = field[..., : self.channels] * space.spread + space.center
        places = x[..., self.places]
        some = places[:, :: places.shape[1] // 16 + 1]
        distances = space.shortest(some[:, :, None] - places[:, None]).norm(dim=3).sort(2).values
        nearest = distances[..., 1].min().clamp(min=1e-3 * distances[..., 1].median() + 1e-100)
        reach = distances[..., 1 : NEIGHBOURS + 1].amax(2)
        reach = 1.5 * reach.max() if places.shape[1] <= NEIGHBOURS else reach.median()
        space.facts["cutoff"] = float(torch.cat([reach[None], space.box / 2]).min())
        self.units[0] = x[..., self.speeds].square().mean().sqrt().nan_to_num(0) + 1e-100
        self.units[1] = nearest
        low, high = nearest.log(), math.log(space.facts["cutoff"])
        self.knots.copy_(torch.linspace(min(float(low), high - 1), high, STEPS))
        super().adapt(field, space)

    def forward(self, field: Tensor, space: Space, uses: Collection[str]) -> Tensor:
        assert isinstance(space, ParticleSpace)
        (batch, count, _), cutoff = field.shape, space.facts["cutoff"]
        x = field[..., : self.channels] * space.spread + space.center
        near, far = space.pairs(x[..., self.places], cutoff)
        x, field = x.flatten(0, 1), field.flatten(0, 1).float()
        places, speeds = x[:, self.places], (x[:, self.speeds] / self.units[0]).float()
        offsets = space.shortest(places[far] - places[near])
        lengths = (offsets.square().sum(1, keepdim=True) + (1e-3 * self.units[1]) ** 2).sqrt()
        along, logs = (offsets / lengths).float(), lengths.log().float()
        fade = (1 - (lengths / cutoff).float() ** 4).clamp(min=0).square()
        hidden = self.radial(
            ((self.knots - logs) / (2 * (self.knots[1] - self.knots[0]))).sigmoid()
        )
        relative = 0 * along
        if MOTION in uses and self.speeds:
            relative = speeds[far] - speeds[near]
            invariants = (relative * along).sum(1), relative.square().sum(1).log1p()
            hidden = hidden + self.motion(torch.stack(invariants, 1))
        own = BOLD * self.own_nodes if OWN in uses else field.new_zeros(count, CODE + 1)
        fixed = torch.cat([self.attributes(space.attributes), own], 1).repeat(batch, 1)
        flag = field.new_full((len(field), 1), PLACE in uses)  # without it, pairs may mimic a trap
        node = torch.cat([field[:, self.scalars], fixed[:, :-1], flag], 1)
        are_alike = (
            node.shape[1] == CODE + 1 and OWN not in uses
        )  # then each force has its opposite
        mine, theirs = self.ends(node).chunk(2, 1)
        if are_alike:
            hidden = hidden + (mine[0] + theirs[0])
        else:
            near, far = torch.cat([near, far]), torch.cat([far, near])
            along, relative, fade = (
                torch.cat([along, -along]),
                torch.cat([relative, -relative]),
                fade.repeat(2, 1),
            )
            hidden = hidden.repeat(2, 1) + mine[near] + theirs[far]
        for gate in self.gates:
            hidden = hidden + gate(hidden)
        found = self.force(hidden).clamp(-8, 8).sinh() * fade  # a force can span many decades
        sent = torch.cat([found[:, :1] * along + found[:, 1:2] * relative, found[:, 2:]], 1)
        rates = sent.new_zeros(len(x), sent.shape[1]).index_add(0, near, sent)
        rates = rates.index_add(0, far, -sent) if are_alike else rates
        pace = speeds.square().sum(1, keepdim=True).log1p()
        alone = self.alone(torch.cat([node, pace, field[:, self.channels :]], 1))
        drag = alone[:, :1] * speeds if self.speeds else 0 * rates[:, : len(self.places)]
        rates = rates + torch.cat([drag, alone[:, 1:]], 1)
        if PLACE in uses:
            pull = nn.functional.pad(self.pull(field), (0, len(self.scalars)))
            rates = rates + pull + self.field(self.outer(torch.cat([field, node], 1)))
        rates = torch.cat([rates * fixed[:, -1:].exp(), 0 * places.float()], 1)
        return rates[:, self.order].unflatten(0, (batch, count))
