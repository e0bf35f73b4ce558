"""Open a model or an agent, wherever it is kept."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.hub.sources import pull
from physzoo.io import storage

if TYPE_CHECKING:
    from physzoo.models.interface import Dynamics
    from physzoo.rl.agent import Agent


def load(source: str | Path, *, device: str = "cpu", **functions: Any) -> "Dynamics":
    """Open a saved model, or a saved agent's world model.

    `source` is a folder, the name of a released model, an https address of a folder, or
    `hf://owner/repo@revision`. An option that was a Python function is not saved: give it again
    here, by its name.
    """
    folder = pull(source)
    from physzoo.models.restoring import restore
    from physzoo.runtime import usable_device

    model = restore(*storage.read(folder), str(folder / storage.CONFIG), functions)
    return model.to(usable_device(device))


def load_agent(source: str | Path, *, device: str = "cpu", **functions: Any) -> "Agent":
    """Open a saved agent or a run folder, from any source that `load` takes."""
    folder = pull(source)
    from physzoo.rl.agent import restore_agent

    return restore_agent(*storage.read(folder), str(source), device, functions)


def load_either(source: str | Path) -> "Dynamics | Agent":
    """The agent if the source holds one, and else the model."""
    folder = pull(source)
    return load_agent(folder) if "agent" in storage.verified(folder)[0] else load(folder)
