"""A hierarchy in a TOML file, which stands for an environment: a task under an MPC."""

from collections.abc import Callable
from typing import Any

from physzoo.cli.declaring import checked
from physzoo.errors import PhyszooError
from physzoo.io.files import expanded, read_toml

NEEDED = {"env": str, "model": str, "cost": str, "goals": dict}
MPC = {"dt": int | float, "horizon": int, "parameters": dict, "constraints": list, "rates": dict}
KEYS: dict[str, Any] = {**NEEDED, **MPC, "calls": int, "terminal": str, "margin": int | float}


def environment(name: str | None) -> Any:
    """Return the `Tracking` that a TOML file describes, or else `name` itself."""
    if not (name or "").lower().endswith(".toml"):
        return name
    given = checked(read_toml(path := expanded(str(name))), KEYS, path)
    if missing := [key for key in NEEDED if key not in given]:
        raise PhyszooError(f"{path} needs {', '.join(missing)}, to describe a hierarchy.")
    import numpy as np

    import physzoo as pz
    from physzoo.envs.observations import match
    from physzoo.envs.plant import make
    from physzoo.hub.loading import load_either

    env, source, goals = make(given.pop("env")), given.pop("model"), given.pop("goals")
    beside = path.parent / expanded(source)
    saved = load_either(beside if beside.exists() else source)
    flat: Callable[[Any], Any]
    if isinstance(saved, pz.Dynamics):
        model, flat = saved, np.ravel
        reader = match(model.system, [flat(env.reset(seed=0)[0])[None]])[0]
    elif saved.camera is None:
        model, flat, reader = saved.model, saved.spaces.flat, saved.reader
    else:
        raise PhyszooError(f"{source} sees pictures, and an MPC needs measured channels.")
    if (size := np.size(flat(env.reset(seed=0)[0]))) != reader.size:
        raise PhyszooError(
            f"{source} reads {reader.size} numbers, and an observation holds {size}."
        )
    calls = {"calls": given.pop("calls")} if "calls" in given else {}
    given["parameters"] = dict.fromkeys(goals) | given.get("parameters", {})
    mpc = pz.MPC(model, **given)
    return pz.Tracking(
        env, mpc, goals, **calls, row=lambda seen: reader(np.ravel(flat(seen))[None])[0]
    )
