"""`report_training`: one HTML file that shows how a run went."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from physzoo.data.trajectories import Run
from physzoo.errors import PhyszooError
from physzoo.io.files import refuse_existing, write_atomically
from physzoo.reports import figures, frames
from physzoo.reports.templates import rendered
from physzoo.reports.training import animation
from physzoo.rl.agent import Agent
from physzoo.rl.episodes import evaluate
from physzoo.rl.vision import Vision

CURVES = {
    "Return": (("return",), "Of evaluation episodes, without noise."),
    "Reward in training": (("mean_reward",), "For each step, with noise on the actions."),
    "Model error by horizon": (
        tuple(f"model_error_{n}" for n in (1, 2, 4, 8)),
        "After so many decisions, on episodes that the model had not learned. 1 is the error of "
        "assuming that nothing moves.",
    ),
    "Reward error": (("reward_error",), "On the same episodes, in spans of the reward."),
    "Imagined and real return": (
        ("imagined_return", "real_return"),
        "Over the first decisions of the same episodes. A gap means that the policy exploits "
        "errors of the model or of the reward.",
    ),
}


def report_training(
    agent: Agent, path: str | Path, env: Any = None, *, overwrite: bool = False
) -> None:
    """Write the curves of `agent.history`, and the agent's notes.

    If `env` is a MuJoCo environment or its name, one more episode is played there for an animation.
    So it is for an agent that sees pictures, to show what it tracks and predicts.
    """
    if not (isinstance(agent, Agent) and agent.history):
        raise PhyszooError("report_training needs an agent that was trained.")
    if not overwrite:
        refuse_existing(path)
    write_atomically(
        path, page(agent, Film() if env is None else film(agent, env)), overwrite=overwrite
    )


class Film(NamedTuple):
    """Of one episode."""

    gif: bytes | None = None
    strips: Sequence[frames.Strip] = ()


def film(agent: Agent, env: Any) -> Film:
    """It is empty unless the environment is MuJoCo's, or the agent sees pictures."""
    plant, camera = agent.plant(env), agent.camera
    if camera is None:
        if plant.mujoco_model is None:
            return Film()
        poses = plant.record_poses()
        evaluate(plant, agent, 1)
        return Film(animation(plant.mujoco_model, poses, agent.dt))
    seen, u, *_, pictures = Vision(plant, camera).read(evaluate(plant, agent, 1)[0])
    assert pictures is not None
    run = Run(agent.dt * np.arange(len(seen)), agent.reader(seen), np.concatenate([u, u[-1:]]))
    strips = frames.strips(agent.model, camera, run, pictures)
    return Film(frames.animation(camera, pictures, agent.dt), strips)


def page(agent: Agent, shown: Film) -> str:
    settings, system, model = agent.settings, agent.reader.system, agent.model
    choices = {
        "model": model.facts.get("contender", model.family),
        "channels": ", ".join(system.names),
        "estimated": ", ".join(system.names[i] for i in agent.reader.unmeasured),
        "delay": f"{max(system.delays):g} s" * any(system.delays),
        "invariant": ", ".join(settings.invariant or ()),
        "a decision": f"{agent.action_repeat} step(s) of {agent.dt:g} s",
        "the actor's gradient": settings.gradient,
        "route": f"up to {settings.route} decisions" * bool(settings.route),
    }
    curves = [
        (title, meaning, figures.by_steps(agent.history, logged))
        for title, (names, meaning) in CURVES.items()
        if (logged := [name for name in names if any(name in row for row in agent.history)])
    ]
    return rendered(
        "run.html",
        name=agent.env or "an environment",
        last=agent.history[-1],
        notes=agent.notes,
        choices={what: value for what, value in choices.items() if value},
        animation=shown.gif and base64.b64encode(shown.gif).decode(),
        strips=shown.strips,
        curves=curves,
    )
