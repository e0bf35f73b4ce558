import json

import pytest
from PIL import Image

import physzoo as pz
from physzoo.cli import main

SMALL = "--steps 200 --action-repeat 8 --eval-episodes 1 --set updates=2 --quiet"


def run(command):
    return main(command.split())


def test_a_run_leaves_a_curve_and_an_animation_and_can_be_evaluated_and_extended(tmp_path, capsys):
    assert run(f"train pendulum --out {tmp_path} {SMALL}") == 0
    reported = capsys.readouterr().out
    assert Image.open(tmp_path / "curve.png").size == (480, 360)
    assert Image.open(tmp_path / "policy.gif").n_frames > 10
    assert run(f"evaluate {tmp_path} --episodes 1 --json") == 0
    assert f"return {json.loads(capsys.readouterr().out)['mean_return']:.1f}" in reported
    assert run(f"train --resume --out {tmp_path} --steps 240 --eval-episodes 0 --quiet") == 0
    assert capsys.readouterr().out.startswith("240 steps")


def test_a_controller_comes_from_logs_alone(tmp_path, capsys):
    rows, level = ["t,level,pump"], 0.0
    for row in range(200):
        pump = (row * 7 // 5) % 3 - 1
        rows.append(f"{row / 10},{level},{pump}")
        level += (pump - level) / 10
    (tmp_path / "tank.csv").write_text("\n".join(rows))
    system = "--scalar level --input pump --reward=-(level-0.1)**2 --set updates=2 --quiet"
    assert run(f"train --logs {tmp_path / 'tank.csv'} --out {tmp_path / 'run'} {system}") == 0
    assert capsys.readouterr().out.startswith("0 steps")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("pendulum --model lnm", "Unknown family 'lnm'"),
        ("FrozenLake-v1", "must be numbers"),
        ("pendulum --scalar a", "an observation holds 2"),
        ("pendulum --set out=x", "Unknown setting 'out'"),
        ("--resume", "no run to resume"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(arguments, cause, tmp_path, capsys):
    assert run(f"train {arguments} --out {tmp_path / 'run'}") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "run").exists()


def test_a_policy_learns_above_an_mpc_that_a_file_describes(tmp_path, capsys):
    assert run(f"train Pendulum-v1 --model lnn --out {tmp_path / 'lower'} {SMALL}") == 0
    lines = ['env = "Pendulum-v1"', 'model = "lower"', 'cost = "1 - cos(x0 - goal) + 0.05*x2**2"']
    (task := tmp_path / "task.toml").write_text("\n".join(lines))
    upper = f"train {task} --model mlp --steps 100 --eval-episodes 1 --out {tmp_path / 'upper'}"
    assert run(upper) == 1 and "needs goals" in capsys.readouterr().err
    task.write_text("\n".join([*lines, "goals = {goal = [-3, 3]}", "calls = 2", "horizon = 4"]))
    assert run(f"{upper} --set updates=2 --quiet") == 0
    reported, agent = capsys.readouterr().out, pz.load_agent(tmp_path / "upper")
    assert agent.bounds.tolist() == [[-3], [3]] and agent.dt == pytest.approx(0.1)
    assert run(f"evaluate {tmp_path / 'upper'} --env {task} --episodes 1 --json") == 0
    assert f"return {json.loads(capsys.readouterr().out)['mean_return']:.1f}" in reported
    assert run(f"train {task} --resume --out {tmp_path / 'upper'} --steps 120 --quiet") == 0
    assert capsys.readouterr().out.startswith("120 steps")
