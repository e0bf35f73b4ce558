import warnings

import numpy as np
from robots import BALL, URDF, logged, simulated, write_bag

import physzoo as pz
from physzoo.cli import main
from physzoo.models.table import build


def test_from_a_urdf_and_a_bag_to_the_calibrated_file(tmp_path, capsys):
    (tmp_path / "swing.urdf").write_text(URDF.format(mass=1, shape=BALL))
    true = URDF.format(mass=1.5, shape=BALL)
    true = build("mujoco", pz.read_system(true), mjcf=true).to_mjcf()
    t, x, u = logged(true, runs=1, rows=400)[0]
    states = (["pivot"], t, {"position": x[:, :1], "velocity": x[:, 1:]})
    write_bag(
        tmp_path / "run.bag",
        {"/joint_states": states, "/cmd": (["pivot"], t[::4], {"effort": u[::4]})},
    )
    words = ["fit", str(tmp_path / "run.bag"), "--urdf", str(tmp_path / "swing.urdf")]
    assert main([*words, "--out", str(tmp_path / "model"), "--quiet"]) == 0
    assert "calibrated.xml" in capsys.readouterr().out
    written = (tmp_path / "model/calibrated.xml").read_text()
    assert np.abs(simulated(written, x[0], u[:100], 5) - x[:101]).max() < 0.05
    assert "rod.mass" in (tmp_path / "model/report.html").read_text()
    assert main(["evaluate", str(tmp_path / "model"), str(tmp_path / "run.bag")]) == 0
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "c")]) != 0
    assert "mujoco" in capsys.readouterr().err


def test_an_agent_learns_in_a_calibrated_description(tmp_path):
    rough = """<mujoco><option timestep="0.05" gravity="0 0 -10"/><worldbody><body>
    <joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 1" size="0.01" mass="1.7"/>
    </body></worldbody></mujoco>"""
    settings = {"steps": 200, "updates": 2, "eval_episodes": 0, "out": tmp_path}
    with warnings.catch_warnings(action="ignore"):
        agent = pz.train("Pendulum-v1", model="mujoco", options={"mjcf": rough}, **settings)
    after = pz.load_agent(tmp_path).model.predict([0, 0.05], [[1.0, 0.0]], [[1.0], [1.0]])[1]
    assert abs(after[1] - 0.05 * (15 * np.sin(1.0) + 3)) < 0.01
    assert agent.model.family == "mujoco"
