import pytest
import torch
from rigs import CARTPOLE, PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.compile.kernel import trainable
from physzoo.dynamics.stepper import Stepper
from physzoo.models.table import build
from zoo import DT, quickly, runs, sample, scrambled


def ends(ensemble, x, u, steps=1):
    """Where each member goes on its own."""
    states = [member.initial(x) for member in ensemble.members]
    for _ in range(steps):
        states = [member.step(s, u, DT) for member, s in zip(ensemble.members, states)]
    return torch.stack([state.x for state in states])


def test_a_step_is_the_mean_step():
    ensemble = pz.Ensemble([scrambled(name) for name in ("lnn", "mlp", "nss")])
    x, u = sample(ensemble)
    torch.testing.assert_close(
        ensemble.step(ensemble.initial(x), u, DT).x, ends(ensemble, x, u).mean(0)
    )


@pytest.mark.parametrize("other", ["node", "nss"])
def test_a_drawn_sample_stays_with_its_member(other):
    ensemble = pz.Ensemble([scrambled("lnn"), scrambled(other), scrambled("lnn", seed=1)])
    x, u = (part.repeat(10, 1) for part in sample(ensemble))
    state = ensemble.draw(ensemble.initial(x), torch.Generator().manual_seed(0))
    chosen, stepper, z = state.hidden[:, :3].argmax(1), Stepper(ensemble), state.flat()
    assert set(chosen.tolist()) == {0, 1, 2}
    assert torch.equal(ensemble.features(state), ensemble.features(ensemble.initial(x)))
    for _ in range(3):
        state, z = ensemble.step(state, u, DT), stepper.step(z, u, DT)
    torch.testing.assert_close(state.x, ends(ensemble, x, u, 3)[chosen, torch.arange(30)])
    torch.testing.assert_close(z, state.flat())


def test_wrappers_pass_on_draws_and_disagreement():
    plain = scrambled("lnn")
    ensemble = pz.Ensemble([plain, scrambled("nss")])
    wrapped, (x, u) = pz.Projected(pz.Filtered(ensemble, bandwidth=1.0)), sample(ensemble)
    start = wrapped.initial(x)
    inner, outer = (
        model.draw(model.initial(x), torch.Generator().manual_seed(0))
        for model in (ensemble, wrapped)
    )
    size = inner.hidden.shape[1]
    assert torch.equal(outer.hidden, torch.cat([inner.hidden, start.hidden[:, size:]], 1))
    assert torch.equal(wrapped.disagreement(outer, u, DT), ensemble.disagreement(inner, u, DT))
    assert pz.Projected(plain).disagreement(plain.initial(x), u, DT) is None


def test_a_diverged_member_spoils_only_its_own_samples():
    ensemble = pz.Ensemble([scrambled("node"), scrambled("node")])
    ensemble.members[0].network.output.bias.data.fill_(torch.nan)
    x, u = (part.repeat(10, 1) for part in sample(ensemble))
    state = ensemble.draw(ensemble.initial(x), torch.Generator().manual_seed(0))
    after = Stepper(ensemble).step(state.flat(), u, DT)
    assert torch.equal(after.isfinite().all(1), state.hidden[:, 1] == 1)


def test_fitted_members_disagree_only_away_from_the_data():
    data = simulate(PENDULUM, pendulum, rows=80, reach=0.5)
    ensemble = quickly(pz.Ensemble.of("node", PENDULUM, 3, width=6, depth=1), data)
    state = ensemble.initial(ensemble.tensor([[0.1, 0.2], [3.0, 8.0]]))
    near, far = ensemble.disagreement(state, ensemble.tensor([[0.0], [0.0]]), DT)
    assert far > 30 * near


def test_the_bootstrap_sets_apart_members_that_a_seed_does_not():
    data = simulate(PENDULUM, pendulum, rows=300, noise=0.02)
    member = build(
        "ude", PENDULUM, known={"w": "-g*sin(q) - 0.2*w + u"}, constants={"g": 5}, learned=[]
    )
    a, b = (
        m.constants["g"] for m in pz.fit(pz.Ensemble([member] * 2, bootstrap=True), data).members
    )
    assert 1e-4 < abs(a - b) < 0.2 and a == pytest.approx(9.81, rel=0.02)


def test_members_must_belong_together():
    model = scrambled("node", runs())
    for members in (
        [],
        model,
        ["lnn"],
        [model, build("node", CARTPOLE)],
        [model, scrambled("node").float()],
    ):
        with pytest.raises(pz.PhyszooError):
            pz.Ensemble(members)


@pytest.mark.parametrize("name", ["mlp", "nss", "rssm", "lnn", "phnn", "diffsim", "sindy"])
def test_members_of_one_shape_step_in_one_call_and_keep_their_gradients(name, monkeypatch):
    ensemble = pz.Ensemble([scrambled(name, seed=seed) for seed in range(3)])
    (x, u), weights = sample(ensemble), trainable(ensemble)
    expected = ends(ensemble, x, u).mean(0)
    for member in ensemble.members[1:]:
        monkeypatch.setattr(member, "advance", None)
    reached = ensemble.step(ensemble.initial(x), u, DT).x
    torch.testing.assert_close(reached, expected)
    slopes = (
        torch.autograd.grad(y.sum(), weights, materialize_grads=True) for y in (reached, expected)
    )
    torch.testing.assert_close(*slopes)


def test_members_that_differ_or_branch_step_one_by_one():
    different = [scrambled("node", seed=seed) for seed in range(3)]
    different[1].facts["integrator"] = "semi-implicit"
    for members in (different, [scrambled("node", seed=s, integrator="bosh3") for s in range(3)]):
        ensemble = pz.Ensemble(members)
        x, u = sample(ensemble)
        reached = ensemble.step(ensemble.initial(x), u, DT).x
        torch.testing.assert_close(reached, ends(ensemble, x, u).mean(0))


def test_two_cores_give_the_same_members_as_one(monkeypatch):
    def fitted():
        return quickly(pz.Ensemble.of("ude", PENDULUM, 2, width=3), runs())

    alone = fitted()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    together = fitted()
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert together.config() == alone.config()


def test_members_with_hidden_states_each_run_on_their_own():
    members, run = (
        [scrambled("nss", seed=seed, width=seed) for seed in range(3)],
        runs()[0].rows(0, 12),
    )
    alone = [member.predict(run.t, run.x[:1], run.u) for member in members]
    assert pz.Ensemble(members).predict(run.t, run.x[:1], run.u) == pytest.approx(sum(alone) / 3)
