"""What `solve_pinn` returns: fields as functions of their axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError, unknown
from physzoo.io import storage
from physzoo.io.rebuilding import rebuilding
from physzoo.pde.pinns.network import JetNetwork
from physzoo.pde.pinns.problem import MAX_ORDER, TIME
from physzoo.pde.pinns.region import Region

TENSORS = ("box", "center", "spread", "weights")


@dataclass
class Solution:
    axes: list[str]
    fields: list[str]
    networks: list[JetNetwork]  # one for each slab of time
    constants: dict[str, float]  # those that were unknown
    residual: float  # of equations and conditions on fresh points, as a share of their terms
    misfit: float  # of the measurements, as a share of their spread
    region: dict[str, str] = field(default_factory=dict)  # its edges
    given: dict[str, float] = field(default_factory=dict)  # the constants that those may name

    def __call__(self, name: str | None = None, /, **places: ArrayLike) -> np.ndarray:
        """A field, or a derivative such as "u_x", at `places`: an array for each axis.

        The arrays broadcast against each other. Without a name, it is the first field. Outside
        the region, it is NaN.
        """
        base, along = self.fields[0] if name is None else name, ""
        if base not in self.fields:
            base, _, along = base.rpartition("_")
        if base not in self.fields or len(along) > MAX_ORDER or set(along) - set(self.axes):
            raise unknown("field", name, self.fields)
        for axis in places.keys() - set(self.axes):
            raise unknown("axis", axis, self.axes)
        box = np.array([self.networks[0].box[0].numpy(), self.networks[-1].box[1].numpy()])
        table = checked_points(places, self.axes, box)
        points = torch.from_numpy(table.reshape(-1, len(self.axes)))
        time = self.axes.index(TIME) if TIME in self.axes else 0
        ends = torch.stack([network.box[1, time] for network in self.networks])
        slabs = torch.bucketize(points[:, time].contiguous(), ends[:-1])
        values, derivative = points[:, 0].clone(), tuple(sorted(map(self.axes.index, along)))
        for slab in slabs.unique().tolist():
            found = self.networks[slab](points[slabs == slab], derivative)
            values[slabs == slab] = found[:, self.fields.index(base)]
        inside = Region(self.region, self.axes, self.given).holds(points, torch.from_numpy(box))
        return values.where(inside | (not self.region), torch.nan).numpy().reshape(table.shape[:-1])

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        first = self.networks[0]
        layout = {"periodic": list(first.periodic), "width": first.width, "depth": first.depth}
        described = {name: value for name, value in vars(self).items() if name != "networks"}
        tensors = {n: torch.stack([getattr(each, n) for each in self.networks]) for n in TENSORS}
        config = {"solution": described, "network": layout}
        storage.save(folder, config, tensors, overwrite=overwrite)


def load_solution(folder: str | Path) -> Solution:
    """Open a saved result of `solve_pinn`."""
    config, tensors = storage.read(folder)
    with rebuilding(folder, "hold a result of solve_pinn", tensors):
        slabs = zip(*(tensors[name] for name in TENSORS))
        networks = [JetNetwork(**dict(zip(TENSORS, slab)), **config["network"]) for slab in slabs]
        networks[0](networks[0].box)
        return Solution(networks=networks, **config["solution"])


def checked_points(
    arrays: Mapping[str, ArrayLike], names: Sequence[str], box: np.ndarray
) -> np.ndarray:
    """The named arrays side by side, (..., names). The first are axes, which must be in `box`."""
    try:
        table = np.stack(np.broadcast_arrays(*(real_numbers(arrays[n], n) for n in names)), -1)
    except (KeyError, TypeError, ValueError) as error:
        raise PhyszooError(
            f"Give {', '.join(names)} as arrays of numbers that broadcast together: {error!r}"
        ) from error
    for axis, (low, high) in enumerate(box.T):
        if not (abs(table[..., axis] - (low + high) / 2) <= 0.500001 * (high - low)).all():
            raise PhyszooError(f"{names[axis]} must lie within {low:g} to {high:g}.")
    return table
