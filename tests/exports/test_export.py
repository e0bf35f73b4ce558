import ctypes
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from rigs import CARTPOLE, PENDULUM, cartpole, simulate

import physzoo as pz
import zoo
from physzoo.cli import main
from physzoo.constraints import Equality, Plane, Sphere
from physzoo.envs.observations import Reader
from physzoo.exports.export import FORMATS
from physzoo.rl.agent import Agent
from physzoo.rl.settings import Settings
from physzoo.runtime import seeded

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
ODD_NAMES = ['pôle "1" */ \\', "ω??/\n%s <b>"]


def built(folder):
    command = ["cc", *STRICT, "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True, timeout=300)
    return ctypes.CDLL(str(folder / "model.so"))


def step(library, x, u, dt):
    x, u = np.array(x, float), np.array(u, float)
    library.physzoo_step(x.ctypes, u.ctypes, ctypes.c_double(dt), x.ctypes)  # in place
    return x


def agent(family="lnn", **settings):
    with seeded(0):
        made = Agent(
            zoo.scrambled(family),
            Reader(PENDULUM, [(0, 1), (2,)]),
            Settings(dt=zoo.DT, action_repeat=2, width=16, **settings),
        )
        with torch.no_grad():
            for parameter in made.actor_critic.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
    return made


@pytest.mark.parametrize(
    "name", [name for name in zoo.NAMES if name not in (*zoo.DOMAINS, "mujoco")]
)
def test_every_low_dimensional_model_runs_in_c(tmp_path, name):
    model = zoo.make(name)
    run = zoo.runs_of(model)[0]
    model.facts["from_rest"] = True  # as C's step starts, with no earlier inputs
    assert pz.export(model, tmp_path, format="c").error < 1e-5
    library = built(tmp_path)
    for dt in (zoo.DT, 12 * zoo.DT):
        expected = model.predict([0, dt], run.x[:1], run.u[:2])[1]
        assert step(library, run.x[0], run.u[0], dt) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "fmu"])
def test_filter_projection_and_policy_run_in_each_target(tmp_path, format):
    cart = zoo.scrambled("lnn", simulate(CARTPOLE, cartpole, rows=40))
    limits = {"v": (-0.1, 0.1)}
    subjects = [
        pz.Projected(pz.Filtered(cart), Plane(["s"], [1.0], 0.3)),
        pz.Projected(zoo.make("mlp"), Sphere(["q"], [0.0], 0.2, "inside")),
        pz.Projected(cart, limits=limits),
        pz.Compensator(cart, 0.02),
        agent(phyfilter=True),
        agent("nss"),
    ]
    for index, subject in enumerate(subjects):
        assert pz.export(subject, tmp_path / str(index), format).error < 1e-5
        if format == "c":
            built(tmp_path / str(index))


def test_a_step_that_the_model_cannot_take_gives_nan(tmp_path):
    pz.export(zoo.make("mlp"), tmp_path)
    library = built(tmp_path)
    assert step(library, [1, 2], [0], 0).tolist() == [1, 2]
    for dt in (-zoo.DT, np.nan, np.inf, 1e9, zoo.DT / 2):
        assert np.isnan(step(library, [1, 2], [0], dt)).all()


def test_c_needs_nothing_but_math_and_two_models_link(tmp_path):
    for prefix in ("arm", "leg"):
        pz.export(agent(), tmp_path / prefix, prefix=prefix)
    (tmp_path / "main.c").write_text(
        '#include "arm/model.h"\n#include "leg/model.h"\n'
        "int main(void) { static double memory[ARM_MEMORY], seen[LEG_OBSERVATION] = {1}, a, b;\n"
        "arm_act(memory, seen, &a, memory); leg_act(memory, seen, &b, memory); return a != b; }\n"
    )
    command = ["cc", *STRICT, "main.c", "arm/model.c", "leg/model.c", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    subprocess.run([tmp_path / "a.out"], check=True, timeout=60)
    text = (tmp_path / "arm" / "model.c").read_text()
    assert text.count("#include") == 1 and "<math.h>" in text and "alloc" not in text


def test_odd_names_stay_text_in_c(tmp_path):
    system = pz.System([pz.Scalar(name, unit="°C\\") for name in ODD_NAMES])
    run = zoo.runs()[0]
    pz.export(zoo.scrambled("node", pz.Trajectories(system, [run.t], [run.x])), tmp_path)
    library = built(tmp_path)
    names, units = (
        (ctypes.c_char_p * 3).in_dll(library, f"physzoo_channel_{w}") for w in ("names", "units")
    )
    assert list(names) == [*map(str.encode, ODD_NAMES), None] and units[0].decode() == "°C\\"


def test_onnx_takes_a_batch(tmp_path):
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    model = zoo.make("node")
    (path,), _ = pz.export(model, tmp_path, "onnx", dt=0.3)
    onnx.checker.check_model(path, full_check=True)
    x, u = zoo.sample(model)
    found = runtime.InferenceSession(path).run(None, {"x": x.numpy(), "u": u.numpy()})[0]
    assert found == pytest.approx(model.step(model.initial(x), u, 0.3).x.detach().numpy())


def test_casadi_has_the_derivatives_of_the_model(tmp_path):
    casadi, model = pytest.importorskip("casadi"), zoo.make("lnn")
    pz.export(model, tmp_path, "casadi")
    slopes = casadi.Function.load(str(tmp_path / "model.casadi")).jacobian()([1, 2], 0.5, 0)
    linear = pz.linearise(model, [1, 2], [0.5])
    assert np.hstack([s.full() for s in slopes]) == pytest.approx(np.hstack([linear.A, linear.B]))


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    guarded = agent()
    guarded.settings = replace(guarded.settings, safety=True)
    refused = {
        "fno": zoo.make("fno"),
        "gnn": zoo.make("gnn"),
        "node.*adaptive": zoo.scrambled("node", integrator="dopri5"),
        r"projected\(mlp\).*closed form": pz.Projected(
            zoo.make("mlp"), Equality("q**4 + w**4 - 1")
        ),
        "SafetyFilter": guarded,
        "PhyFilter": pz.PhyFilter(1.0),
    }
    for message, subject in refused.items():
        with pytest.raises(pz.PhyszooError, match=message):
            pz.export(subject, tmp_path)
    for settings in ({"format": "rust"}, {"prefix": "a;b"}, {"dt": -1}, {"dt": zoo.DT / 2}):
        with pytest.raises(pz.PhyszooError):
            pz.export(zoo.make("mlp"), tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_an_export_that_differs_from_the_model_is_not_written(tmp_path):
    class Leaky(pz.Flow):
        family = "leaky"

        def derivative(self, x, u):
            return x.new_tensor(np.sin(x.tolist()))

    class Ageing(pz.Flow):
        family, calls = "ageing", 0

        def derivative(self, x, u):
            self.calls += 1
            return -x * (1 + 0.01 * (self.calls > 200))  # no short run shows it

    for family, message in ((Leaky, "leaky.*out of torch"), (Ageing, "ageing differs")):
        with pytest.raises(pz.PhyszooError, match=message):
            pz.export(family(PENDULUM).double(), tmp_path, dt=0.01)
    assert not list(tmp_path.iterdir())


def test_an_observer_that_diverges_is_not_exported(tmp_path):
    model = zoo.make("nss")
    pz.export(model, tmp_path / "sound")
    with torch.no_grad():
        model.network.output.weight[0] += 0.5
        model.encoder.gain.fill_(-300)
    with pytest.raises(pz.PhyszooError, match="observer of nss diverges"):
        pz.export(model, tmp_path / "unsound")


def test_no_file_of_an_earlier_export_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder, model = tmp_path / "out", zoo.make("mlp")
    for format in ("casadi", "c"):
        pz.export(agent("nss"), "~/out", format)
    (folder / "notes.txt").write_text("mine")
    assert (folder / "act.casadi").exists()
    pz.export(model, folder, "casadi", overwrite=True)
    pz.export(model, folder, "onnx", overwrite=True)
    left = {path.name for path in folder.iterdir()}
    assert left == {"model.casadi", "model.json", "model.onnx", "notes.txt"}


def test_missing_tools_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "casadi", None)
    with pytest.raises(pz.PhyszooError, match=r"\[export\]"):
        pz.export(zoo.make("mlp"), tmp_path, "casadi")
    monkeypatch.setenv("PHYSZOO_CC", str(tmp_path / "none"))
    with pytest.warns(UserWarning, match="not run"):
        assert pz.export(zoo.make("mlp"), tmp_path).error is None


def test_the_command_does_not_overwrite_unasked(tmp_path):
    command = ["export", "cartpole-lnn", "--out", str(tmp_path), "--phyfilter"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    assert "void physzoo_step(const double *x" in (tmp_path / "model.c").read_text()
