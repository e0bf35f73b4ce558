"""The base of what `build` puts around a family, so that no family knows of delays or sensors."""

from dataclasses import replace
from typing import Any

from torch import nn

from physzoo.models.interface import Dynamics
from physzoo.models.wrapper import Wrapper
from physzoo.system.domains import Domain
from physzoo.system.system import System


class Adapter(Wrapper):
    """A model of `system` around one of a simpler system. It is saved as that one's family, and
    has that one's own attributes, such as `constants` or `text`."""

    def __init__(self, model: Dynamics, system: System, **options: Any) -> None:
        super().__init__(model, **options)
        self.system, self.__dict__["family"] = system, model.family

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or name == "model":
                raise
            return getattr(self.model, name)

    def __str__(self) -> str:
        return str(self.model)

    def on(self, domain: Domain | None) -> "Adapter":
        moved = self.model.on(domain)
        other = type(self)(moved, replace(self.system, domain=domain), **self.options)
        own = {k: v for k, v in self.state_dict().items() if not k.startswith("model.")}
        other.to(self.scales.center).load_state_dict(moved.state_dict(prefix="model.") | own)
        return other

    def config(self) -> dict[str, Any]:
        inner = self.model.config()
        own = {name: value for name, value in self.options.items() if value}
        return inner | {"system": self.system.to_dict(), "options": inner["options"] | own}
