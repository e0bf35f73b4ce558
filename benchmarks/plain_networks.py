"""Plain networks, the peers of `unknown_equations.py`: Adam on rollouts, for a given CPU time.

Each predicts the change of a standardised state. The CNN reads the last `past` frames, the graph
network has a learned code for each edge and node, and the particles' network sees all pairs.
"""

import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import physzoo as pz

WIDTH = 48


def perceptron(inputs, outputs):
    layers = nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Convolutions(nn.Module):
    def __init__(self, system, past):
        super().__init__()
        mode = "circular" if system.domain.periodic else "replicate"
        sizes = [past * system.size + len(system.inputs) + 1, 32, 32, 32, system.size]
        layers = [nn.Conv1d(a, b, 5, padding=2, padding_mode=mode) for a, b in pairwise(sizes)]
        self.layers = nn.Sequential(*[m for layer in layers for m in (layer, nn.GELU())][:-1])
        self.inlet = torch.eye(system.sites[0], 1) * (not system.domain.periodic)

    def forward(self, frames, u):
        last = frames[-1]
        seen = [last, *(5 * (last - frame) for frame in frames[:-1])]
        seen += [u[:, None].expand(-1, last.shape[1], -1), self.inlet.expand(len(last), -1, -1)]
        return self.layers(torch.cat(seen, 2).mT).mT


class Messages(nn.Module):
    def __init__(self, system, past):
        super().__init__()
        count, size = system.sites[0], system.size
        self.is_graph = isinstance(system.domain, pz.Graph)
        links = system.domain.links if self.is_graph else np.transpose(np.triu_indices(count, 1))
        self.near, self.far = torch.tensor(np.r_[links, links[:, ::-1]]).T
        self.edges, self.nodes = (
            nn.Parameter(0.1 * torch.randn(n, 4 * self.is_graph)) for n in (len(self.near), count)
        )
        self.hidden = 1 if self.is_graph else 2  # the angle or the place, which is only relative
        self.message = perceptron(size + self.edges.shape[1], 8)
        self.update = perceptron(size - self.hidden + self.nodes.shape[1] + 8, size)

    def forward(self, frames, u):
        x = frames[-1].transpose(0, 1)
        edges, nodes = (
            code[:, None].expand(-1, x.shape[1], -1) for code in (self.edges, self.nodes)
        )
        sent = self.message(torch.cat([x[self.far] - x[self.near], edges], 2))
        total = sent.new_zeros(*x.shape[:2], 8).index_add(0, self.near, sent)
        return self.update(torch.cat([x[..., self.hidden :], nodes, total], 2)).transpose(0, 1)


class Plain:
    """The first 60% of the time goes to single steps, or to rollouts of 3 if `is_noisy`."""

    def __init__(self, data, past, seconds, is_noisy, seed, rate=3e-3):
        torch.manual_seed(seed)
        x, u = (torch.tensor(np.stack(part)).float() for part in (data.x, data.u))
        self.center, self.spread, self.past = x.mean((0, 1, 2)), x.std((0, 1, 2)), past
        x = (x - self.center) / self.spread
        self.change = x.diff(dim=1).std((0, 1, 2))
        kind = Convolutions if isinstance(data.system.domain, pz.Grid) else Messages
        self.network = kind(data.system, past)
        optimizer = torch.optim.AdamW(self.network.parameters(), fused=True, weight_decay=1e-4)
        began = time.process_time()
        while (share := (time.process_time() - began) / seconds) < 1:
            steps = (3 if is_noisy else 1) if share < 0.6 else 8
            optimizer.param_groups[0]["lr"] = rate * (1 + np.cos(np.pi * share)) / 2
            runs, rows = (
                torch.randint(n, (16, 1)) for n in (len(x), x.shape[1] - past - steps + 1)
            )
            rows = rows + torch.arange(past + steps)
            found = self.run(x[runs, rows[:, :past]], u[runs, rows[:, past - 1 : -1]])
            optimizer.zero_grad()
            (found - x[runs, rows])[:, past:].square().mean().sqrt().backward()
            nn.utils.clip_grad_norm_(self.network.parameters(), 1)
            optimizer.step()

    def run(self, past, u):
        frames = list(past.unbind(1))
        for held in u.unbind(1):
            frames.append(frames[-1] + self.change * self.network(frames[-self.past :], held))
        return torch.stack(frames, 1)

    @torch.no_grad()
    def predict(self, t, past, u):
        past = (torch.tensor(past[None]).float() - self.center) / self.spread
        found = self.run(past, torch.tensor(u[None, self.past - 1 : -1]).float())
        return (found[0] * self.spread + self.center).numpy()
