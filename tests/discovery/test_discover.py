import bodies
import numpy as np
import pytest
import rigs
import sympy
from scipy.integrate import odeint

import physzoo as pz

pytestmark = pytest.mark.filterwarnings("ignore::physzoo.errors.FitWarning")
PENDULUM = {"w' sin(q)": -9.81, "w' w": -0.2, "w' u": 1}


def constants(found):
    return {f"{t['equation']} {t['term']}": t["value"] for t in found.terms if not t["inner"]}


def scalars(names, field, start, duration=10, rows=300, noise=0.0):
    t = np.linspace(0, duration, rows)
    x = odeint(lambda x, _: field(*x), start, t, rtol=1e-11, atol=1e-12)
    x += noise * x.std(0) * np.random.default_rng(0).standard_normal(x.shape)
    return pz.Trajectories(pz.System([pz.Scalar(name) for name in names]), [t], [x])


def predation(a, b):
    return a - 0.5 * a * b, 0.3 * a * b - 0.8 * b


@pytest.fixture(scope="module")
def swings():
    return rigs.simulate(rigs.PENDULUM, rigs.pendulum, runs=2, noise=0.01)


@pytest.fixture(scope="module")
def found(swings):
    return pz.discover(swings)


def test_finds_a_pendulum_with_intervals_that_hold_the_truth(found):
    assert found.verdict == "found" and found.equations["q"] == sympy.Symbol("w")
    assert constants(found).keys() == PENDULUM.keys()
    for term in found.terms:
        low, high = term["interval"]
        true = PENDULUM[f"w' {term['term']}"]
        assert abs(term["value"] - true) < high - low < 0.1 * abs(true)
        assert term["inclusion"] > 0.95


def test_the_result_predicts_saves_and_is_a_prior(found, swings, tmp_path):
    unseen = rigs.simulate(rigs.PENDULUM, rigs.pendulum, runs=1, seed=5)
    assert rigs.free_run_error(found, unseen) < 0.02
    found.save(tmp_path)
    loaded, (t, x, u) = pz.load(tmp_path), unseen[0]
    assert np.array_equal(loaded.predict(t, x[:1], u), found.predict(t, x[:1], u))
    assert (loaded.equations, str(loaded)) == (found.equations, str(found))
    assert rigs.free_run_error(pz.fit("ude", swings, known=found, width=2), unseen) < 0.05


def test_a_refit_outdates_the_findings(found, swings):
    with pytest.raises(pz.PhyszooError, match="fitted again"):
        _ = pz.fit(found, swings).terms


def test_the_front_falls_to_the_chosen_size(found, tmp_path):
    errors = {point["size"]: point["error"] for point in found.front}
    assert [point["size"] for point in found.front if point["chosen"]] == [3]
    assert errors[0] > errors[1] > errors[3]
    found.plot(tmp_path / "front.svg")
    with pytest.raises(pz.PhyszooError, match="exists"):
        found.plot(tmp_path / "front.svg")


def test_wrapped_angles_alone_on_an_uneven_clock_with_spikes():
    t, x, u = rigs.simulate(rigs.PENDULUM, rigs.pendulum, runs=1, rows=1200, dt=0.01, reach=3)[0]
    random = np.random.default_rng(0)
    rows = np.flatnonzero((np.arange(len(t)) % 10 == 0) | (random.random(len(t)) < 0.45))
    q = x[rows, 0] + 0.01 * random.standard_normal(len(rows))
    q[[100, 333]] += 0.6
    x = np.c_[q % (2 * np.pi), np.nan * q]
    found = pz.discover(pz.Trajectories(rigs.PENDULUM, [t[rows] + 1.7e9], [x], [1000 * u[rows]]))
    assert constants(found) == pytest.approx(PENDULUM | {"w' u": 0.001}, rel=0.03)


def test_units_change_the_constants_and_nothing_else():
    data = scalars("ab", predation, [5, 1], noise=0.01)
    scaled = pz.Trajectories(data.system, [1e3 * data.t[0]], [data.x[0] * [1e5, 1e-4]])
    plain, other = constants(pz.discover(data)), constants(pz.discover(scaled))
    true = {"a' a": 1, "a' a*b": -0.5, "b' a*b": 0.3, "b' b": -0.8}
    assert plain == pytest.approx(true, rel=0.02)
    factors = {"a' a": 1e-3, "a' a*b": 10, "b' a*b": 1e-8, "b' b": 1e-3}
    assert other == pytest.approx({key: plain[key] * factors[key] for key in true}, rel=1e-3)


@pytest.mark.parametrize("text", ["0.3 - 1.4*a/(0.8 + a)", "0.5 - 0.2*exp(0.9*a)"])
def test_the_library_grows_to_shapes_with_inner_constants(text):
    field = sympy.lambdify("a", sympy.sympify(text))
    found = pz.discover(scalars("a", field, [3.0]))
    far = np.linspace(0, 6, 7)
    assert sympy.lambdify("a", found.equations["a"])(far) == pytest.approx(field(far), rel=1e-3)
    assert [term["inner"] for term in found.terms] == [False, False, True]


def test_small_swings_cannot_tell_an_angle_from_its_sine():
    data = scalars("qw", lambda q, w: (w, -9.81 * np.sin(q) - 0.2 * w), [0.05, 0], noise=0.02)
    found = pz.discover(pz.Trajectories(pz.System(rigs.PENDULUM.state), data.t, data.x))
    assert found.verdict == "ambiguous"
    assert "q" in next(term for term in found.terms if term["term"] == "sin(q)")["lookalikes"]
    assert "cannot tell sin(q)" in str(found)


@pytest.mark.parametrize("walks", [False, True])
def test_no_short_equation_explains_noise(walks):
    x = np.random.default_rng(0).standard_normal((300, 1))
    data = pz.Trajectories(
        pz.System([pz.Scalar("a")]), [np.arange(300)], [x.cumsum(0) if walks else x]
    )
    with pytest.warns(UserWarning, match="No short equation"):
        assert pz.discover(data).verdict == "unexplained"


def test_a_missing_input_is_not_passed_off_as_found(swings):
    blind = pz.Trajectories(pz.System(swings.system.state), swings.t, swings.x)
    assert pz.discover(blind).verdict == "approximate"


def test_euler_steps_give_the_simulators_equation():
    x = [0.1]
    for _ in range(200):
        x.append(x[-1] + 0.05 * (x[-1] - 0.25 * x[-1] ** 2))
    found = pz.discover(pz.Trajectories(pz.System([pz.Scalar("a")]), [0.05 * np.arange(201)], [x]))
    assert constants(found) == pytest.approx({"a' a": 1, "a' a**2": -0.25})


def test_terms_can_be_known_added_kept_and_forbidden(swings):
    found = pz.discover(swings, known={"w": "u"}, add="2*w", keep={"w": "q*w"}, forbid=["cos"])
    expected = {"w' sin(q)": -9.81, "w' 2*w": -0.1, "w' q*w": 0}
    assert constants(found) == pytest.approx(expected, abs=0.02)
    assert "sin" not in pz.discover(swings, forbid="sin", max_terms=3).text["w"]


def test_names_survive_as_text(tmp_path):
    names = ["préy <b>`1`</b>", "$w_{'x'}$ & \"y\" + 2"]
    found = pz.discover(scalars(names, predation, [5, 1], rows=150))
    assert found.equations[names[0]].free_symbols == set(map(sympy.Symbol, names))
    assert names[1] in str(found) and r"\$w\_\{'x'\}\$ \&" in found.latex
    found.save(tmp_path)
    assert pz.load(tmp_path).equations == found.equations


def test_a_channel_that_never_changed_is_named():
    found = pz.discover(scalars("ab", lambda a, b: (-a, 0), [2, 3]))
    assert constants(found) == pytest.approx({"a' a": -1}) and "b never changed" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"form": "implicit"}, "Unknown form"),
        ({"form": "lagrangian"}, "2 or 3 joints"),
        ({"max_terms": 0}, "max_terms"),
        ({"add": ["z"]}, "Unknown name"),
        ({"keep": {"q": "w"}}, "declared velocity"),
        ({"add": "u*w", "forbid": "w*u"}, "both"),
        ({"keep": "log(w)"}, "finite"),
        ({"add": "sin"}, "function"),
    ],
)
def test_bad_options_are_named(swings, options, message):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.discover(swings, **options)


def test_too_few_rows_are_refused():
    with pytest.raises(pz.PhyszooError, match="measured in 10 rows"):
        pz.discover(scalars("a", lambda a: -a, [1], rows=10))


def test_a_cart_pole_has_a_short_lagrangian():
    found = pz.discover(rigs.simulate(rigs.CARTPOLE, rigs.cartpole, runs=3, noise=0.01))
    expected = {"L w**2/2": 0.108, "L cos(q)": 1.766, "L v*w*cos(q)": 0.18}
    expected |= {"Q[s] v": -0.5, "Q[s] force": 1}
    assert constants(found) == pytest.approx({k: v / 1.3 for k, v in expected.items()}, rel=0.02)
    assert found.lagrangian.free_symbols == set(sympy.symbols("q v w"))
    unseen = rigs.simulate(rigs.CARTPOLE, rigs.cartpole, rows=50, seed=1)
    assert rigs.free_run_error(found, unseen) < 0.02


def test_the_result_trains_a_policy():
    system = pz.System(
        [pz.Angle("q", cos_sin=(0, 1)), pz.Velocity("w", of="q")], [pz.Input("u", limits=(-2, 2))]
    )
    data = rigs.simulate(system, lambda x, u: np.c_[x[:, 1], 15 * np.sin(x[:, 0]) + 3 * u[:, 0]])
    agent = pz.train("Pendulum-v1", model=pz.discover(data), steps=200, eval_episodes=0)
    # The loop refits the constants to Gymnasium's own steps, which also clip the speed.
    assert float(agent.model.equations["w"].coeff("u")) == pytest.approx(3, rel=0.15)
    assert abs(agent.act(np.array([1.0, 0, 0]))[0]) <= 2


@pytest.mark.parametrize("most", [1, 2, 3])
def test_no_equation_has_more_terms_than_allowed(most):
    def field(a, b):
        return 0.8 - a + 0.6 * b - 0.3 * a * b, 0.2 * a * a - a - 0.2 * b + 0.1

    found = pz.discover(scalars("ab", field, [2, 1], noise=0.002), max_terms=most, keep={"a": "a"})
    assert max(len(law.as_ordered_terms()) for law in found.equations.values()) == most
    assert found.verdict != "found"
    with pytest.raises(pz.PhyszooError, match="keep holds 4 terms"):
        pz.discover(scalars("ab", field, [2, 1]), max_terms=most, keep=["a", "b", "a*b", "1"])


def test_finds_eulers_equations_of_a_tumbling_body():
    data = bodies.flown(bodies.TUMBLER, bodies.tumbler, runs=3, noise=0.005)
    found = pz.discover(bodies.with_flipped_signs(data))
    spin = {term["term"]: term["value"] for term in found.terms if term["equation"] == "w_x'"}
    assert found.verdict == "found" and len(found.terms) == 6
    assert spin == pytest.approx({"a": 1, "w_y*w_z": -0.7}, rel=0.005)
