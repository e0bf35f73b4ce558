"""`gnn` on unseen heat meshes with four times the nodes, and its cost by the number of edges.

python benchmarks/gnn.py heat --seeds 1 2 3
python benchmarks/gnn.py peer --seconds 20
python benchmarks/gnn.py scaling
"""

import argparse
import time
from itertools import product

import numpy as np
import torch
from torch import nn

import physzoo as pz
from physzoo.data.meshes import graph_of_cells
from physzoo.data.simulated_graphs import heat_mesh, irregular_mesh


def training(seed, meshes=4):
    return [heat_mesh(200, seed=100 * seed + index) for index in range(meshes)]


def errors(predictor, seed):
    """The mean relative error of 30-step rollouts on three unseen meshes of each size."""
    found = []
    for nodes in (200, 800):
        tests = [heat_mesh(nodes, runs=2, seed=100 * seed + 50 + index) for index in range(3)]
        pairs = [(predictor(test.system.domain)(run), run.x) for test in tests for run in test]
        error = np.mean([np.linalg.norm((a - b)[1:]) / np.linalg.norm(b[1:]) for a, b in pairs])
        found.append(f"{error:.2%} at {nodes} nodes")
    return ", ".join(found)


def heat(seed):
    for family, meshes in product(options.families, options.meshes):
        data, fit = training(seed, meshes), pz.fit
        start = time.process_time()
        model = fit(family, data if meshes > 1 else data[0], seed=seed)
        seconds = time.process_time() - start
        found = errors(lambda g, m=model: lambda run: m.on(g).predict(run.t, run.x[:1]), seed)
        print(f"{family}, {meshes} mesh(es), seed {seed}: {seconds:.0f} s, {found}", flush=True)


def peer(seed):
    """An encoder, three of torch-geometric's layers with edge geometry, and a decoder."""
    from torch_geometric.nn import GINEConv

    from physzoo.models.fields.graph_layout import Layout

    def perceptron(inputs, outputs=32):
        return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, outputs))

    def described(graph):
        layout = Layout(graph, 0.08)
        geometry = torch.tensor(np.c_[layout.offsets, layout.lengths]).float()
        edges = torch.tensor(np.stack([layout.senders, layout.receivers]))
        return edges, geometry, torch.tensor(layout.rim == 0).float()[:, None]

    def change(x, edges, geometry, inner):
        hidden, links = parts[0](torch.cat([x, inner], 1)), parts[1](geometry)
        for layer in parts[3:]:
            hidden = hidden + layer(hidden, edges, links) / 6
        return 0.05 * parts[2](hidden) * inner

    @torch.no_grad()
    def rollout(graph, run):
        states, mesh = [torch.tensor(run.x[0]).float()], described(graph)
        for _ in run.t[1:]:
            states.append(states[-1] + change(states[-1], *mesh))
        return torch.stack(states).numpy()

    torch.manual_seed(seed)
    layers = [GINEConv(perceptron(32)) for _ in range(3)]
    parts = nn.ModuleList([perceptron(2), perceptron(3), perceptron(32, 1), *layers])
    data = [
        (described(d.system.domain), torch.tensor(np.stack(d.x)).float()) for d in training(seed)
    ]
    optimizer, random = torch.optim.Adam(parts.parameters()), np.random.default_rng(seed)
    start = time.process_time()
    while (share := (time.process_time() - start) / options.seconds) < 1:
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 + np.cos(np.pi * share))
        mesh, x = data[random.integers(len(data))]
        before, after = x[random.integers(len(x))][random.integers(30) :][:2]
        optimizer.zero_grad()
        (before + change(before, *mesh) - after).norm().backward()
        optimizer.step()
    found = errors(lambda graph: lambda run: rollout(graph, run), seed)
    print(f"message passing, seed {seed}: {options.seconds:.0f} s, {found}")


def scaling(seed):
    """One step, with the network on. The mesh grows in area, and its edges keep their length."""
    model = pz.fit("gnn", training(seed, 1)[0], updates=1, holdout=0)
    for edges in (1_000, 10_000, 100_000):
        positions, triangles = irregular_mesh(edges // 3, seed, (edges / 600) ** 0.5)
        graph = graph_of_cells(positions, {"triangle": triangles})
        start = time.process_time()
        moved = model.on(graph)
        setup, state = (
            time.process_time() - start,
            moved.initial(torch.rand(1, len(positions), 1).double()),
        )
        step = lambda: moved.step(state, state.hidden, 0.1)  # noqa: B023, E731
        with torch.no_grad():
            with torch.profiler.profile(profile_memory=True) as profile:
                step()
            start = time.process_time()
            for _ in range(5):
                step()
        seconds, count = (time.process_time() - start) / 5, len(graph.edges)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        peak = np.cumsum([event.self_cpu_memory_usage for event in events]).max()
        print(
            f"{count} edges, for each: {1e6 * setup / count:.1f} us to move there, "
            f"{1e6 * seconds / count:.2f} us and {peak / count:.0f} bytes for a step of "
            f"{moved.facts['parts']} part(s)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["heat", "peer", "scaling"])
    parser.add_argument("--families", nargs="+", default=["pde", "gnn"])
    parser.add_argument("--meshes", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=20, help="for the peer")
    options = parser.parse_args()
    for part in options.parts:
        for each in options.seeds if part == "heat" else options.seeds[:1]:
            globals()[part](each)
