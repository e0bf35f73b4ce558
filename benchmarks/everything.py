"""Time and peak memory of every public function and command.

    python benchmarks/everything.py --list
    python benchmarks/everything.py "physzoo list" "predict:*" "*:lnn"   # no pattern runs them all

Each case runs on a small input and on one ten times larger, in a process of its own. That process
is forked from one that has done the case "start-up", unless --cold starts it from nothing. It needs
Linux. This file imports nothing heavy, because a child's peak memory starts from its parent's.
"""

import argparse
import fnmatch
import gc
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASED = {
    "mlp": "cartpole-mlp",
    "node": "reactor-node",
    "nss": "duffing-nss",
    "rssm": "cartpole-rssm",
    "ude": "driven-pendulum-ude",
    "hnn": "acrobot-hnn",
    "lnn": "multiarm-double-lnn",
    "phnn": "duffing-phnn",
    "latent-hnn": "line-camera-latent-hnn",
    "diffsim": "dfki-double-pendulum-diffsim",
    "sindy": "pendulum-sindy",
    "linear": "tclab-linear",
    "mujoco": "go2-legs-mujoco",
    "pde": "burgers-pde",
    "fno": "burgers-fno",
    "gnn": "spring-chain-gnn",
    "pinn": "pendulum-pinn",
}
FIELDS = {"pde": "waves()", "fno": "waves()", "gnn": "chain()"}
RIG = "../rotor.csv --run run --angle q --velocity w:q --input u"
TRAINING = "--steps {steps} --out run"

COMMANDS = [
    "--help",
    "list",
    "pull cartpole-lnn --out copy",
    "export cartpole-lnn --out c",
    f"fit {RIG} --quiet",
    f"compare {RIG} --quiet",
    f"discover {RIG}",
    "predict driven-pendulum-ude ../pendulum.csv --out x.csv",
    "evaluate driven-pendulum-ude ../pendulum.csv",
    "control driven-pendulum-ude --cost (q-1)**2 --duration {seconds} --export --out loop",
    "design driven-pendulum-ude --duration {seconds} --limits torque=-2:2 --out input.csv",
    "solve ../decay.toml --quiet",
    "operator ../darcy.npz --inputs a --outputs p --grid 16,16 --extent 1,1 --bounded x,y --quiet",
    f"train pendulum --quiet --eval-episodes 0 {TRAINING}",
    f"sweep pendulum --seeds 0 1 --eval-episodes 1 {TRAINING}",
]
# Statements see `pz`, `np`, the size `n` (1 or 10), and the names of everything_inputs.py.
FUNCTIONS = {
    "start-up": "start_up()",
    "families": "pz.families()",
    "pretrained": "pz.pretrained()",
    "pull": "pz.pull('cartpole-lnn')",
    "datasets": "pz.datasets()",
    "dataset": "pz.dataset('pendulum')",
    "read_logs": "pz.read_logs('../long.csv', ROTOR, run='run')",
    "read_fields": "pz.read_fields('../waves.npz', waves().system)",
    "read_mesh": "pz.read_mesh('../mesh.obj')",
    "read_logs:bag": "pz.read_logs('../bag', ROTOR, columns={'w': 'q_rate', 'u': 'q_effort'})",
    "read_fields:netcdf": "pz.read_fields('../waves.nc', waves().system)",
    "read_video": "pz.read_video('../swing.mp4')",
    "fit:body": "pz.fit('body', drone())",
    "fit:particles": "pz.fit('gnn', particles(runs=2 * n), updates=100)",
    "predict:particles": "crowd(100 * n)",
    "predict:nodes": "long_chain(100 * n)",
    "fit:auto": "pz.fit('auto', rotor())",
    "compare": "pz.compare(rotor())",
    "Ensemble": "pz.fit(pz.Ensemble.of('node', ROTOR, 3), rotor())",
    "discover": "pz.discover(rotor())",
    "distill": "m, d = released('ude'); pz.distill(m, d)",
    "solve_pinn, load_solution": "pz.solve_pinn(**decay()).save('s'); pz.load_solution('s')",
    "fit_operator, load_operator": "pz.fit_operator(*steady()).save('o'); pz.load_operator('o')",
    "PhyFilter": "pz.PhyFilter(10.0).run(np.sin(np.arange(10_000 * n))[:, None], 0.01)",
    "SafetyFilter": "act(pz.SafetyFilter(cart(), 0.05))",
    "Certificate": "pz.Certificate.learn(cart(), 0.05, *safe_and_unsafe())",
    "Compensator": "act(pz.Compensator(cart(), 0.05))",
    "Estimator": "e = pz.Estimator(cart(), 0.05); act(lambda x, u: e([x[0], np.nan], u) and u)",
    "MPC": "c = pz.MPC(cart(), '(s - 0.5)**2'); act(lambda x, _: c(x))",
    "MPC:horizon": "c = pz.MPC(cart(), '(s-1)**2', horizon=40 * n); act(lambda x, _: c(x), 200)",
    "export:mpc": "pz.export(pz.MPC(cart(), '(s - 0.5)**2', horizon=40 * n), 'c')",
    "export:fmu": "pz.export(pz.load('cartpole-lnn'), 'c', 'fmu')",
    "export:onnx": "pz.export('cartpole-lnn', 'c', 'onnx')",
    "Planner": "p = pz.Planner(cart(), '-s**2'); [p.act(np.zeros(2)) for _ in range(20 * n)]",
    "ModelEnv": "play(pz.ModelEnv(cart()))",
    "VectorModelEnv": "play(pz.VectorModelEnv(cart(), 256))",
    "train, load_agent": "pz.train('pendulum', steps=400 * n, out='r'); pz.load_agent('r')",
    "train:pixels": "pz.train('pendulum', observe='pixels', steps=400 * n, eval_episodes=0)",
}
for penalty in ("Energy", "Invariant", "Penetration", "Residual"):
    FUNCTIONS[f"{penalty}Penalty"] = f"pz.fit('node', rotor(), penalties=[penalty('{penalty}')])"

# `m` is the family's released model, and `d` holds one run of it, `(t, x, u)`.
WITH_A_MODEL = {
    "load": "m.save('copy')",
    "predict": "m.predict(t, x[:1], u)",
    "evaluate": "pz.evaluate(m, d)",
    "calibrate": "pz.calibrate(m, d)",
    "band": "pz.band(m, t, x[:1], u)",
    "report": "pz.report(m, d, 'report.html')",
    "linearise": "pz.linearise(m, x[0])",
    "export": "pz.export(m, 'c')",
    "Projected": "pz.Projected(m).predict(t, x[:1], u)",
    "Filtered": "pz.Filtered(m).predict(t, x[: len(t) // 10], u)",
}


def cases():
    """By name, the arguments of the Python process for a size."""

    def command(words):
        return lambda n: ["-m", "physzoo", *shlex.split(words.format(steps=400 * n, seconds=4 * n))]

    def statement(code):
        return lambda n: ["-c", f"from everything_inputs import *\n{code}"]

    found = {f"physzoo {words.split()[0]}": command(words) for words in COMMANDS}
    found["import"] = lambda n: ["-c", "import physzoo"]
    found |= {name: statement(code) for name, code in FUNCTIONS.items()}
    for family in RELEASED:
        known = ", known={'w': '-4*sin(q)'}" * (family == "ude")
        known += ", mjcf=ROTOR_MJCF" * (family == "mujoco")
        data = FIELDS.get(family, "rotor()")
        found[f"fit:{family}"] = statement(f"pz.fit({family!r}, {data}{known})")
        for name, code in WITH_A_MODEL.items():
            if not (name == "export" and family in (*FIELDS, "mujoco")):
                opening = f"m, d = released({family!r}); t, x, u = d[0]"
                found[f"{name}:{family}"] = statement(f"{opening}\n{code}")
    return found


def cold(arguments):
    paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    os.execve(sys.executable, [sys.executable, *arguments], variables)


def warm(arguments):
    """The same work in this process, with start-up behind it."""
    import everything_inputs

    from physzoo import cli

    everything_inputs.n = int(Path.cwd().parent.name)
    if arguments[0] == "-m":
        sys.exit(cli.main(arguments[2:]))
    exec(arguments[1], {})


def measure(start, arguments, folder):
    """Wall seconds, CPU seconds and peak MB; or the last line of a failure."""
    with tempfile.TemporaryDirectory(dir=folder) as work, tempfile.TemporaryFile("w+") as said:

        def child():
            os.chdir(work)
            for stream in (1, 2):
                os.dup2(said.fileno(), stream)
            start(arguments)

        began = time.perf_counter()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        if status:
            said.seek(0)
            return f"failed: {[status, *said.read().splitlines()][-1]}"
    return wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, with * and ?")
    parser.add_argument("--list", action="store_true", help="print the names, and run nothing")
    parser.add_argument("--cold", action="store_true", help="pay for start-up in every case")
    parser.add_argument("--sizes", nargs="+", type=int, choices=(1, 10), default=(1, 10))
    parser.add_argument("--inputs", type=Path, help="a folder that keeps them for the next run")
    options = parser.parse_args()
    chosen = {
        name: case
        for name, case in cases().items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns)
    }
    if not chosen:
        parser.error("no case has such a name; see --list")
    if options.list:
        return print(*chosen, sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = (options.inputs or Path(scratch, "inputs")).resolve()
        if not inputs.exists():
            subprocess.run([sys.executable, HERE / "everything_inputs.py", inputs], check=True)
        if not options.cold:
            import_module("everything_inputs").start_up()
            gc.freeze()
        print("| case |", *(f"x{n}: wall s | CPU s | peak MB |" for n in options.sizes))
        print("|---" * (1 + 3 * len(options.sizes)) + "|", flush=True)
        failed = False
        for name, case in chosen.items():
            results = [
                measure(cold if options.cold else warm, case(n), inputs / str(n))
                for n in options.sizes
            ]
            failed |= any(isinstance(result, str) for result in results)
            cells = [
                f"{r} | | " if isinstance(r, str) else "{:.2f} | {:.2f} | {:.0f}".format(*r)
                for r in results
            ]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
