"""What the agent's networks are shown of a state, and how their outputs become actions."""

import torch
from torch import Tensor

from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.state import State
from physzoo.rl.settings import Settings


class Senses:
    """The first `physical` numbers depend on `x` alone; reward and termination read only those."""

    def __init__(self, model: Dynamics, settings: Settings) -> None:
        self.model, self.settings = model, settings
        low, high = model.tensor(model.system.input_bounds)
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        shape = (1, *model.system.sites, model.system.size)
        with torch.no_grad():
            self.rest = model.initial(model.scales.center.expand(shape))
            self.physical = self.of_x(self.rest.x).shape[1]
            self.size = self(self.rest).shape[1]

    def __call__(self, state: State) -> Tensor:
        physical, own = self.of_x(state.x), self.model.features(state)
        adds_nothing = own.shape[1] == self.model.scales.state(state.x).flatten(1).shape[1]
        return physical if adds_nothing else torch.cat([physical, own], 1)

    def of_flat(self, z: Tensor) -> Tensor:
        """From flat states, at their precision."""
        return self(State.from_flat(self.model.tensor(z), self.model.system)).to(z)

    def of_x(self, x: Tensor) -> Tensor:
        scaled = self.model.scales.state(x).flatten(1)
        # Scales come from the first, gentle episodes, and a policy may go far beyond them.
        return scaled / (1 + scaled * scaled / 4).sqrt().sqrt()

    def command(self, action: Tensor) -> Tensor:
        """From [-1, 1] to the inputs' own bounds."""
        return self.middle + self.reach * action

    def action(self, command: Tensor) -> Tensor:
        return (command - self.middle) / self.reach
