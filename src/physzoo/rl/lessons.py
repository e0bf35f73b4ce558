"""One round of learning from experience, once the model is fitted."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from physzoo.dynamics.prediction import stepper_for
from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.rl.agent import Agent
from physzoo.rl.behaviour import Behaviour
from physzoo.rl.experience import Experience
from physzoo.rl.imagination import Imagination, enough_parts
from physzoo.rl.starts import Starts

SPARSE = 0.05  # reward is sparse while a smaller share of the latest steps earn any
UPDATES, SLOW_UPDATES = 120, 40  # in a round; the second for a model that runs in torch
TRIALS, TRIAL_DECISIONS = 8, 150
SETTLING = 50  # decisions in which a regulator must bring a state nearer


def prepare(agent: Agent, experience: Experience, progress: float) -> Starts:
    """Learn all that practice needs beside the model: rewards, the goal and the substeps."""
    brain, settings, world = agent.brain, agent.settings, agent.senses.world
    x, rewards = experience.teach(brain)
    if not rewards.isfinite().all():
        raise PhyszooError("The given reward is not finite at some of the states that were seen.")
    brain.outcomes.hope.fill_(0.15 + settings.x.get("hope", 1) * max(0.0, 1 - progress))
    low, _, high, _ = brain.outcomes.span
    is_sparse = (rewards[-len(rewards) // 4 :] > low.lerp(high, 0.1)).float().mean() < SPARSE
    is_new = is_sparse or brain.known is None
    usual = float(is_new and not brain.outcomes.ends and bool(experience.episodes))
    weight = usual if settings.explore is None else settings.explore
    brain.curiosity.weight.fill_(weight * max(0.0, 1 - progress / (0.9 if is_sparse else 0.4)))

    runs = [states[states.isfinite().all(1)] for states in experience.states(world)]
    visited, firsts = torch.cat([run[:-1] for run in runs]), torch.cat([run[:1] for run in runs])
    # Accuracy matters where the policy should be, and not in the wildest motions that were seen.
    recent = visited[len(visited) // 2 :]
    earned = brain.reward(
        State.from_flat(recent, world.system).x,
        agent.senses.of_flat(recent).float(),
        recent.new_zeros(len(recent), brain.actions).float(),
    )
    brain.parts.fill_(
        enough_parts(agent.senses, agent.dt, agent.action_repeat, recent[earned >= earned.median()])
    )
    goals = x[:0]
    has_curriculum = settings.curriculum and not world.memory and world.system.domain is None
    if agent.senses.needs_goal or has_curriculum:
        goals = _locate_goal(agent, x, (rewards - low) / brain.outcomes.unit)
    return Starts(world, visited, firsts, goals if has_curriculum else x[:0], settings.x)


def practise(
    agent: Agent,
    behaviour: Behaviour,
    starts: Starts,
    progress: float,
    effort: float,
    tick: Callable[[float], object],
) -> None:
    """Rates and noise fall with `progress`, and nearly to nothing in the last round.

    That round ends with the one of its actors that does best in imagination.
    """
    settings, dream, X = agent.settings, agent.imagination(), agent.settings.x
    usual = UPDATES if dream.is_compiled else SLOW_UPDATES
    updates = int(effort * (usual if settings.updates is None else settings.updates))
    z, alive = starts.firsts[:1], starts.firsts.new_zeros(settings.batch)
    actor, firsts, trials = agent.brain.actor, starts.beginnings(settings.batch), []
    for index in range(updates):
        ending = index / updates if progress >= 1 else 0.0
        rate = settings.rate * (1 - X.get("dec", 0.5) * progress) * (1 - 0.95 * ending)
        noise = settings.noise * (1 - 0.5 * progress) * (1 - 0.7 * ending)
        z, alive = behaviour.update(dream, starts(z, alive), rate, noise)
        tick((index + 1) / updates)
        if progress >= 1 and (updates - 1 - index) % (updates // TRIALS or 1) == 0:
            trials.append(
                (_imagined_return(agent, dream, firsts), copy.deepcopy(actor.state_dict()))
            )
    if X.get("debug"):
        print([round(t[0], 3) for t in trials])
    if trials:
        actor.load_state_dict(max(reversed(trials), key=lambda trial: trial[0])[1])


@torch.no_grad()
def _imagined_return(agent: Agent, dream: Imagination, starts: Tensor) -> float:
    """The mean reward of long runs without noise, which end with the critic's value."""
    brain = agent.brain
    rollout = dream.rollout(
        starts, lambda _, f: brain.action(f, brain.residual(f)), TRIAL_DECISIONS
    )
    return float(
        brain.returns(rollout, 1.0, 1 - 1 / TRIAL_DECISIONS)[0][0].mean().nan_to_num(-torch.inf)
    )


@torch.no_grad()
def _locate_goal(agent: Agent, x: Tensor, rewards: Tensor) -> Tensor:
    brain, senses, model = agent.brain, agent.senses, agent.model
    stepper, length = stepper_for(model, 10**4), agent.dt * agent.action_repeat

    def step(x: Tensor, action: Tensor) -> Tensor:
        z = model.initial(x).flat()
        return stepper.step(z, senses.command(action), length, int(brain.parts))[:, : x.shape[1]]

    def reward(x: Tensor, action: Tensor) -> Tensor:
        earned = brain.reward(x, senses.of_x(x).float(), action.float())
        return ((earned - brain.outcomes.span[0]) / brain.outcomes.unit).to(x)

    goals = senses.goal.locate(step, reward, x, rewards)
    if senses.has_regulator and len(goals):
        senses.goal.regulate(step, SETTLING)
    if agent.settings.x.get("debug"):
        print(
            len(x),
            x.abs().amax(0).numpy().round(1),
            brain.outcomes.span,
            max(model.facts["error"]),
            senses.goal.found,
            senses.goal.state.numpy().round(2),
            senses.goal.action.numpy().round(2),
            len(goals),
            int(brain.parts),
            float(brain.curiosity.weight),
            flush=True,
        )
    return goals
