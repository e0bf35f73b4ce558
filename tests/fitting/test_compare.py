import warnings

import numpy as np
import pytest
import torch
from rigs import PENDULUM, pendulum, simulate
from scipy.signal import lfilter

import physzoo as pz
from physzoo.data.simulation import simulated
from physzoo.data.splitting import folds
from physzoo.fitting.compare import ranked
from physzoo.fitting.ranking import chosen, contending, relative_errors
from physzoo.fitting.trials import Fold, Trial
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
        found.append(ranked(data, ["ude", "node"], fitting, 0.2, "cpu", options))
    assert [row["model"] for row in found[0].rows if "dropped" in row["note"]] == ["node"]
    assert found[0].best.config() == found[1].best.config()


def test_auto_stops_when_only_noise_is_left():
    model = pz.fit("auto", DATA, known={"w": "-9.81*sin(q) - 0.2*w + u"}, learned=[])
    assert [row["model"] for row in model.facts["ranking"]] == ["ude", "linear", "persistence"]


def test_an_unknown_option_is_refused_before_any_fit():
    with pytest.raises(pz.PhyszooError, match="Did you mean 'width'"):
        pz.fit("auto", DATA, widht=3)


def trial(family, *errors, noise=0.0):
    folds = [Fold(0.0, scores={"model": {"error": error}, "noise": noise}) for error in errors]
    return Trial(Contender(family), folds)


def test_the_first_within_a_standard_error_of_the_best_is_chosen():
    plain = trial("linear", 0.10, 0.30, 0.20)
    assert chosen([plain, trial("nss", 0.07, 0.36, 0.21)]) is plain
    assert chosen([plain, trial("nss", 0.05, 0.40, 0.21)]) is not plain  # scatter excuses only 5%
    steady = trial("nss", 0.09, 0.27, 0.18)
    assert chosen([plain, steady]) is steady and chosen([plain, steady], margin=2) is plain


def test_a_model_that_leaves_more_than_noise_is_not_level_with_one_that_does_not():
    for noise, kept in ((0.0, "linear"), (0.144, "sindy")):
        trials = [trial("linear", 0.165, noise=noise), trial("sindy", 0.15, noise=noise)]
        assert chosen(trials).entry.family == kept


def test_errors_are_compared_on_the_folds_that_trials_share():
    whole, dropped = trial("lnn", 0.01, 1.0), trial("node", 0.03)
    assert relative_errors([whole, dropped]) == pytest.approx({whole: 0.1, dropped: 0.3})


def test_only_trials_that_could_win_get_another_fold():
    first, same, lucky, far = (trial("lnn", error) for error in (0.3, 0.3, 0.17, 0.9))
    assert contending([first, same, lucky, far]) == [first, lucky]


@pytest.mark.parametrize("runs", [1, 2, 5, 12])
def test_folds_hold_out_each_row_at_most_once_and_fit_the_rest(runs):
    marks = np.arange(runs * 200.0).reshape(runs, 200)
    data = pz.Trajectories(pz.System([pz.Scalar("a")]), list(marks), list(marks))
    seen = []
    for fitted, held in folds(data, 0.2):
        own, others = np.concatenate(held.t), np.concatenate(fitted.t)
        assert set(own) | set(others) == set(marks.ravel())
        assert len(set(own) & set(others)) <= runs  # the row at which a block begins
        seen += own.tolist()
    assert len(seen) == len(set(seen)) == marks.size


def test_a_budget_is_kept_and_the_best_so_far_returned():
    random = np.random.default_rng(0)
    u = np.repeat(random.uniform(-2, 2, 300), 4)
    y = np.tanh(lfilter([0, 0.3], [1, -0.7], u)) + 0.01 * random.standard_normal(1200)
    data = pz.Trajectories(
        pz.System([pz.Scalar("y")], [pz.Input("u")]), [np.arange(1200)], [y], [u]
    )
    with warnings.catch_warnings(action="ignore"):
        model = pz.fit("auto", data, seconds=2)
    assert "budget" in [note["kind"] for note in model.facts["notes"]]
    assert pz.evaluate(model, data).rmse["y"] < 0.2


@pytest.mark.parametrize("family", ["auto", "linear", "node"])
def test_a_budget_too_short_for_anything_says_so(family):
    with pytest.raises(pz.PhyszooError, match="too short to fit anything"):
        pz.fit(family, DATA, seconds=0.001)
    with pytest.raises(pz.PhyszooError, match="positive number"):
        pz.fit(family, DATA, seconds=0)


def test_a_chaotic_map_is_not_taken_for_noise():
    x = [0.41]
    while len(x) < 260:
        x.append(1 - 1.9 * x[-1] ** 2)
    t, x = np.arange(250.0), np.array(x)[:, None]
    model = pz.fit("auto", pz.Trajectories(pz.System([pz.Scalar("x")]), [t], [x[:250]]))
    assert model.predict(t[:6], x[254:255]) == pytest.approx(x[254:], abs=1e-3)


def test_white_innovations_on_a_short_log_do_not_end_the_search():
    system = pz.System([pz.Position("s"), pz.Velocity("v", of="s")], [pz.Input("u")])
    given = {"equations": {"v": "-s - 2*s**3 - 0.3*tanh(5*v) + u"}, "step": 0.08}
    given |= {"ranges": {"s": (-1, 1), "u": (-2, 2)}, "noise": {"s": 0.01, "v": 0.02}}
    data = pz.Trajectories(system, *simulated(system, runs=1, rows=120, seed=1, **given))
    with warnings.catch_warnings(action="ignore"):
        assert pz.fit("lnn", data).facts["complete"]
        assert "sindy" in [
            row["model"] for row in pz.fit("auto", data, seconds=15).facts["ranking"]
        ]
