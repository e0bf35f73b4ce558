"""What holds for every family and wrapper."""

import ast
import copy
import inspect
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from rigs import PENDULUM, free_run_error, pendulum, simulate

import physzoo as pz
import zoo
from physzoo.compile.kernel import Kernel, trainable
from physzoo.data.windows import Windows
from physzoo.dynamics.stepper import Stepper
from physzoo.models.table import FAMILIES, build, resolve
from zoo import DT, sample

shared = cache(zoo.make)
SOURCE = Path(pz.__file__).parent


@pytest.fixture(params=zoo.NAMES)
def model(request):
    return shared(request.param)


def close(a, b, model):
    tolerance = 1e-9 if model.scales.center.dtype == torch.float64 else 1e-4
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)


def test_shapes(model):
    x, u = sample(model)
    start = model.initial(x)
    moved = model.step(start, u, DT)
    for state in (start, moved, model.observe(moved, x)):
        assert state.x.shape == x.shape and state.hidden.shape == start.hidden.shape
        assert state.flat().dtype == x.dtype and state.flat().isfinite().all()
        assert model.features(state).shape == (3, model.features(start).shape[1])
    assert start.hidden.ndim == 2 and not torch.equal(moved.x, x)


def test_a_measurement_is_taken_in_and_a_missing_one_changes_nothing(model):
    (x, u), (later, _) = sample(model), sample(model, row=6)
    state = model.step(model.initial(x), u, DT)
    close(model.geometry.difference(model.observe(state, later).x, later), 0 * later, model)
    close(model.observe(state, torch.nan * later).flat(), state.flat(), model)


def test_gradients_match_finite_differences(model):
    model = copy.deepcopy(model)
    x, u = (part.clone().requires_grad_() for part in sample(model))
    sources = [x, u, *trainable(model)]
    h, tolerance = (1e-6, 1e-5) if x.dtype == torch.float64 else (3e-3, 3e-2)
    tolerance = 1e-3 if model.cost else tolerance  # its own derivatives are differences
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(x.shape, generator=generator, dtype=x.dtype)

    def outcome():
        return (weights * model.step(model.step(model.initial(x), u, DT), u, DT).x).sum()

    gradients = torch.autograd.grad(outcome(), sources, materialize_grads=True, allow_unused=True)
    for group in (slice(0, 1), slice(1, 2), slice(2, None)):
        moves = [torch.randn(s.shape, generator=generator, dtype=s.dtype) for s in sources[group]]
        claimed = sum((g.conj() * move).real.sum() for g, move in zip(gradients[group], moves))
        values = []
        with torch.no_grad():
            for shift in (h, -2 * h, h):
                for source, move in zip(sources[group], moves):
                    source += shift * move
                values.append(float(outcome()))
        measured = (values[0] - values[1]) / (2 * h)
        assert float(claimed) == pytest.approx(measured, rel=tolerance, abs=tolerance / 100)


def test_inference_mode_changes_nothing_and_leaves_nothing_behind(model):
    model, (x, u) = copy.deepcopy(model), sample(model)
    with torch.inference_mode():
        inside = model.observe(model.step(model.initial(x), u, DT), x).flat()
    outside = model.observe(model.step(model.initial(x.requires_grad_()), u, DT), x).flat()
    outside.sum().backward()
    close(inside, outside.detach(), model)


@torch.no_grad()
def test_each_sample_takes_its_own_step(model):
    x, u = sample(model)
    dt = model.tensor([DT, 0.0, 12 * DT])
    together = model.step(model.initial(x), u, dt).flat()
    for i in range(3):
        alone = model.step(model.initial(x[i : i + 1]), u[i : i + 1], dt[i : i + 1])
        close(alone.flat()[0], together[i], model)
    assert torch.equal(together[1], model.initial(x).flat()[1])


@torch.no_grad()
def test_a_new_step_size_is_right_or_refused(model):
    x, u = sample(model)
    start = model.initial(x)
    if "step_range" in model.facts:
        with pytest.raises(pz.PhyszooError, match="discrete"):
            model.step(start, u, 0.4 * DT)
        return
    whole, parts = model.step(start, u, DT), model.step(model.step(start, u, 0.4 * DT), u, 0.6 * DT)
    assert (whole.x - parts.x).norm() < 0.2 * (whole.x - x).norm()


@torch.no_grad()
def test_a_diverged_sample_spares_the_others(model):
    x, u = sample(model)
    start = model.initial(x)
    broken = start.x.clone()
    broken[0] = torch.inf
    after = model.step(start._replace(x=broken), u, DT)
    close(after.flat()[1:], model.step(start, u, DT).flat()[1:], model)


@torch.no_grad()
def test_interleaved_rollouts_are_independent(model):
    def rollout(row):
        x, u = sample(model, row=row)
        state = model.initial(x)
        for _ in range(2):
            state = model.step(state, u, DT)
            yield state.flat().clone()
            state = model.observe(state, x)
            yield state.flat().clone()

    before = copy.deepcopy(model.state_dict())
    alone = list(rollout(2))
    for expected, mixed, _ in zip(alone, rollout(2), rollout(9)):
        assert torch.equal(expected, mixed)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@torch.no_grad()
def test_a_step_compiles_and_agrees_with_torch(model):
    x, u = sample(model)
    stepper, start = Stepper(model), model.initial(x)
    assert isinstance(stepper.kernel, Kernel) or model.system.domain is not None or model.cost
    close(stepper.step(start.flat(), u, DT), model.step(start, u, DT).flat(), model)


def test_the_loss_is_finite_with_gaps_and_past_the_end_of_a_run(model):
    data = zoo.runs_of(model)
    batch = Windows(data).cut(np.array([0, len(data.t[0]) - 3]), 5).to(model.scales.center)
    batch.x[0, 2] = torch.nan
    total = sum(model.loss(batch).values())
    assert total.isfinite()
    if parameters := trainable(model):
        gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
        assert all(gradient.isfinite().all() for gradient in gradients)


RELOAD = """
import sys, pathlib, numpy as np, physzoo as pz
for folder in pathlib.Path(sys.argv[1]).iterdir():
    np.save(folder / "again.npy", pz.load(folder).predict(**np.load(folder / "run.npz")))
"""


def test_a_fresh_process_reloads_bit_for_bit(tmp_path):
    expected = []
    for index, model in enumerate(map(shared, zoo.NAMES)):
        run = zoo.runs_of(model)[0].rows(0, 6)
        arguments = {"t": run.t, "past": run.x[:3], "u": run.u}
        model.save(tmp_path / str(index))
        np.savez(tmp_path / str(index) / "run.npz", **arguments)
        expected.append(model.predict(**arguments))
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], check=True, timeout=600)
    for index, name in enumerate(zoo.NAMES):
        assert np.array_equal(np.load(tmp_path / str(index) / "again.npy"), expected[index]), name


def test_another_precision_survives_a_reload(tmp_path):
    model, run = zoo.make("phnn").float(), zoo.runs()[0].rows(0, 5)
    model.save(tmp_path)
    again = pz.load(tmp_path)
    assert again.scales.center.dtype == torch.float32
    assert np.array_equal(*(m.predict(run.t, run.x[:1], run.u) for m in (model, again)))


SCALARS = pz.System([pz.Scalar("a"), pz.Scalar("b")])
FIELD = pz.System([pz.Scalar("heat")], domain=pz.Grid((200, 200), (1.0, 1.0)))
UNSERVED = dict.fromkeys(("hnn", "lnn", "diffsim", "pde", "fno", "gnn"), SCALARS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_system_that_cannot_be_served_is_refused_when_built(name):
    with pytest.raises(pz.PhyszooError, match=name):
        build(name, UNSERVED.get(name, FIELD))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_wrong_option_is_named(name):
    system = zoo.runs(zoo.DOMAINS.get(name)).system
    with pytest.raises(pz.PhyszooError, match="wdith"):
        build(name, system, wdith=3)


@pytest.mark.parametrize("name", ["mlp", "node", "nss", "ude", "lnn", "phnn", "diffsim"])
def test_one_word_changes_and_the_pendulum_is_still_learned(name):
    model = zoo.quickly(name, simulate(PENDULUM, pendulum, rows=100))
    assert free_run_error(model, simulate(PENDULUM, pendulum, rows=50, seed=1, reach=1)) < 0.05


def test_no_consumer_asks_which_family_it_has():
    classes = {path.split(":")[1] for path in FAMILIES.values() if isinstance(path, str)}
    for path in SOURCE.rglob("*.py"):
        if path.relative_to(SOURCE).parts[0] in ("models", "discovery"):
            continue
        assert not re.search(r"\bsupports_\w+", path.read_text()), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not classes & {alias.name for alias in node.names}, path


def test_no_step_takes_extra_arguments():
    built_in = [resolve(path) for path in FAMILIES.values() if isinstance(path, str)]
    for family in (*built_in, pz.Ensemble, pz.Filtered, pz.Projected):
        for method in (family.step, family.advance):
            assert [*inspect.signature(method).parameters] == [
                "self",
                "state",
                "u",
                "dt",
                "generator",
            ]


def test_a_family_from_outside_fits_saves_and_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "swing", None)

    @pz.register
    class Swing(pz.Flow):
        family = "swing"

        def __init__(self, system, *, guess=1.0):
            super().__init__(system, guess=guess)
            self.gains = torch.nn.Parameter(torch.full((3,), guess))

        def derivative(self, x, u):
            q, w = x.unbind(1)
            return torch.stack([w, torch.stack([q.sin(), w, u[:, 0]], 1) @ self.gains], 1)

    pz.fit("swing", zoo.runs(), guess=0.5).save(tmp_path)
    assert pz.load(tmp_path).gains.tolist() == pytest.approx([-9.81, -0.2, 1], rel=1e-3)
    with pytest.raises(pz.PhyszooError, match="taken"):
        pz.register(type("Other", (Swing,), {"family": "lnn"}))
