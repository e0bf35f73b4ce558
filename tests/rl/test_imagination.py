import copy

import numpy as np
import pytest
import rigs
import torch
from plants import trained
from reference_lagrangian import reference_derivative

from physzoo.dynamics.state import State
from physzoo.models.table import build
from physzoo.numerics.soap import Soap
from physzoo.rl.actor_critic import lambda_returns
from physzoo.rl.learner import ActorCriticLearner
from physzoo.rl.networks import Head


def test_the_lagrangian_equals_its_plain_autograd_form():
    torch.manual_seed(0)
    model = build("lnn", rigs.CARTPOLE, friction=False)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x, u = torch.randn(8, 4).double(), torch.randn(8, 1).double()
    torch.testing.assert_close(model.derivative(x, u), reference_derivative(model, x, u))


def test_backpropagation_equals_autograd_through_the_model_and_the_policy():
    agent = trained()
    actor_critic, encoder, start = (
        copy.deepcopy(agent.actor_critic).double(),
        agent.encoder,
        torch.randn(5, 2).double(),
    )
    shifts = torch.zeros(6, 5, 1).double().requires_grad_()
    state, worth = State(start, start[:, :0]), 0
    for shift in shifts:
        action = actor_critic.actor(encoder(state)).tanh() + shift
        state = agent.model.step(state, encoder.command(action), agent.dt)
        worth = worth + encoder(state).sum() + 2 * state.x.sum() + 3 * action.sum()
    expected = torch.autograd.grad(worth, shifts)[0]

    dream = agent.imagination()
    rollout = dream.rollout(start, lambda _, features: actor_critic.actor(features).tanh(), 6)
    before = rollout.features[:-1].clone().requires_grad_()
    gains = torch.autograd.grad(actor_critic.actor(before).tanh().sum(), before)[0][:, :, None]
    direct = [torch.full_like(part, slope) for part, slope in zip(rollout, (2, 1, 3))]
    torch.testing.assert_close(dream.backpropagate(rollout, *direct, gains)[0], expected)


def test_lambda_returns_bootstrap_at_the_horizon_and_stop_at_a_termination():
    rewards, values = torch.tensor([[1.0], [2], [3]]), torch.tensor([[4.0], [5], [6]])
    ones = torch.ones(3, 1)
    assert lambda_returns(rewards, values, ones, 0.5, 1)[0] == (1 + 2 / 2 + 3 / 4) / 2 + 6 / 8
    assert lambda_returns(rewards, values, ones, 0.5, 0).equal((rewards + values) / 2)
    assert lambda_returns(rewards, values, torch.tensor([[1.0], [0], [1]]), 0.5, 1)[0] == 1


@pytest.mark.parametrize("far", [1e30, torch.inf, torch.nan])
def test_a_diverging_sample_does_not_poison_the_policy(far):
    agent = copy.deepcopy(trained())
    derivative = agent.model.derivative
    agent.model.derivative = lambda x, u: derivative(x, u) * torch.where(x[:, :1] > 20, far, 1)
    learner, dream, start = (
        ActorCriticLearner(agent.actor_critic),
        agent.imagination(),
        torch.randn(32, 2),
    )
    start[:3] = torch.tensor([19.5, 10])
    before = agent.actor_critic.actor.last.weight.clone()
    alive = learner.update(dream, start, 1e-3, 0.3)[1]
    assert alive.tolist() == [0] * 3 + [1] * 29
    assert all(value.isfinite().all() for value in agent.actor_critic.state_dict().values())
    assert not agent.actor_critic.actor.last.weight.equal(before)


def test_the_optimiser_beats_adam_on_a_small_regression():
    torch.manual_seed(0)
    x = torch.randn(256, 3)
    y, ours = (x[:, :1] * x[:, 1:2]).sin(), Head(3, 1, 32)
    theirs = copy.deepcopy(ours)
    soap, adam = Soap(ours, (0.9, 0.99)), torch.optim.Adam(theirs.parameters(), 1e-2)
    for _ in range(150):
        soap.descend((ours(x) - y).square().mean(), 1e-2)
        adam.zero_grad()
        (theirs(x) - y).square().mean().backward()
        adam.step()
    errors = [np.square((network(x) - y).detach().numpy()).mean() for network in (ours, theirs)]
    assert errors[0] < errors[1] / 3
