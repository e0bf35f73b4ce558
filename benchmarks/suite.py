"""The control suite, with one setting: `pz.train(env, steps=...)`, and a learned reward.

python benchmarks/suite.py                                  every group, seeds 2 and 3
python benchmarks/suite.py plain --tasks walker cheetah --seeds 100 --runs try --curves try

Each run has a process and one core. Its folder under --runs holds the agent; a finished run is
kept, and one that was stopped goes on. A return is the last policy's mean over 10 episodes. CPU
seconds count from the start of the process, without evaluation. Curves go to --curves, with
summary.csv. `drawing` and the hardware tasks come from tasks.py in the folder above $PHYSZOO_DATA.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

HERE = Path(__file__).resolve().parent
EPISODES = 10
CONTROL = [
    f"dmc:{name}"
    for name in (
        *("acrobot-swingup", "ball_in_cup-catch", "cartpole-swingup_sparse", "cheetah-run"),
        *("finger-spin", "hopper-stand", "pendulum-swingup", "quadruped-walk", "reacher-hard"),
        "walker-walk",
    )
]
POLES = ["reacher", "pendulum", "cartpole", "cart2pole", "acrobot", "cart3pole", "acro3bot"]
COMPARED = [
    f"dmc:{name}"
    for name in ("acrobot-swingup", "cartpole-swingup_sparse", "cheetah-run", "pendulum-swingup")
]
SEEN = {"dmc:cartpole-swingup": 20_000, "dmc:pendulum-swingup": 20_000, "dmc:reacher-easy": 25_000}
GROUPS = {  # the steps of each task
    "plain": dict.fromkeys(CONTROL, 25_000),
    "drawn": dict.fromkeys(CONTROL, 10_000),
    "gym": {"InvertedDoublePendulum-v5": 5000, "MountainCarContinuous-v0": 5000}
    | {"Hopper-v5": 25_000, "HalfCheetah-v5": 25_000},
    "hardware": {"EncoderPendulum": 3000, "Quadrotor": 5000, "TwoTanks": 3000},
    "poles": dict.fromkeys(POLES, 25_000),
    "short": {"dmc:cartpole-swingup": 5000},
    "mlp": dict.fromkeys(COMPARED, 25_000),
    "sac": dict.fromkeys(COMPARED, 25_000),  # and for as long as "plain" took
    "pixels": SEEN,
    # `rssm`, for as long as "pixels" took: on the same camera, and on the pictures' own components.
    "camera-rssm": SEEN,
    "picture-rssm": SEEN,
}
TIMED = {"sac": "plain", "camera-rssm": "pixels", "picture-rssm": "pixels"}
CURVE = ("steps", "mean_reward", "model_error_1", "model_error_8", "reward_error")
CURVE += ("imagined_return", "real_return", "learning_seconds")
# The best of three settings, on cheetah-run and cartpole-swingup_sparse with seed 100.
SAC = ["--repeat", "8", "--width", "64", "--rate", "0.003", "--discount", "0.95"]


def shared_tasks():
    sys.path.append(str(Path(os.environ["PHYSZOO_DATA"]).parent))
    os.environ.setdefault("MUJOCO_GL", "disable")
    import tasks

    return tasks


def train(group, task, seed, folder, allowed=None):
    import physzoo as pz
    from physzoo.envs.plant import Plant
    from physzoo.rl.episodes import evaluate

    def env():
        return getattr(shared_tasks(), task)() if group == "hardware" else source

    source, settings = task, {"model": "mlp"} if group == "mlp" else {}
    if group == "pixels":
        settings = {"observe": "pixels"}
    if group.endswith("rssm"):
        from pictures import Components, Timed

        source, settings = Timed(task, allowed), {"model": "rssm"}
        source = Components(source, seed) if group == "picture-rssm" else source
    if group == "drawn":
        drawing = shared_tasks().drawing(task.removeprefix("dmc:").split("-")[0], seed)
        settings = {"model": "mujoco", "options": {"mjcf": drawing}}
    settings |= {"steps": GROUPS[group][task], "seed": seed, "eval_episodes": 0}
    run, earlier = Path(folder) / "run", 0.0
    if (run / "metrics.csv").exists():
        with (run / "metrics.csv").open() as file:
            earlier = sum(float(row["learning_seconds"]) for row in csv.DictReader(file))
    try:
        agent = pz.train(env(), out=run, resume=(run / "settings.json").exists(), **settings)
    except TimeoutError:
        agent = pz.load_agent(run)
    if allowed:
        source.set_wrapper_attr("allowed", float("inf"))
    seconds, usage = earlier + time.process_time(), resource.getrusage(resource.RUSAGE_SELF)
    if group == "hardware":  # on the 20 starts that the tasks' references have
        options = {"reset": agent.reset, "repeat": agent.action_repeat}
        earned = shared_tasks().mean_return(env(), agent.act, **options)
    else:
        # A random start or target moves a return by hundreds.
        count = 30 if GROUPS[group] is SEEN and "cartpole" not in task else EPISODES
        plant = Plant(env(), picture=agent.settings.rendered)
        earned = mean(float(e.rewards.sum()) for e in evaluate(plant, agent, count))
    return {
        "steps": agent.history[-1]["steps"],
        "return": round(float(earned), 2),
        "cpu_seconds": round(seconds),
        "peak_mb": usage.ru_maxrss // 1024,
        "model": agent.model.facts.get("contender"),
        "gradient": agent.settings.gradient,
        "route": agent.settings.route,
        "curve": [{key: row.get(key) for key in CURVE} for row in agent.history],
    }


def sac(task, seed, seconds):
    """One run gives both the return at equal steps and that at equal time."""
    command = [sys.executable, HERE / "sac.py", task, "--seed", str(seed), *SAC]
    steps = GROUPS["sac"][task]
    command += ["--steps", str(100 * steps), "--every", str(steps), "--least", str(steps)]
    result = output([*command, "--seconds", str(seconds), "--episodes", str(EPISODES)])
    result["curve"] = [dict(zip(("steps", "return", "cpu_seconds"), p)) for p in result["curve"]]
    return result | {"return_at_equal_steps": result["curve"][0]["return"]}


def output(command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def result_of(runs, group, task, seed):
    folder = runs / group / f"{task.removeprefix('dmc:')}-{seed}"
    if not (saved := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        allowed = group in TIMED and result_of(runs, TIMED[group], task, seed)["cpu_seconds"]
        if group == "sac":
            result = sac(task, seed, allowed)
        else:
            job = json.dumps([group, task, seed, str(folder), allowed])
            result = output([sys.executable, __file__, "--job", job])
        named = {"group": group, "task": task, "seed": seed}
        saved.with_suffix(".new").write_text(json.dumps(named | result))
        saved.with_suffix(".new").replace(saved)
    return json.loads(saved.read_text())


def write_table(path, rows, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        table.writeheader()
        table.writerows(
            {key: f"{v:.5g}" if isinstance(v, float) else v for key, v in row.items()}
            for row in rows
        )


def summarise(runs, curves):
    """Of every finished run, whichever call made it, and the other rows of the last summary."""
    results, summary = [], curves / "summary.csv"
    if summary.exists():
        results = list(csv.DictReader(summary.read_text().splitlines()))
    for path in sorted(runs.glob("*/*/result.json")):
        results.append(result := json.loads(path.read_text()))
        name = f"{path.parent.parent.name}/{path.parent.name}.csv"
        write_table(curves / name, result["curve"], list(result["curve"][0]))
    columns = ["group", "task", "seed", "steps", "return", "return_at_equal_steps", "cpu_seconds"]
    latest = {(result["group"], result["task"], int(result["seed"])): result for result in results}
    results = [latest[key] for key in sorted(latest)]
    write_table(summary, results, [*columns, "peak_mb", "model", "gradient", "route"])
    for group in ("plain", "drawn"):
        returns = [float(result["return"]) for result in results if result["group"] == group]
        if returns:
            print(f"{group}: mean {mean(returns):.0f} over {len(returns)} runs")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--tasks", nargs="+", default=[""], help="parts of the tasks' names")
    parser.add_argument("--seeds", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--runs", type=Path, default=HERE.parent / "runs" / "suite")
    parser.add_argument("--curves", type=Path, default=HERE / "curves")
    parser.add_argument("--workers", type=int, default=1, help="runs at a time")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(train(*json.loads(options.job))))
        return
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    def run(job):
        try:
            result = result_of(options.runs, *job)
        except subprocess.CalledProcessError:
            print(*job, "failed", flush=True)
            return False
        print(*job, result["return"], f"{result['cpu_seconds']:.0f} s", flush=True)
        return True

    jobs = [
        (group, task, seed)
        for seed in options.seeds
        for group in options.groups or GROUPS
        for task in GROUPS[group]
        if any(part in task for part in options.tasks)
    ]
    with ThreadPoolExecutor(options.workers) as pool:
        # A peer is given the time of a run that must have ended.
        done = [*pool.map(run, [job for job in jobs if job[0] not in TIMED])]
        done += pool.map(run, [job for job in jobs if job[0] in TIMED])
    summarise(options.runs, options.curves)
    sys.exit(not all(done))


if __name__ == "__main__":
    main()
