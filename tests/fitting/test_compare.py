import numpy as np
import pytest
import torch
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.fitting import compare
from physzoo.fitting.candidates import candidates, inputs_lead
from physzoo.fitting.compare import ranked
from physzoo.models.contenders import Contender
from physzoo.models.fit_options import FitOptions

DATA = simulate(PENDULUM, pendulum, 5, 120, noise=0.005)


def test_families_are_ranked_beside_the_baselines_alike_on_any_number_of_cores():
    found = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(pz.compare(DATA, ["fno", "lnn"], width=0))
    finally:
        torch.set_num_threads(1)
    rows = found[0].rows
    assert [row["model"] for row in rows] == ["lnn", "linear", "persistence", "fno"]
    assert rows[0]["note"] == "kept" and rows[-1]["error"] is None and rows[-1]["note"]
    assert found[0].best.config() == found[1].best.config()


def test_a_hopeless_candidate_is_dropped_alike_on_any_number_of_cores():
    system, t = pz.System([pz.Scalar("a")]), 0.05 * np.arange(100)
    runs = [np.sign(a) / np.sqrt(a**-2 + 2 * t) for a in (1, -2, 0.5, 3, -1.5)]
    data, found = pz.Trajectories(system, [t] * 5, runs), []
    options = {"width": 0, "known": {"a": "0.002 - k*a^3"}, "constants": {"k": 1}, "learned": []}
    for cores in (1, 2):
        fitting = FitOptions(cores=cores)
        found.append(ranked(data, ["ude", "node"], fitting, 0.2, False, "cpu", options))
    assert found[0].rows[-1]["model"] == "node" and "dropped" in found[0].rows[-1]["note"]
    assert found[0].best.config() == found[1].best.config()


def test_auto_stops_when_only_noise_is_left():
    model = pz.fit("auto", DATA, known={"w": "-9.81*sin(q) - 0.2*w + u"}, learned=[])
    assert [row["model"] for row in model.facts["ranking"]] == ["ude", "linear", "persistence"]


def test_an_unknown_option_is_refused_before_any_fit():
    with pytest.raises(pz.PhyszooError, match="Did you mean 'width'"):
        pz.fit("auto", DATA, widht=3)


@pytest.mark.parametrize("delay", [0, 1])
def test_an_input_that_acts_in_its_own_row_is_noticed(delay):
    random = np.random.default_rng(0)
    u = random.standard_normal(1000)
    y = np.convolve(u, np.r_[[0] * delay, 0.7 ** np.arange(30)])[:1000] + random.normal(
        0, 0.01, 1000
    )
    data = pz.Trajectories(
        pz.System([pz.Scalar("y")], [pz.Input("u")]), [np.arange(1000)], [y], [u]
    )
    assert (
        inputs_lead(data) == any(c.lead for c in candidates(data, None, {}, False)) == (not delay)
    )


def test_a_mean_of_fits_comes_back_whole_from_its_trial():
    data = simulate(PENDULUM, pendulum, runs=2, rows=60, noise=0.01)
    entry = Contender("sindy", members=2)
    trial = compare._trial(entry, data, data, FitOptions(), torch.device("cpu"), np.array([np.inf]))
    model = trial.model(data, torch.device("cpu"))
    assert (trial.row["model"], model.family) == ("mean of 2 sindy", "ensemble")
    assert all(member.facts["step"] == model.facts["step"] for member in model.members)
    assert pz.evaluate(model, data).rmse["q"] < 0.1


def test_a_lucky_held_out_error_counts_less_if_the_fitted_runs_are_missed():
    def trial(held, fitted):
        return compare._Trial(Contender("node"), {"error": held}, {"fitted": fitted}, {}, [])

    sound, lucky = trial(0.3, 0.04), trial(0.2, 0.2)
    assert lucky.error * lucky.doubt(sound) > sound.error
    assert sound.doubt(lucky) == trial(0.2, 0.02).doubt(sound) == 1
