"""The names of the families. Nothing else in the package imports a family."""

import inspect
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from physzoo.errors import PhyszooError, unknown

if TYPE_CHECKING:
    from physzoo.models.interface import Dynamics
    from physzoo.system.system import System

FAMILIES: dict[str, "str | type[Dynamics]"] = {
    "linear": "physzoo.models.linear.linear:Linear",
    "mlp": "physzoo.models.neural.mlp:MLP",
    "node": "physzoo.models.neural.node:NeuralODE",
    "nss": "physzoo.models.latent.nss:StateSpace",
    "rssm": "physzoo.models.latent.rssm:RSSM",
    "ude": "physzoo.models.neural.ude:UniversalODE",
    "hnn": "physzoo.models.energy.hnn:Hamiltonian",
    "lnn": "physzoo.models.energy.lnn:Lagrangian",
    "phnn": "physzoo.models.energy.phnn:PortHamiltonian",
    "latent-hnn": "physzoo.models.latent.latent_hnn:LatentHamiltonian",
    "mujoco": "physzoo.models.rigid.simulator:Simulator",
    "body": "physzoo.models.rigid.body:FreeBody",
    "diffsim": "physzoo.models.rigid.diffsim:RigidBodies",
    "sindy": "physzoo.models.linear.sindy:Sindy",
    "pde": "physzoo.models.fields.pde:SparsePDE",
    "fno": "physzoo.models.fields.fno:FourierOperator",
    "gnn": "physzoo.models.fields.gnn:GraphNetwork",
    "pinn": "physzoo.models.neural.pinn:FlowMap",
}
# Models that `auto`, `discover` and `train` return. They load like any other, but are not listed.
RESULTS = {
    "contact": "physzoo.models.neural.contact:ContactNetwork",
    "persistence": "physzoo.models.linear.persistence:Persistence",
    "discovered": "physzoo.discovery.result:Discovery",
    "discovered-field": "physzoo.discovery.field_model:FieldDiscovery",
}
DELAYED, SENSED = "physzoo.models.delayed:Delayed", "physzoo.models.sensed:Sensed"
REMEMBERING = "physzoo.models.remembering:Remembering"
SENSOR_OPTIONS = ("outputs", "constants", "fixed", "bounds", "typical")
RESERVED = ("auto", "ensemble", "filtered", "projected")


def families() -> list[str]:
    """Return the names that `fit` takes."""
    return list(FAMILIES)


def register(family: "type[Dynamics]") -> "type[Dynamics]":
    """Add a family from outside the package, under its `family` name. Use it as a decorator."""
    name = getattr(family, "family", None)
    if not isinstance(family, type) or not isinstance(name, str):
        raise PhyszooError('register takes a subclass of Dynamics that sets family = "its-name".')
    if isinstance(FAMILIES.get(name), str) or name in (*RESULTS, *RESERVED):
        raise PhyszooError(f"The family name {name!r} is taken by a built-in family.")
    FAMILIES[family.family] = family
    return family


def family_class(name: str) -> "type[Dynamics]":
    if isinstance(name, str) and name in RESULTS:
        return resolve(RESULTS[name])
    if not isinstance(name, str) or name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    entry = FAMILIES[name]
    return resolve(entry) if isinstance(entry, str) else entry


def build(name: str, system: "System", **options: Any) -> "Dynamics":
    """Return an unfitted model at its family's precision, with the system's delays and sensors."""
    import torch

    from physzoo.runtime import ordinary_tensors

    family = family_class(name).variant(options)
    accepted, system = option_names(family, system), family.declared(system, options)
    if "outputs" in options and "outputs" not in accepted:
        raise PhyszooError(
            "outputs= gives sensors as functions of the state, so the system needs both state "
            "channels and outputs=[Output(...)]."
        )
    for option in options.keys() - accepted:
        raise unknown(f"option of {name}:", option, accepted)
    before = torch.get_default_dtype()
    torch.set_default_dtype(family.precision)
    try:
        with ordinary_tensors():
            plain = system.undelayed() if any(system.delays) else system
            memory = options.pop("memory", family.remembers and not system.derived)
            model = _sensed(family, plain, options)
            model = resolve(REMEMBERING)(model, plain) if memory else model
            return resolve(DELAYED)(model, system) if any(system.delays) else model
    finally:
        torch.set_default_dtype(before)


def _sensed(family: "type[Dynamics]", system: "System", options: dict[str, Any]) -> "Dynamics":
    """A constant belongs to the family if its equations use it, and else to the sensor alone."""
    if not system.derived or family.steps_outputs:
        return family(system, **options)
    from physzoo.models.known import used_numbers

    own = {name: value for name, value in options.items() if name in option_names(family)}
    if isinstance(own.get("constants"), list) and "derivatives" in own:  # a discovery's own
        options = {name: value for name, value in options.items() if name != "constants"}
    for name in own.keys() & {"constants", "bounds"}:
        own[name] = used_numbers(own[name], own.get("known"))
    sensors = {name: value for name, value in options.items() if name in SENSOR_OPTIONS}
    return resolve(SENSED)(family(replace(system, outputs=()), **own), system, **sensors)


def resolve(path: str) -> Any:
    module, name = path.split(":")
    return getattr(import_module(module), name)


def option_names(family: "type[Dynamics]", system: "System | None" = None) -> list[str]:
    """The keyword arguments of a constructor, and of those that it passes the rest on to."""
    names: list[str] = []
    for base in family.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            names += [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                break
    names += SENSOR_OPTIONS if system and system.derived and not family.steps_outputs else ()
    names += ["memory"] * bool(system and family.remembers is not None and not system.derived)
    return [name for name in dict.fromkeys(names) if name != "kwargs"]
