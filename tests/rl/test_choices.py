"""What an agent finds out for itself, and what it says of its run."""

import collections
import copy

import gymnasium
import numpy as np
import pytest
import torch
from plants import GOOD, QUICK, Sled, score, train, trained

import physzoo as pz
from physzoo.rl.episodes import Episode, split_at_jumps
from physzoo.rl.invariance import find_invariants
from physzoo.rl.validation import PolicyValidation
from physzoo.runtime import seeded


class Late(gymnasium.Wrapper):
    """Only the sled's place is seen, and a push acts two steps late."""

    def __init__(self):
        super().__init__(Sled())
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), float)

    def reset(self, **options):
        self.pending = collections.deque([np.zeros(1, np.float32)] * 2)
        return self.env.reset(**options)[0][:1], {}

    def step(self, action):
        self.pending.append(action)
        x, *rest = self.env.step(self.pending.popleft())
        return x[:1], *rest


class Gate(Sled):
    """The only reward comes on the step that ends the episode."""

    def step(self, action):
        x, _, _, is_over, info = super().step(action)
        return x, 10.0 * (x[0] > 1.5), x[0] > 1.5, is_over, info


def test_a_hidden_velocity_and_a_delay_are_found():
    agent = pz.train(Late(), **QUICK | {"steps": 400})
    assert agent.reader.unmeasured == [1]
    assert list(agent.model.system.delays) == pytest.approx([0.2])
    assert score(agent, Late()) > GOOD


def test_a_reward_on_the_last_step_is_collected():
    assert score(train(Gate(), steps=400), Gate()) == 10


def test_the_critic_alone_can_lead_the_actor():
    agent = train(gradient="critic", updates=400)
    assert score(agent) > GOOD


def test_a_place_is_invariant_only_if_nothing_depends_on_it():
    channels = [pz.Position("free"), pz.Position("sprung")]
    channels += [pz.Velocity(f"{c.name}_rate", of=c.name) for c in channels]
    random, runs = np.random.default_rng(0), []
    for size in (0.1, 0.1, 1, 1, 1, 1):
        u, x = size * random.normal(size=(30, 2)).repeat(10, 0), np.zeros((300, 4))
        for k in range(299):
            v = x[k, 2:] + 0.1 * (u[k] - x[k, 2:] - [0, x[k, 1]]) + 0.01 * random.normal(size=2)
            x[k + 1] = [*(x[k, :2] + 0.05 * (v + x[k, 2:])), *v]
        runs.append((0.1 * np.arange(300), x, u))
    data = pz.Trajectories(
        pz.System(channels, [pz.Input("a"), pz.Input("b")]), *map(list, zip(*runs))
    )
    with seeded(0):
        by_speed = find_invariants(data, [x[1:, 2] for x in data.x], 2)
        by_place = find_invariants(data, [x[1:, 0] for x in data.x], 2)
    assert by_speed == (["free"], ["free"])
    assert by_place == (["free"], [])


def test_an_episode_is_cut_where_a_set_point_jumps():
    seen = np.c_[np.arange(41.0), np.repeat([1.0, 2.0], [20, 21])]
    [[first, second]] = split_at_jumps([Episode(seen, np.zeros((40, 1)), np.arange(40.0), True)])
    assert set(first.observations[:, 1]) == {1} and set(second.observations[:, 1]) == {2}
    assert [*first.rewards, *second.rewards] == list(range(40))
    assert (first.terminated, second.terminated) == (False, True)


@pytest.mark.parametrize("has_collapsed", [False, True])
def test_a_policy_that_has_collapsed_is_not_handed_over(tmp_path, has_collapsed):
    trained().save(tmp_path / "agent")
    agent = pz.load_agent(tmp_path / "agent")
    judge, actor = PolicyValidation(agent.actor_critic), agent.actor_critic.actor
    judge.note(agent.actor_critic, 0.8)
    with torch.no_grad():
        actor.last.weight.mul_(-1 if has_collapsed else 1.01)
    new, firsts = copy.deepcopy(actor), torch.tensor([[1.0, 0], [-1, 0]])
    assert judge.settle(agent.actor_critic, agent.imagination(), firsts, 40) == has_collapsed
    assert agent.actor_critic.actor.last.weight.equal(new.last.weight) != has_collapsed
    assert score(agent) > GOOD


def test_adapting_does_not_hand_over_a_worse_policy_than_its_start():
    ruinous = {"steps": 80, "rate": 0.9, "updates": 10}
    agent = pz.train(Sled(), start=trained(), **QUICK | ruinous)
    assert agent.history[-1]["kept_earlier_policy"]
    assert score(agent) > GOOD


def test_a_run_that_learns_nothing_says_why_in_a_warning_and_in_its_report(tmp_path):
    class Unpaid(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 0.0

    with pytest.warns(pz.FitWarning, match="no better than random.*reward never changed"):
        agent = train(Unpaid(Sled()), updates=1)
    agent.env = "<script>"
    pz.report_training(agent, tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "reward never changed" in page and "Model error by horizon" in page
    assert "<script>" not in page
    with pytest.raises(pz.PhyszooError, match="already exists"):
        pz.report_training(agent, tmp_path / "run.html")


def test_a_run_that_learns_logs_its_errors_and_has_no_complaint():
    last = trained().history[-1]
    assert not trained().notes
    assert "gradient" in trained().chosen and "width" not in trained().chosen
    assert last["model_error_1"] < 0.05 and last["reward_error"] < 0.2
    assert last["imagined_return"] == pytest.approx(last["real_return"], rel=0.25)
