"""`Operator`: a fitted map from input fields to output fields, on a grid or on graphs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.arrays import real_numbers
from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.io.rebuilding import rebuilding
from physzoo.models.fields.grid_network import GridOperator
from physzoo.models.fields.released_fno import FourierNetwork
from physzoo.models.layers import whole_number
from physzoo.pde.operators.steady import Meshes, SteadyNetwork
from physzoo.system.domains import Graph, Grid

Domains = Grid | Graph | Sequence[Graph]


class Operator(nn.Module):
    """With a `grid` it is an FNO, which has `local` kernels unless 0.2.0 saved it. Without, it
    serves graphs that are about `unit` across."""

    input_scale: Tensor  # (2, inputs): the mean and the standard deviation
    output_scale: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options, self.facts = options, dict[str, Any]()
        inputs, outputs = (whole_number(options[n], n, 1, 1000) for n in ("inputs", "outputs"))
        width = whole_number(options["width"], "width", 2, 512)
        depth = whole_number(options["depth"], "depth", 1, 32)
        if options["held"] is not None:
            whole_number(options["held"], "held", 0, inputs - 1)
        self.grid = Grid(**options["grid"]) if options["grid"] else None
        self.network: nn.Module
        if self.grid:
            kind = GridOperator if options.get("local") else FourierNetwork
            self.network = kind(self.grid, inputs, outputs, width, depth, options["modes"])
        else:
            dimensions = whole_number(options["dimensions"], "dimensions", 1, 16)
            self.network = SteadyNetwork(inputs, outputs, dimensions, width, depth)
        self.register_buffer("input_scale", torch.ones(2, inputs, dtype=torch.float64))
        self.register_buffer("output_scale", torch.ones(2, outputs, dtype=torch.float64))

    def batch(
        self, fields: list[np.ndarray], domains: Sequence[Any]
    ) -> tuple[Tensor, Meshes | None]:
        """What the network takes for these samples."""
        if self.grid:
            return scaled(np.stack(fields), self.input_scale), None
        joined, column = np.concatenate(fields), self.options["held"]
        held = None if column is None else joined[:, column] != 0
        return scaled(joined, self.input_scale), Meshes(domains, self.options["unit"], held)

    @torch.no_grad()
    def predict(self, inputs: Any, domain: Domains | None = None) -> Any:
        """Outputs for `inputs` (samples, *sites, channels): an array, or a list for many graphs.

        A grid may have any resolution, which is read from `inputs`. Graphs must be given.
        """
        if self.grid and domain is None:
            domain = replace(
                self.grid, shape=_resolution(inputs, self.grid, self.options["inputs"])
            )
        fields, domains = checked_fields(inputs, domain, "inputs")
        first, results = domains[0], list[np.ndarray]()
        if self.grid:
            if not isinstance(first, Grid) or replace(first, shape=self.grid.shape) != self.grid:
                raise PhyszooError(f"This operator learned {self.grid}; only the shape may change.")
        elif not isinstance(first, Graph) or first.positions.shape[1] != self.options["dimensions"]:
            raise PhyszooError(f"This operator needs graphs of {self.options['dimensions']} axes.")
        if fields[0].shape[-1] != self.options["inputs"]:
            raise PhyszooError(
                f"inputs must have {self.options['inputs']} channels, as in the fit."
            )
        count = max(1, 20_000 // fields[0][..., 0].size)
        for start in range(0, len(fields), count):
            part = fields[start : start + count]
            values = self.network(*self.batch(part, domains[start : start + count]))
            values = (values * self.output_scale[1] + self.output_scale[0]).numpy()
            results += (
                list(values) if self.grid else np.split(values, np.cumsum([*map(len, part)])[:-1])
            )
        return np.stack(results) if isinstance(domain, Grid | Graph) else results

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        config = {"operator": self.options, "facts": self.facts}
        storage.save(folder, config, self.state_dict(), overwrite=overwrite)


def load_operator(folder: str | Path) -> Operator:
    """Open a saved result of `fit_operator`."""
    config, tensors = storage.read(folder)
    with rebuilding(folder, "hold a result of fit_operator", tensors):
        operator = Operator(**config["operator"])
        operator.load_state_dict(tensors)
        operator.facts.update(config["facts"])
    return operator.eval()


def scaled(values: np.ndarray, scale: Tensor) -> Tensor:
    return ((torch.from_numpy(values) - scale[0]) / scale[1]).float()


def checked_fields(values: Any, domain: Any, name: str) -> tuple[list[np.ndarray], list[Any]]:
    """Each sample as (*sites, channels), and its domain. A lone channel needs no axis."""
    try:
        fields = [real_numbers(field, f"Sample {i} of {name}") for i, field in enumerate(values)]
    except TypeError as error:
        raise PhyszooError(f"{name} must hold an array of numbers for each sample.") from error
    is_list = isinstance(domain, list | tuple) and all(isinstance(g, Graph) for g in domain)
    if not is_list and not isinstance(domain, Grid | Graph):
        raise PhyszooError(
            "domain must be a Grid, a Graph, or a list with a Graph for each sample."
        )
    domains = list(domain) if is_list else [domain] * len(fields)
    if not len(fields) == len(domains) > 0:
        raise PhyszooError(f"{name} has {len(fields)} samples, for {len(domains)} graphs.")
    for index, (field, place) in enumerate(zip(fields, domains)):
        fields[index] = field = field[..., None] if field.shape == place.sites else field
        if field.shape != (*place.sites, *fields[0].shape[-1:]) or not field.size:
            raise PhyszooError(
                f"Sample {index} of {name} is shaped {field.shape}. It needs the sites "
                f"{place.sites}, then as many channels as the others."
            )
        if not np.isfinite(field).all():
            raise PhyszooError(f"Sample {index} of {name} holds NaN or infinity.")
        if is_list and place.positions.shape[1] != domains[0].positions.shape[1]:
            raise PhyszooError(f"Graph {index} has positions of other dimensions than graph 0.")
    return fields, domains


def _resolution(inputs: Any, grid: Grid, channels: int) -> tuple[int, ...]:
    try:
        sites = np.shape(inputs[0])[: len(grid.shape)]
    except (TypeError, ValueError, LookupError):
        sites = ()
    if len(sites) < len(grid.shape) or min(sites) < 4:
        raise PhyszooError(
            f"inputs must be shaped (samples, {'points, ' * len(grid.shape)}{channels}), with four "
            "or more points on each axis."
        )
    return sites
