"""Mends first guesses at unknown constants that are off by orders of magnitude."""

import numpy as np
import torch
from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.models.neural.guesses import DECADES, mended
from physzoo.pde.pinns.collocation import Collocation
from physzoo.pde.pinns.network import JetNetwork
from physzoo.pde.pinns.rules import PROBES, Rule

SKETCH_ITERATIONS = 24


def refuse_homogeneous(physics: list[Rule], names: list[str], guesses: Tensor) -> None:
    """Where every term holds an unknown, any field solves the equations with all of them at 0."""
    vanishes = []
    for rule in physics:
        points = rule.draw(PROBES)
        jets = {jet: torch.rand_like(points[:, 0]) for jet in rule.jets}
        zero, other = (
            rule.residual(points, jets, values.expand(PROBES, -1))
            for values in (0 * guesses, 1 + guesses.abs())
        )
        if not torch.equal(zero, other):
            vanishes.append(not zero.any())
    if vanishes and all(vanishes):
        raise PhyszooError(
            f"Every term holds one of the unknowns {', '.join(names)}, so measurements can tell "
            "only their ratios. Move one of them to constants."
        )


def sketched(
    network: JetNetwork, physics: list[Rule], data: list[Rule], guesses: Tensor
) -> Tensor | None:
    """Return the constants that suit a fit to the measurements alone, if they are far off."""
    Collocation(network, data, guesses).run(0, SKETCH_ITERATIONS)
    fit = Collocation(network, physics, guesses)

    def residuals(constants: np.ndarray) -> np.ndarray:
        return torch.cat(fit.residuals(torch.from_numpy(constants))).numpy()

    with np.errstate(all="ignore"):
        least = np.nanmin([np.abs(residuals(f * guesses.numpy())).mean() for f in DECADES])
    found = mended(lambda constants: residuals(constants) / least, guesses.numpy())
    return None if found is None else torch.from_numpy(found[0])
