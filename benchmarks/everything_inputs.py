"""The inputs of everything.py. Run as a script, it writes them into a folder for each size.

A case runs in a folder inside that of its size, and reads them from there. No default of physzoo
was tuned on the rotor: an unbalanced wheel with cogging and quadratic drag, under 0.5% noise.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from everything import RELEASED

import physzoo as pz

n = 10 if Path.cwd().parent.name == "10" else 1
ROTOR = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("u", limits=(-2, 2))])
ROTOR_MJCF = """<mujoco><worldbody><body><joint name="q" axis="0 1 0" damping="0.1"/>
<geom size="0.1" pos="0 0 -1.5" mass="0.4"/></body></worldbody>
<actuator><motor name="u" joint="q"/></actuator></mujoco>"""
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # for its simulated systems


def start_up():
    """What nearly every case begins with: torch, pandas, SciPy, and the kernels' interpreter."""
    pz.fit, pz.read_logs  # noqa: B018
    with warnings.catch_warnings(action="ignore"):
        past = [[0, np.nan]] * 10
        pz.load(RELEASED["ude"]).predict(0.01 * np.arange(100), past, np.zeros(100))


def stored(name, system):
    with np.load(f"../{name}.npz") as arrays:
        return pz.Trajectories(system, *(list(arrays[part]) for part in "txu"))


def rotor():
    return stored("rotor", ROTOR)


def waves():
    return stored("field", pz.System([pz.Scalar("a")], domain=pz.Grid((64,), (1.0,))))


def chain():
    from physzoo.data.simulated_graphs import chain_system

    return stored("chain", chain_system(6))


def drone():
    import bodies

    return bodies.flown(bodies.DRONE, bodies.drone, runs=5 * n, noise=0.002)


def particles(runs):
    from unknown_fields import discs

    return discs(runs, rows=21)


def crowd(count):
    """A hundred steps of so many particles, as dense as those of the fit."""
    model = pz.fit("gnn", particles(2), updates=1).on(pz.Particles(count))
    x = np.random.default_rng(0).uniform(0, 1, (1, count, 4)) * [count**0.5, count**0.5, 0, 0]
    model.predict(model.facts["step"] * np.arange(100), x)


def long_chain(masses):
    from physzoo.data.simulated_graphs import chain_system

    model = pz.load(RELEASED["gnn"]).on(chain_system(masses).domain)
    x = np.zeros((1, *model.system.sites, 2))
    model.predict(model.facts["step"] * np.arange(100), x, np.ones(100))


def released(family):
    model = pz.load(RELEASED[family])
    return model, stored(family, model.system)


def decay():
    t = np.linspace(0, 1, 100 * n)
    problem = {"equations": "y_t = -k*y", "over": {"t": (0, 1)}, "conditions": {"t=0": "y = 1"}}
    return problem | {"unknown": {"k": 1}, "measurements": {"t": t, "y": np.exp(-2 * t)}}


def steady():
    from physzoo.data.simulated_fields import darcy

    return darcy(samples=32 * n, points=16)


def penalty(kind):
    given = {"Invariant": "w**2/2 - 4*cos(q)", "Residual": {"w": "u - 4*sin(q)"}}
    given |= {"Energy": given["Invariant"], "Penetration": "10 - w"}
    return getattr(pz, f"{kind}Penalty")(given[kind])


def cart():
    """A mass on a rail, whose equation is known."""
    state = [pz.Position("s", limits=(-1, 1)), pz.Velocity("v", of="s")]
    system, t = pz.System(state, ROTOR.inputs), 0.05 * np.arange(25)
    data = pz.Trajectories(system, [t], [np.c_[t**2 / 2, t]], [np.ones((25, 1))])
    return pz.fit("ude", data, known={"v": "u"}, learned=[], holdout=0)


def safe_and_unsafe():
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (500 * n, 2))
    return x[abs(x).max(1) < 0.5], x[abs(x[:, 0]) > 1]


def act(guard, calls=None):
    x = np.zeros(2)
    for _ in range(calls or 200 * n):
        (u,) = guard(x, [2.0])
        x = x + 0.05 * np.array([x[1] + 0.025 * u, u])


def play(env):
    env.reset(seed=0)
    for _ in range(200 * n):
        *_, ended, cut, _ = env.step(env.action_space.sample())
        if np.ndim(ended) == 0 and (ended or cut):
            env.reset()


def _rotor(runs, rows):
    from physzoo.data.simulated_graphs import runge_kutta

    random = np.random.default_rng(7)
    u = random.uniform(-2, 2, (rows // 10, runs)).repeat(10, 0)
    x = [random.uniform(-2, 2, (2, runs))]
    for held in u[:-1]:

        def rate(x, held=held):
            q, w = x
            return np.stack([w, held - 4 * np.sin(q) - 0.6 * np.sin(2 * q) - 0.15 * w * abs(w)])

        x.append(runge_kutta(rate, x[-1], 0.025, 1))
    x = np.transpose(x, (2, 0, 1))
    x += 0.005 * x.std((0, 1)) * random.standard_normal(x.shape)
    return [0.025 * np.arange(rows)] * runs, x, u.T[..., None]


def _own_run(name, n):
    """The model's free run from the start of its stored one, with no input once that has ended."""
    import safetensors.numpy

    model = pz.load(name)
    replay = safetensors.numpy.load_file(pz.pull(name) / "replay.safetensors")
    rows = n * (1000 if model.system.domain is None else 50)
    t, u = model.facts["step"] * np.arange(rows), np.pad(replay["u"], [(0, rows), (0, 0)])[:rows]
    return model.system, t, model.predict(t, replay["x"][:1], u), u


def _write(folder, n):
    import cameras
    import pandas as pd
    import xarray
    from robots import write_bag

    from physzoo.data.simulated_graphs import spring_chain

    def keep(name, t, x, u):
        np.savez(folder / name, t=t, x=x, u=u)

    folder.mkdir(parents=True)
    keep("rotor", *(runs := _rotor(4, 250 * n)))
    for name, (t, x, u) in {"rotor": runs, "long": _rotor(100, 250 * n)}.items():
        columns = np.c_[
            np.arange(len(t)).repeat(len(t[0])), np.ravel(t), np.vstack(x), np.vstack(u)
        ]
        table = pd.DataFrame(columns, columns=["run", "t", "q", "w", "u"])
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.7g")

    t, k = 0.01 * np.arange(20)[:, None], 2 * np.pi * np.arange(1, 6)[:, None, None]
    phases = np.random.default_rng(0).uniform(0, 7, (4 * n, 5, 1, 1))
    a = (np.exp(-0.01 * k**2 * t) * np.sin(k * (np.arange(64) / 64 - 0.7 * t) + phases)).sum(1)
    keep("field", [t[:, 0]] * len(a), a[..., None], np.zeros((len(a), 20, 0)))
    np.savez(folder / "waves", t=t[:, 0], a=a)
    xarray.Dataset({"a": (("run", "t", "x"), a)}, {"t": t[:, 0]}).to_netcdf(folder / "waves.nc")
    t, x, u = (part[0] for part in _rotor(1, 2500 * n))
    joint = {"position": x[:, :1], "velocity": x[:, 1:], "effort": u}
    write_bag(folder / "bag", {"/state": (["q"], t, joint)})
    swing = np.cos(np.arange(150 * n) / 8) * np.exp(-np.arange(150 * n) / (300 * n))
    cameras.write_clip(folder / "swing.mp4", [cameras.pendulum(q, 192) for q in swing])
    np.savez(folder / "darcy", **dict(zip("ap", steady())))
    pd.DataFrame(decay()["measurements"]).to_csv(folder / "decay.csv", index=False)
    problem = 'equations = "y_t = -k*y"\nover.t = [0, 1]\nconditions."t=0" = "y = 1"\nunknown.k = 1'
    (folder / "decay.toml").write_text(f'{problem}\nmeasurements = "decay.csv"')
    masses = spring_chain(masses=6, runs=3 * n, rows=41, seed=7)
    keep("chain", masses.t, masses.x, masses.u)
    nodes = [f"v {i // 2} {i % 2} 0" for i in range(1000 * n)]
    faces = [f"f {i} {i + 1} {i + 2}" for i in range(1, 1000 * n - 1)]
    (folder / "mesh.obj").write_text("\n".join([*nodes, *faces]))

    for family in RELEASED:
        _, t, x, u = _own_run(RELEASED[family], n)
        keep(family, [t], [x], [u])
    system, t, x, u = _own_run(RELEASED["ude"], n)
    table = pd.DataFrame(np.c_[t, x, u], columns=["t", *system.names, *system.input_names])
    table.to_csv(folder / "pendulum.csv", index=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for size in (1, 10):
        _write(Path(sys.argv[1], str(size)), size)
