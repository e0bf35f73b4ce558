"""One actor-critic update through an `lnn` (2 joints, batch 64, horizon 16), in CPU milliseconds.

The plain version has the same networks and RK4 steps, in float64, with `jacrev` for the Lagrangian
and autograd through the rollout. Run it from the repository's root.
"""

import copy
import sys
import time
from pathlib import Path

import torch

import physzoo as pz
from physzoo.numerics.integrators import rk4
from physzoo.rl.actor_critic import lambda_returns
from physzoo.rl.learner import ActorCriticLearner

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from reference_lagrangian import reference_derivative


def plain_update(agent):
    actor_critic, model, settings = (
        copy.deepcopy(agent.actor_critic).double(),
        agent.model,
        agent.settings,
    )
    encoder, parts = actor_critic.encoder, int(actor_critic.parts)
    length = model.tensor(agent.dt * agent.action_repeat / parts)
    networks = actor_critic.actor, actor_critic.critic
    optimizers = [torch.optim.Adam(network.parameters(), 1e-4) for network in networks]
    model.requires_grad_(False)

    def field(x, u):
        return reference_derivative(model, x, u)

    def update(x):
        x, features, actions = x.double(), [encoder.of_x(x.double())], []
        for _ in range(settings.horizon):
            mean = actor_critic.actor(features[-1])
            actions.append((mean + settings.noise * torch.randn_like(mean)).tanh())
            for _ in range(parts):
                x = rk4(field, x, encoder.command(actions[-1]), length)
            features.append(encoder.of_x(x))
        features = torch.stack(features)
        values = actor_critic.value(features[1:])
        rewards = actor_critic.reward_model.reward(features[1:].flatten(0, 1), torch.cat(actions))
        arguments = torch.ones_like(values), settings.discount, settings.trace
        returns = lambda_returns(rewards.view_as(values), values, *arguments)
        misses = actor_critic.value(features[:-1].detach()) - returns.detach()
        for loss, network, optimizer in zip(
            (-returns[0].mean(), misses.square().mean()), networks, optimizers
        ):
            optimizer.zero_grad()
            loss.backward(inputs=list(network.parameters()))
            optimizer.step()

    return update


def milliseconds(update, count):
    update(torch.randn(64, 4))
    start = time.process_time()
    for _ in range(count):
        update(torch.randn(64, 4))
    return 1000 * (time.process_time() - start) / count


def main():
    torch.set_num_threads(1)
    agent = pz.train("cartpole", steps=200, updates=0, eval_episodes=0, options={"friction": False})
    learner, dream = ActorCriticLearner(agent.actor_critic), agent.imagination()
    ours = milliseconds(lambda x: learner.update(dream, x, 1e-4, 0.3), 60)
    plain = milliseconds(plain_update(agent), 4)
    print(f"physzoo {ours:.1f} ms, plain {plain:.1f} ms: {plain / ours:.1f} times faster")


if __name__ == "__main__":
    main()
