"""`dataset`: runs by name. A manifest says where they come from, and how they are split."""

import hashlib
import io
import os
import zipfile
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from physzoo.data.simulation import simulated
from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.io.files import expanded, read_toml, shipped, write_atomically
from physzoo.system.system import System

MANIFESTS = shipped("datasets")
SOLVERS = {
    "burgers": "simulated_fields:burgers",
    "navier-stokes": "simulated_fields:navier_stokes",
    "heat-mesh": "simulated_graphs:heat_mesh",
    "spring-chain": "simulated_graphs:spring_chain",
}
TIMEOUT = 30  # seconds of silence from a server


def datasets() -> dict[str, str]:
    """The name and summary of each data set."""
    return {path.stem: manifest(path)["summary"] for path in sorted(MANIFESTS.glob("*.toml"))}


def manifest(name: str | Path) -> dict[str, Any]:
    """By name, or from a TOML file of the same form."""
    known = {path.stem: path for path in sorted(MANIFESTS.glob("*.toml"))}
    is_file = Path(name).suffix.lower() == ".toml"
    path = Path(name) if is_file else known.get(str(name).replace("_", "-"))
    if path is None:
        raise unknown("data set", name, known)
    return read_toml(path)


def dataset(
    name: str | Path, split: str = "train", *, folder: str | Path | None = None, seed: int = 0
) -> Trajectories:
    """One split of a data set. `seed` draws other runs of a simulated one.

    The files of a real one are looked for under `folder`, by default $PHYSZOO_DATA, and are
    otherwise downloaded into the cache.
    """
    described = manifest(name)
    try:
        splits = described["splits"]
        if split not in splits:
            raise unknown(f"split of {name}:", split, splits)
        if "solver" in described:
            module, function = SOLVERS[described["solver"]].split(":")
            solve = getattr(import_module(f"physzoo.data.{module}"), function)
            return solve(seed=len(splits) * seed + list(splits).index(split), **splits[split])
        system = System.from_dict(described)
        if "simulation" in described:
            settings = described["simulation"] | splits[split]
            t, x, u = simulated(system, seed=[seed, list(splits).index(split)], **settings)
            return Trajectories(system, t, x, u, [f"{name} {split} {i}" for i in range(len(t))])
        runs = [
            _read(_file(described, part["file"], folder), system, described["logs"] | part)
            for part in splits[split]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise PhyszooError(f"{name} does not describe a data set: {error!r}") from error
    return Trajectories.from_runs(system, runs, [part["file"] for part in splits[split]])


def _read(path: Path, system: System, part: dict[str, Any]) -> Run:
    from physzoo.data.logs import read_logs

    source: Any = path
    if "cells" in part:  # a MATLAB cell array of consecutive pieces, with a row for each channel
        from scipy.io import loadmat

        source = dict(zip(system.names, np.hstack(list(loadmat(path)[part["cells"]].ravel()))))
    settings = {
        key: part[key] for key in ("time", "step", "columns", "units", "unmeasured") if key in part
    }
    run = read_logs(source, system, **settings)[0].rows(*part.get("rows", [0]))
    return run._replace(t=run.t - run.t[0])


def _file(described: dict[str, Any], name: str, folder: str | Path | None) -> Path:
    import pooch

    entry, place = described["files"][name], Path(Path(described["folder"]).name)
    cache = expanded(os.environ.get("PHYSZOO_CACHE") or pooch.os_cache("physzoo"))
    copy = cache / "data" / place / Path(name).name
    if folder := folder or os.environ.get("PHYSZOO_DATA"):
        for path in (expanded(folder) / place / part / name for part in ("original", "")):
            if path.is_file():
                _check(path.read_bytes(), entry["sha256"], str(path))
                return path
    if copy.is_file() and hashlib.sha256(copy.read_bytes()).hexdigest() == entry["sha256"]:
        return copy
    address, stream = entry.get("url") or f"{described['url']}/{name}", io.BytesIO()
    try:
        pooch.HTTPDownloader(timeout=TIMEOUT)(address, stream, None)
        content = _member(stream, name) if zipfile.is_zipfile(stream) else stream.getvalue()
    except (OSError, zipfile.BadZipFile) as error:
        raise PhyszooError(
            f"Cannot download {address}: {error}. Get {name} from {described['source']}, put it "
            f"in a folder called {place}, and set PHYSZOO_DATA to the folder above that."
        ) from error
    _check(content, entry["sha256"], address)
    write_atomically(copy, content, overwrite=True)
    return copy


def _member(stream: io.BytesIO, name: str) -> bytes:
    """The file of that name in an archive; or else all of it, since .npz files are archives too."""
    with zipfile.ZipFile(stream) as archive:
        found = [member for member in archive.namelist() if PurePosixPath(member).name == name]
        return archive.read(found[0]) if found else stream.getvalue()


def _check(content: bytes, expected: str, source: str) -> None:
    if (found := hashlib.sha256(content).hexdigest()) != expected:
        raise PhyszooError(
            f"{source} is damaged or has changed: its SHA-256 checksum is {found}, and the "
            f"manifest says {expected}."
        )
