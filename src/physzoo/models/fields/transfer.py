"""Gives a model on another grid or graph the fields of a fitted one, and parts that suit it."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from physzoo.errors import FitWarning, PhyszooError
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.grid_network import resampled
from physzoo.models.fields.grid_space import GridSpace
from physzoo.models.fields.network import OWN
from physzoo.models.fields.step import FieldStep
from physzoo.system.domains import Grid

MAX_PARTS = 10_000
OTHER_LENGTH = 0.75  # the ratio of two meshes' edges, below which a network alone is a guess
LEFT_BEHIND = (
    "Part of what this model learned belongs to its own graph or particles, such as links of "
    "unequal strength, and is left behind. Declare that as attributes, or fit it on the new ones."
)
SMALL_CORRECTION = 0.3  # of a step; kept whole, one took heat on a finer mesh from 0.5% to 4.7%


def carry(model: FieldStep, other: FieldStep) -> None:
    if isinstance(model.space, GridSpace) and isinstance(other.space, GridSpace):
        _to_grid(model, other, model.space, other.space.grid)
    elif isinstance(model.space, GraphSpace) and isinstance(other.space, GraphSpace):
        _to_graph(model, other, model.space, other.space)
    else:
        other.free = model.free[:1].expand_as(other.free).clone()
        _carry_own(model, other, None if other.system.sites != model.system.sites else slice(None))


def _carry_own(model: FieldStep, other: FieldStep, nodes: Any, links: Any = None) -> None:
    """Give the network its weights of these `nodes` and `links`. Without any, it loses them."""
    if OWN not in model.uses:
        return
    assert model.network is not None and other.network is not None
    for name, weights in model.network.named_parameters(recurse=False) if nodes is not None else ():
        other.network.get_parameter(name).copy_(weights[links if "links" in name else nodes])
    if nodes is None:
        other.facts["uses"] = [extra for extra in model.uses if extra != OWN]
        warnings.warn(LEFT_BEHIND, FitWarning, stacklevel=5)


def _to_grid(model: FieldStep, other: FieldStep, space: GridSpace, new: Grid) -> None:
    old = space.grid
    if (new.extent, new.periodic) != (old.extent, old.periodic):
        raise PhyszooError(
            f"This model learned a grid of extent {old.extent} with periodic={old.periodic}. "
            "Only the number of points may change."
        )
    for name in ("loads", "probes", "responses"):
        getattr(other, name).data = resampled(getattr(model, name), new.shape, old.wraps)
    still = model.free == 0
    if old.mask is not None:  # what is held only because of the mask is not held on the new grid
        still &= ~torch.as_tensor(old.mask, device=still.device)[..., None]
    for axis, (before, after) in enumerate(zip(old.shape, new.shape)):
        index = torch.tensor([0, *[before // 2] * (after - 2), before - 1])
        still = still.index_select(axis, index.to(still.device))
    other.free = (~other.space.held(still)).to(model.free)
    finer = max(1, *np.divide(new.shape, old.shape)) ** space.explicit_order(model.weights)
    other.facts["parts"] = math.ceil(model.facts["parts"] * finer - 0.1)
    other.lay_out()


def _to_graph(model: FieldStep, other: FieldStep, old: GraphSpace, new: GraphSpace) -> None:
    """Loads and held nodes go to the nodes that lie alike in the other graph's bounding box."""
    if new.offsets.shape[1] != old.offsets.shape[1]:
        raise PhyszooError(f"This model learned positions of {old.offsets.shape[1]} dimensions.")
    weights = [term.outer for term, row in zip(old.terms, model.weights) if row.any()]
    if old.layout.is_mesh != new.layout.is_mesh and "conductance" in " ".join(weights):
        kinds = ["a graph that is no triangle mesh", "a triangle mesh"]
        learned, given = kinds[:: -1 if old.layout.is_mesh else 1]
        raise PhyszooError(f"This model learned {learned} and cannot run on {given}.")
    if (nodes := old.graph.renumbering(new.graph)) is not None:
        for name in ("probes", "responses", "loads", "free"):
            getattr(other, name).data = getattr(model, name)[..., nodes, :].clone()
    else:
        if len(model.responses):
            warnings.warn(LEFT_BEHIND, FitWarning, stacklevel=4)
        other.loads.copy_(_carried_loads(model.loads, old, new))
        other.free = _carried_free(model.free, old, new)
    links = None if nodes is None else old.graph.link_numbers(nodes[new.graph.links])
    _carry_own(model, other, nodes, links)
    other.lay_out()
    # A small correction to the terms is mostly the error of its own mesh, and misleads on another.
    if model.network is not None and old.layout.count and new.layout.count:
        short, long = sorted(float(s.lengths.median()) * s.layout.unit for s in (old, new))
        pace = model.facts.get("step", 1.0) * model.scales.rate / model.scales.spread
        if model.has_terms:
            other.gain[model.gain < SMALL_CORRECTION * pace] *= (short / long) ** 6
        elif old.layout.is_mesh and short < OTHER_LENGTH * long:
            warnings.warn(
                f"The edges of this mesh differ {long / short:.1f} times from those that the "
                "network learned, and it may be far off. Fit on meshes like this one.",
                FitWarning,
                stacklevel=4,
            )
    mine, theirs = (each.space.stiffness(each.weights) for each in (model, other))
    parts = max(theirs / 2, model.facts["parts"] * theirs / max(mine, 1e-12), 1)
    if parts > MAX_PARTS:
        raise PhyszooError(
            f"This graph takes {parts:.0f} parts to a step, over the limit of {MAX_PARTS}: "
            "it has edges far shorter than the model learned from. Check its unit of length."
        )
    other.facts["parts"] = math.ceil(parts - 1e-6) if mine else model.facts["parts"]


def _carried_loads(loads: Tensor, old: GraphSpace, new: GraphSpace) -> Tensor:
    """A load on one or two nodes of a linkage stays on as many. Any other is a field."""
    here, there = _in_unit_box(old), _in_unit_box(new)
    count = min(len(here), here.shape[1] + 1)
    distances, nearest = KDTree(here).query(there, range(1, count + 1))
    shares = loads.new_tensor((distances + 1e-9) ** -2.0)
    spread = (loads[:, nearest] * (shares / shares.sum(1, keepdim=True))[..., None]).sum(2)
    if old.layout.is_mesh:
        return spread
    energy = loads.square().sum(2)
    is_point = energy.topk(min(2, len(here))).values.sum(1) > 0.9 * energy.sum(1)
    moved = torch.zeros_like(spread).index_add_(1, _counterparts(old, new), loads)
    return torch.where(is_point[:, None, None], moved, spread)


def _carried_free(free: Tensor, old: GraphSpace, new: GraphSpace) -> Tensor:
    """On a mesh, a held boundary becomes the other mesh's boundary."""
    result = free.new_ones(new.layout.nodes, free.shape[1])
    if not old.layout.is_mesh:
        marks = torch.zeros_like(result).index_add_(0, _counterparts(old, new), 1 - free)
        return result * (marks == 0) * free.any(0)
    here, there = _in_unit_box(old), _in_unit_box(new)
    for on_rim in (True, False):
        mine, theirs = ((space.layout.rim > 0) == on_rim for space in (old, new))
        if mine.any():
            nearest = np.flatnonzero(mine)[KDTree(here[mine]).query(there[theirs])[1]]
            result[torch.as_tensor(theirs)] = free[torch.as_tensor(nearest)]
    return result


def _counterparts(old: GraphSpace, new: GraphSpace) -> Tensor:
    """For each node, the other graph's that is as many links from the box's nearer side."""
    here, there = old.graph.positions, new.graph.positions
    ratio = np.median(new.layout.lengths) / np.median(old.layout.lengths)
    places = np.where(
        _in_unit_box(old) <= 0.5,
        there.min(0) + ratio * (here - here.min(0)),
        there.max(0) + ratio * (here - here.max(0)),
    )
    return torch.as_tensor(KDTree(there).query(places)[1], device=old.free.device)


def _in_unit_box(space: GraphSpace) -> np.ndarray:
    positions = space.graph.positions
    sides = np.ptp(positions, axis=0)
    return (positions - positions.min(0)) / np.where(sides > 0, sides, 1)
