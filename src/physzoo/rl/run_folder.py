"""The folder of a training run: its settings, episodes, latest agent and metrics."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from physzoo.data.csv_text import csv_text
from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.io.files import claimed, expanded, write_atomically
from physzoo.rl.episodes import Episode

SETTINGS = "settings.json"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = expanded(path)

    def saved_settings(self) -> dict[str, Any]:
        """What the run was started with: `env`, `system`, `prior` and `settings`."""
        path = self.path / SETTINGS
        if not path.is_file():
            raise PhyszooError(f"There is no run to resume in {self.path}: {SETTINGS} is missing.")
        saved = storage.parse(storage.read_bytes(path, 2**26), path)
        kinds = {"env": str | None, "system": dict | None, "prior": list, "settings": dict}
        for key, kind in kinds.items():
            if not isinstance(saved.get(key, ...), kind):  # type: ignore[arg-type]
                raise PhyszooError(f"{path} is damaged: its {key!r} is missing or malformed.")
        return saved

    @contextmanager
    def claimed(self, description: dict[str, Any], resume: bool) -> Iterator[None]:
        """Hold the folder for one run, and record what that run is."""
        self._refuse_if_used(resume)
        with claimed(self.path):
            self._refuse_if_used(resume)
            write_atomically(self.path / SETTINGS, storage.as_json(description), overwrite=True)
            yield

    def episodes(self) -> list[Episode]:
        episodes = []
        for path in sorted((self.path / "episodes").glob("[0-9]*.safetensors")):
            try:
                arrays = safetensors.numpy.load_file(path)
                ended = bool(arrays.pop("terminated"))
                episodes.append(Episode(**arrays, terminated=ended))
            except (safetensors.SafetensorError, KeyError, TypeError) as error:
                raise PhyszooError(f"{path} is damaged: {error}") from error
        return episodes

    def add_episode(self, index: int, episode: Episode) -> None:
        arrays = {
            name: np.asarray(value)
            for name, value in episode._asdict().items()
            if value is not None
        }
        path = self.path / "episodes" / f"{index:06}.safetensors"
        write_atomically(path, safetensors.numpy.save(arrays))

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        """Both files are written whole, so that a resumed run repeats no row."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        titles = dict.fromkeys(name for row in history for name in row)
        table = csv_text(titles, (map(row.get, titles) for row in history))
        write_atomically(self.path / "metrics.csv", table, overwrite=True)

        stream = io.BytesIO()
        records = RecordWriter(stream)
        records.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in history:
            event = Event(step=int(row["steps"]), wall_time=row.get("time", time.time()))
            for name in [name for name in row if name not in ("steps", "time")]:
                event.summary.value.add(tag=name, simple_value=row[name])
            records.write(event.SerializeToString())
        path = self.path / "events.out.tfevents.physzoo"
        write_atomically(path, stream.getvalue(), overwrite=True)

    def _refuse_if_used(self, resume: bool) -> None:
        if not resume:
            is_run = (self.path / SETTINGS).exists()
            refuse_used(
                self.path, "Choose another folder" + (", or pass --resume." if is_run else ".")
            )


def refuse_used(folder: Path, remedy: str) -> None:
    """Hidden files alone, such as a killed run's lock, do not count."""
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise PhyszooError(f"The output folder {folder} is in use. {remedy}")
