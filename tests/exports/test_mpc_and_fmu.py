"""An MPC as C in a program of its own, and a model as an FMU in FMPy."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from controlled_plants import CartPole

import physzoo as pz
from physzoo.cli import main

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

COST = "(cart - goal)**2 + 10*pole1**2 + 0.3*cart_rate**2 + 0.1*pole1_rate**2 + 0.1*cart_drive**2"
PROGRAM = """
#include <math.h>
#include <stdio.h>
#include "model.h"
int main(void) {
    static double memory[RIG_MEMORY], values[RIG_STAGES * RIG_PARAMETERS];
    double x[] = {0, 0.3, 0, 0}, u[RIG_INPUTS];
    for (int k = 0; k < 200; ++k) {
        double row[] = {x[0], k % 7 == 3 ? NAN : x[1], NAN, NAN};
        rig_mpc_set(values, 0, k == 150 ? NAN : -1);
        int status = rig_mpc(memory, row, k < 60 ? 0 : values, u);
        printf("%.17g %.17g %.17g %d\\n", row[0], row[1], u[0], status == RIG_FAILED);
        rig_step(x, u, RIG_DT, x);
    }
    return 0;
}
"""


def test_a_c_program_closes_the_loop_as_python_does(tmp_path):
    mpc = pz.MPC(
        pz.load("cartpole-lnn"),
        COST,
        dt=0.02,
        horizon=20,
        parameters={"goal": 0.5},
        constraints=["cart + 0.8"],
    )
    first = mpc(CartPole.start)
    assert pz.export(mpc, tmp_path, prefix="rig").error < 1e-6
    assert mpc.plan.u[0] == pytest.approx(first)
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "main.c", "model.c", "-lm"], cwd=tmp_path, check=True)
    assert "alloc" not in (tmp_path / "model.c").read_text()
    rows = np.loadtxt(subprocess.check_output([tmp_path / "a.out"], text=True).splitlines())
    mpc.reset()
    for k, (cart, pole, action, _) in enumerate(rows[:150]):
        u = mpc([cart, pole, np.nan, np.nan], goal=0.5 if k < 60 else -1)
        assert u[0] == pytest.approx(action, abs=1e-3)
    assert np.flatnonzero(rows[:, 3]).tolist() == [150] and rows[150, 2] == rows[149, 2]
    assert -0.801 < rows[-1, 0] < -0.7
    with pytest.raises(pz.PhyszooError, match='format="c"'):
        pz.export(mpc, tmp_path, "onnx")


@pytest.mark.parametrize("name", ["driven-pendulum-node", "duffing-nss"])
def test_fmpy_simulates_the_unit_as_the_model_runs(name, tmp_path):
    fmpy = pytest.importorskip("fmpy")
    from fmpy.validation import validate_fmu

    model = pz.load(name)
    [path], error = pz.export(model, tmp_path, "fmu")
    assert error < 1e-6 and validate_fmu(str(path)) == []
    names, step, start = model.system.names, model.facts["step"], model.scales.spread.numpy() / 2
    values = {f"{n}.start": x for n, x in zip(names, start)} | {model.system.input_names[0]: 0.3}
    result = fmpy.simulate_fmu(
        str(path), stop_time=20 * step, output_interval=step, start_values=values
    )
    env = pz.ModelEnv(model, start=start)
    rows = [env.reset()[0], *(env.step(np.array([0.3]))[0] for _ in range(20))]
    assert pytest.approx(np.array(rows), abs=1e-5) == np.array([result[n][:21] for n in names]).T


def test_a_unit_holds_a_model_and_no_controller(tmp_path):
    with pytest.raises(pz.PhyszooError, match="FMU"):
        pz.export(pz.Compensator(pz.load("cartpole-lnn"), 0.02), tmp_path, "fmu")
    assert not any(tmp_path.iterdir())


def test_names_stay_text_in_the_unit(tmp_path):
    fmpy = pytest.importorskip("fmpy")
    name = '<a href="x">&*/'
    system = pz.System([pz.Scalar(name, unit="m")])
    t = np.arange(50) / 10
    model = pz.fit("linear", pz.Trajectories(system, [t], [np.exp(-t)[:, None]]), order=1)
    [path], _ = pz.export(model, tmp_path, "fmu")
    assert fmpy.read_model_description(path).modelVariables[0].name == name


def test_the_command_simulates_plots_and_exports(tmp_path, capsys):
    words = ["control", "cartpole-lnn", "--cost", COST, "--parameter", "goal=0,0.5", "--dt", "0.02"]
    words += [
        "--start",
        "pole1=0.2",
        "--load",
        "cart_drive=0.1",
        "--duration",
        "10",
        "--horizon",
        "20",
    ]
    words += ["--export", "--out", str(tmp_path), "--json"]
    assert main(words) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["last"]["cart"] == pytest.approx(0.5, abs=0.01) and result["statuses"] == {
        "solved": 500
    }
    assert {path.name for path in tmp_path.iterdir()} == {
        "loop.csv",
        "loop.svg",
        "model.c",
        "model.h",
    }
    assert main(words) == 1 and "exists" in capsys.readouterr().err
    assert main([*words, "--overwrite", "--constraint", "carts"]) == 1
    assert "carts" in capsys.readouterr().err
