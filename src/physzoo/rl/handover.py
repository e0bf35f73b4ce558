"""Passes what an agent has learned to a successor that sees the state otherwise."""

import torch

from physzoo.dynamics.scales import Scales
from physzoo.rl.agent import Agent
from physzoo.rl.experience import Experience
from physzoo.rl.networks import imitate

OUTGROWN = 3.0  # times the spread that an agent's features were scaled for


def has_outgrown(agent: Agent, scales: Scales) -> bool:
    """Whether the data, which have these `scales`, no longer suit the agent's features."""
    own, is_free = agent.encoder.scales, agent.encoder.world.is_pinned
    return bool(
        (((scales.spread > OUTGROWN * own.spread) | own.set_moving(scales)) & ~is_free).any()
    )


@torch.no_grad()
def hand_over(old: Agent, new: Agent, experience: Experience) -> None:
    """Teach the new actor and critic the outputs of the old ones, at the visited states."""
    seen, shown = (
        a.encoder.of_flat(torch.cat(experience.states(a.encoder.world))).float() for a in (old, new)
    )
    known = (seen.sum(1) + shown.sum(1)).isfinite()
    seen, shown = seen[known, : old.encoder.seen], shown[known, : new.encoder.seen]
    for name in ("actor", "critic"):
        teacher, pupil = (agent.actor_critic.get_submodule(name) for agent in (old, new))
        imitate(pupil, shown, teacher(seen).clamp(-3, 3))
