"""`sweep`: many training runs through Ray, on this machine or on a cluster."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, product
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import quote

import numpy as np

from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError, require
from physzoo.io.files import claimed, expanded, write_atomically
from physzoo.rl.run_folder import SETTINGS, refuse_used
from physzoo.rl.settings import Settings

RETRIES = 5  # of a run whose worker was lost
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
}


def sweep(
    envs: str | Sequence[str],
    models: str | Sequence[str] = "auto",
    seeds: Iterable[int] = (0, 1, 2),
    *,
    out: str | Path,
    resume: bool = False,
    address: str | None = None,
    workers: int | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train every family on every task with every seed, each run in a folder under `out`.

    Returns one row for each task and family, also written to `results.csv`: the mean return of the
    last policies, its 95% interval, and the runs that failed. A run whose worker is lost goes on
    from its folder, so on a cluster `out` must be a path that all machines share.
    """
    names = [
        [part] if isinstance(part, str) else list(dict.fromkeys(part)) for part in (envs, models)
    ]
    jobs, folder = list(product(*names, dict.fromkeys(seeds))), expanded(out).resolve()
    if not jobs or settings.keys() & {"seed", "model"} or settings.get("eval_episodes") == 0:
        raise PhyszooError("A sweep needs tasks, models and seeds as lists, and eval_episodes > 0.")
    for _, model, seed in jobs:
        Settings.of(model=model, seed=seed, **settings)
    with claimed(folder):
        if not resume:
            refuse_used(folder, "Choose another folder, or pass --resume.")
        return _results(jobs, folder, address, workers, settings)


def _results(
    jobs: list[Any],
    folder: Path,
    address: str | None,
    workers: int | None,
    settings: dict[str, Any],
) -> list[dict[str, Any]]:
    with _cluster(address, workers) as ray:
        remote = ray.remote(num_cpus=1, max_retries=RETRIES)(_run)
        pending = [
            remote.remote(
                env,
                folder / quote(f"{env}-{model}-{seed}", safe=""),
                settings | {"model": model, "seed": seed},
            )
            for env, model, seed in jobs
        ]
        outcomes = [_outcome(ray, reference) for reference in pending]
    rows = [
        _summary(env, model, [(job[2], outcome) for job, outcome in runs])
        for (env, model), runs in groupby(zip(jobs, outcomes), lambda pair: pair[0][:2])
    ]
    titles = [name for name in rows[0] if name != "histories"]
    table = csv_text(titles, (map(row.get, titles) for row in rows))
    write_atomically(folder / "results.csv", table, overwrite=True)
    return rows


@contextmanager
def _cluster(address: str | None, workers: int | None) -> Iterator[Any]:
    """The caller's Ray if it is running; else the one at `address`, or a private one."""
    with mock.patch.dict(
        os.environ, QUIET if address is None else {"RAY_USAGE_STATS_ENABLED": "0"}
    ):
        ray = require("ray", "sweep")
        if ray.is_initialized():
            yield ray
            return
        try:
            if address is not None:
                ray.init(address, logging_level="error")
            else:
                # Even with no dashboard, Ray starts a server that asks each cloud's metadata
                # service where it runs. Only leaving that server out prevents it.
                with (
                    mock.patch("ray._private.services.start_api_server", return_value=("", None)),
                    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                ):
                    ray.init(
                        "local",
                        num_cpus=workers,
                        resources={"TPU": 0},  # a TPU would be looked up in the same way
                        include_dashboard=False,
                        object_store_memory=2**27,
                        logging_level="error",
                    )
            yield ray
        finally:
            ray.shutdown()


def _run(env: str, folder: Path, settings: dict[str, Any]) -> list[dict[str, float]] | str:
    """A run's history, or why it failed."""
    from physzoo.rl.train import train

    try:
        return train(env, out=folder, resume=(folder / SETTINGS).exists(), **settings).history
    except (PhyszooError, OSError) as error:
        return str(error)


def _outcome(ray: Any, reference: Any) -> list[dict[str, float]] | str:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return str(error).strip().splitlines()[-1]


def _summary(env: str, model: str, runs: list[tuple[Any, Any]]) -> dict[str, Any]:
    from scipy import stats

    histories = [outcome for _, outcome in runs if not isinstance(outcome, str)]
    returns = [history[-1]["return"] for history in histories]
    row: dict[str, Any] = {"env": env, "model": model, "runs": len(returns)}
    row |= {"mean": float(np.mean(returns)) if returns else None, "low": None, "high": None}
    if len(returns) > 1:
        half = float(stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns))
        row |= {"low": row["mean"] - half, "high": row["mean"] + half}
    failures = "; ".join(f"seed {seed}: {why}" for seed, why in runs if isinstance(why, str))
    return row | {"returns": returns, "failures": failures, "histories": histories}
