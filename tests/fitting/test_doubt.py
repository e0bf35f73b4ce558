import numpy as np
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.uncertainty import laplace as doubt


def test_a_tiny_log_gets_bands_that_hold_on_other_runs(monkeypatch):
    data = simulate(PENDULUM, pendulum, runs=1, rows=60, dt=0.05, noise=0.02)
    others = simulate(PENDULUM, pendulum, runs=8, rows=60, dt=0.05, noise=0.02, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr(doubt, "ENOUGH_ROWS", 0)
        model = pz.fit("node", data, width=6, depth=1)
    before = pz.evaluate(model, others).coverage["q"]
    doubt.widen_bands(model, data)
    assert before < 0.3 and pz.evaluate(model, others).coverage["q"] > 0.7


def test_a_channel_that_was_never_measured_adds_no_doubt_and_has_no_band():
    data = simulate(PENDULUM, pendulum, runs=1, rows=60, noise=0.01)
    data.x[0][:, 1] = np.nan
    model = pz.fit(
        "ude", data, known={"w": "-g*sin(q) - 0.2*w + u"}, constants={"g": 8}, learned=[]
    )
    doubt.widen_bands(model, data)
    t, x, u = data[0]
    predicted, _, high = pz.band(model, t, x[:20], u)
    assert np.isnan(high[20:, 1]).all()
    assert (high - predicted)[20:, 0].max() < 0.05  # one constant leaves little doubt
