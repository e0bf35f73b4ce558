import pytest
import torch
from rigs import CARTPOLE, PENDULUM, pendulum, simulate
from zoo import DT, runs, sample, scrambled

import physzoo as pz
from physzoo.dynamics.stepper import Stepper
from physzoo.models.table import build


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


def test_a_diverged_member_spoils_only_its_own_samples():
    ensemble = pz.Ensemble([scrambled("node"), scrambled("node")])
    ensemble.members[0].network.output.bias.data.fill_(torch.nan)
    x, u = (part.repeat(10, 1) for part in sample(ensemble))
    state = ensemble.draw(ensemble.initial(x), torch.Generator().manual_seed(0))
    after = Stepper(ensemble).step(state.flat(), u, DT)
    assert torch.equal(after.isfinite().all(1), state.hidden[:, 1] == 1)


def test_fitted_members_disagree_only_away_from_the_data():
    data = simulate(PENDULUM, pendulum, rows=80, reach=0.5)
    ensemble = pz.fit(pz.Ensemble.of("node", PENDULUM, 3, width=6, depth=1), data)
    state = ensemble.initial(ensemble.tensor([[0.1, 0.2], [3.0, 8.0]]))
    near, far = ensemble.disagreement(state, ensemble.tensor([[0.0], [0.0]]), DT)
    assert far > 30 * near


def test_the_bootstrap_sets_apart_members_that_a_seed_does_not():
    data = simulate(PENDULUM, pendulum, rows=100, noise=0.02)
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
