"""An agent's model, reward and policy, as the step and the cost that `control` takes."""

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.kernel import compiled
from physzoo.control.lqr import TimeVaryingLQR
from physzoo.control.mpc.controller import MPC
from physzoo.control.mpc.objective import SMOOTHING
from physzoo.control.mppi import MPPI
from physzoo.control.problem import Function, OptimalControlProblem
from physzoo.control.tracker import TrajectoryTracker
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper, stepper_for
from physzoo.numerics.matrices import array
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.imagination import Imagination

EFFORT, HOLDING = 1e-3, 0.1  # in spans of reward: a full action on the way, and at rest


def sampling_planner(actor_critic: ActorCritic, dream: Imagination, guided: bool) -> MPPI:
    """Return a planner of residuals. If `guided`, they add to the actor's, and end with the critic.

    The policy keeps reacting, so that sampled plans stay upright where open-loop ones would fall.
    """
    settings = actor_critic.settings

    def cost(z: Tensor, plans: Tensor) -> Tensor:
        def policy(decision: int, features: Tensor) -> Tensor:
            return actor_critic.action(
                features, plans[decision] + (actor_critic.residual(features) if guided else 0)
            )

        rollout = dream.rollout(z, policy, len(plans))
        if guided:
            return -actor_critic.returns(rollout, 1.0, settings.discount)[0][0]
        x = State.from_flat(rollout.z[1:].flatten(0, 1), dream.world.system).x
        rewards = actor_critic.reward(
            x, rollout.features[1:].flatten(0, 1), rollout.actions.flatten(0, 1)
        )
        return torch.where(rollout.sound[-1] > 0, -rewards.view(len(plans), -1).sum(0), torch.nan)

    idle = actor_critic.reward_model.span.new_zeros(settings.horizon, 1, actor_critic.actions)
    return MPPI(cost, idle, settings.plan, settings.seed)


def predictive_controller(actor_critic: ActorCritic, dt: float) -> MPC:
    """Return an MPC of the agent's reward. Plans end with the critic, if that reads no memory."""
    encoder, settings, world = (
        actor_critic.encoder,
        actor_critic.settings,
        actor_critic.encoder.world,
    )
    model, unit = encoder.goal.model, actor_critic.reward_model.unit

    def cost(x: Tensor, u: Tensor, **rates: Tensor) -> Tensor:
        changes = dt * torch.stack([*rates.values()], 1) / encoder.reach
        features = encoder.of_x(x).float()
        earned = actor_critic.reward(x, features, encoder.action(u).float())
        ending = (1 - actor_critic.reward_model.goes_on(features)) / (1 - settings.discount)
        return ending - earned / unit + SMOOTHING * changes.square().sum(1)

    def terminal(x: Tensor, u: Tensor) -> Tensor:
        value = actor_critic.value(encoder(world.initial(x)).float())
        return -value / unit / (1 - settings.discount)

    return MPC(
        model,
        cost,
        dt=dt,
        horizon=settings.mpc,
        terminal="lqr" if world.memory else terminal,
        seed=settings.seed,
    )


@torch.no_grad()
def locate_goal(actor_critic: ActorCritic, length: float, seen: Tensor, rewards: Tensor) -> Tensor:
    """Find the best-rewarded equilibrium and its regulator. Return all that are as good."""
    encoder, unit, model = (
        actor_critic.encoder,
        actor_critic.reward_model.unit,
        actor_critic.encoder.goal.model,
    )

    def bonus(features: Tensor) -> Tensor:
        return actor_critic.exploration.weight * actor_critic.exploration(features)

    def cost(x: Tensor, action: Tensor) -> Tensor:
        features = encoder.of_x(x).float()
        earned = actor_critic.borne_out(actor_critic.reward(x, features, action.float()), x, action)
        return HOLDING * action.square().mean(1) - earned / unit - bonus(features)

    step = _step(actor_critic, stepper_for(model, 10**4), length, int(actor_critic.parts))
    problem = OptimalControlProblem(step, cost, model.scales)
    goals = encoder.goal.locate(problem, seen, -rewards / unit - bonus(encoder.of_x(seen).float()))
    if encoder.has_regulator and len(goals):
        encoder.goal.regulate(problem)
    return goals


@torch.no_grad()
def trajectory_tracker(
    actor_critic: ActorCritic, dream: Imagination, parts: int
) -> TrajectoryTracker:
    """Return a tracker whose guesses come from `dream`, and which polishes in `parts` substeps."""
    world, settings, goal = dream.world, actor_critic.settings, actor_critic.encoder.goal
    stepper, encode = Stepper(world), compiled(actor_critic.encoder.of_x, goal.state[None])

    def cost(x: Tensor, action: Tensor) -> Tensor:
        features = encode(x).float()
        earned = actor_critic.borne_out(actor_critic.reward(x, features, action.float()), x, action)
        ending = (1 - actor_critic.reward_model.goes_on(features)) / (1 - settings.discount)
        return (
            EFFORT * action.square().sum(1)
            + ending
            - (earned - actor_critic.wariness(x)) / actor_critic.reward_model.unit
        )

    def explore(state: np.ndarray, noise: np.ndarray, is_led: np.ndarray) -> np.ndarray:
        shakes, led = world.tensor(noise).float(), world.tensor(is_led[:, None]).float()
        z = world.initial(world.tensor(state)[None] * world.scales.spread).flat().float()
        rollout = dream.rollout(
            z.expand(len(led), -1),
            lambda k, features: actor_critic.action(
                features, led * actor_critic.residual(features) + shakes[k]
            ),
            len(noise),
        )
        return array(
            torch.cat([rollout.z[:-1, :, : len(state)] / world.scales.spread, rollout.actions], 2)
        )

    least = cost(goal.state[None], goal.action[None])
    fine, coarse = (
        OptimalControlProblem(
            _step(actor_critic, stepper, dream.length, count),
            lambda x, action: cost(x, action) - least,
            world.scales,
        )
        for count in (parts, dream.parts)
    )
    lqr, known = TimeVaryingLQR(fine, goal), remembered(actor_critic)
    return TrajectoryTracker(lqr, coarse, explore, known, settings.route or 0, settings.seed)


def remembered(actor_critic: ActorCritic) -> list[np.ndarray]:
    return [
        array(points[:n])
        for points, n in zip(actor_critic.routes, actor_critic.route_lengths)
        if n > 1
    ]


def _step(actor_critic: ActorCritic, stepper: Stepper, length: float, parts: int) -> Function:
    def step(x: Tensor, action: Tensor) -> Tensor:
        model, u = stepper.model, actor_critic.encoder.command(action)
        z = model.with_held_inputs(model.initial(x), u).flat()
        return stepper.step(z, u, length, parts)[:, : x.shape[1]]

    return step
