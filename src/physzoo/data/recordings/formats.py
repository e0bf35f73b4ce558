"""Opens each format by its usual library."""

import json
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from physzoo.data.clocks import TIME_NAMES
from physzoo.data.conversion import clock_rate
from physzoo.data.recordings.messages import from_messages
from physzoo.data.recordings.signals import Recording, Signal, Wanted, lined_up
from physzoo.data.tables import Table
from physzoo.data.titles import key, stems
from physzoo.errors import PhyszooError, require

CUT_OFF = "it ends in the middle of a record, so it may have been cut off."


def is_recording(path: Path) -> bool:
    is_ros2 = (path / "metadata.yaml").is_file()
    return is_ros2 or (path.suffix.lower() in OPENERS and not path.is_dir())


def read_recording(path: Path, wanted: Wanted) -> Table:
    opener = _bag if path.is_dir() else OPENERS[path.suffix.lower()]
    try:
        with opener(path) as recording:
            return lined_up(recording, wanted, str(path))
    except PhyszooError:
        raise
    except Exception as error:  # each library has errors of its own, and lets others through
        remedy = {".bag": " Try: rosbag reindex.", ".mcap": " Try: mcap recover."}
        raise PhyszooError(
            f"{path} cannot be read, and may be cut off or damaged ({error!r:.200})."
            + remedy.get(path.suffix.lower(), "")
        ) from error


@contextmanager
def _bag(path: Path) -> Iterator[Recording]:
    """A ROS 2 bag that holds no definitions is read with those of the standard messages."""
    types = require("rosbags.typesys", "robots")
    standard = types.get_typestore(types.Stores.LATEST)
    with require("rosbags.highlevel", "robots").AnyReader(
        [path], default_typestore=standard
    ) as bag:

        def stream(topics: list[str]) -> Iterator[tuple[str, int, Any]]:
            chosen = [each for each in bag.connections if each.topic in topics]
            for each, logged, raw in bag.messages(connections=chosen):
                yield each.topic, logged, bag.deserialize(raw, each.msgtype)

        known = (each for each in bag.connections if each.msgtype in bag.typestore.types)
        yield from_messages(dict.fromkeys(each.topic for each in known), stream)


@contextmanager
def _mcap(path: Path) -> Iterator[Recording]:
    with path.open("rb") as file:
        reader = require("mcap.reader", "robots").make_reader(file, validate_crcs=True)
        schemas, channels = {}, {}
        summary = reader.get_summary()
        if summary and summary.channels:
            schemas, channels = summary.schemas, summary.channels
        else:
            for schema, channel, _ in reader.iter_messages():
                schemas[channel.schema_id], channels[channel.id] = schema, channel

        @cache
        def decoder(channel: int) -> Callable[[bytes], Any] | None:
            own = channels[channel]
            return _decoder(own.message_encoding, schemas.get(own.schema_id))

        def stream(topics: list[str]) -> Iterator[tuple[str, int, Any]]:
            for _, channel, message in reader.iter_messages(topics, log_time_order=False):
                if decode := decoder(channel.id):
                    yield channel.topic, message.log_time, decode(message.data)

        yield from_messages(dict.fromkeys(each.topic for each in channels.values()), stream)


def _decoder(encoding: str, schema: Any) -> Callable[[bytes], Any] | None:
    if encoding == "json":
        return json.loads
    if encoding == "protobuf":
        factory = require("mcap_protobuf.decoder", "robots").DecoderFactory()
        decode = factory.decoder_for(encoding, schema)
        return lambda raw: _plain(decode(raw))
    if schema is None or schema.encoding not in ("ros1msg", "ros2msg"):
        return None
    types = require("rosbags.typesys", "robots")
    store = types.get_typestore(types.Stores.EMPTY)
    name = schema.name if "/msg/" in schema.name else schema.name.replace("/", "/msg/")
    store.register(types.get_types_from_msg(schema.data.decode(), name))
    decode = store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr
    return lambda raw: decode(raw, name)


def _plain(value: Any) -> Any:
    """Return a Protobuf message as dictionaries and lists, with the fields that are zero."""
    if hasattr(value, "DESCRIPTOR"):
        fields = (
            f for f in value.DESCRIPTOR.fields if not f.has_presence or value.HasField(f.name)
        )
        return {field.name: _plain(getattr(value, field.name)) for field in fields}
    return list(map(_plain, value)) if hasattr(value, "extend") else value


@contextmanager
def _ulog(path: Path) -> Iterator[Recording]:
    """A topic's second instance is `<topic>_1`, and so on."""
    with path.open("rb") as file:
        log = require("pyulog", "robots").ULog(file)
    signals, names = {}, {}
    for each in log.data_list:
        topic = each.name + f"_{each.multi_id}" * bool(each.multi_id)
        t = 1000 * each.data["timestamp"].astype(np.int64)
        for field, values in each.data.items():
            signals[f"{topic}/{field}"], names[f"{topic}/{field}"] = Signal(t, values), topic
    content, place = path.read_bytes(), 16  # the length of its header
    while place + 3 <= len(content):
        place += 3 + struct.unpack_from("<H", content, place)[0]
    is_whole = place == len(content) or log.has_data_appended
    yield Recording(names, lambda _: signals, notices=[CUT_OFF] * (not is_whole))


@contextmanager
def _mdf(path: Path) -> Iterator[Recording]:
    with path.open("rb") as file, require("asammdf", "robots").MDF(file) as log:
        places = {
            f"group{group}/{name}": (group, index)
            for name, found in log.channels_db.items()
            for group, index in found
            if index != log.masters_db.get(group) and "\\" not in name
        }

        def signal(name: str) -> Signal:
            own = log.get(None, *places[name])
            return Signal(_nanoseconds(own.timestamps), _numbers(own.samples, name, path), own.unit)

        names = {name: name.partition("/")[0] for name in places}
        yield Recording(names, lambda wanted: {n: signal(n) for n in wanted}, {n: n for n in names})


@contextmanager
def _tdms(path: Path) -> Iterator[Recording]:
    """A channel's clock is its waveform's, or a channel of its group that is named as one."""
    with require("nptdms", "robots").TdmsFile.open(path) as log:
        channels = {f"{g.name}/{c.name}": c for g in log.groups() for c in g.channels()}
        starts = [c.properties.get("wf_start_time") for c in channels.values()]
        first = min((start for start in starts if start is not None), default=None)

        def clock(channel: Any) -> np.ndarray | None:
            own = channel.properties
            for other in log[channel.group_name].channels():
                if key(stems(other.name)[-1]) in TIME_NAMES and len(other) == len(channel):
                    times = other[:]
                    if times.dtype.kind == "M":
                        return times.astype("M8[ns]").astype(np.int64)
                    rate = clock_rate(other.name, other.properties.get("unit_string", ""), None)
                    return _nanoseconds(times / (rate or 1))
            if "wf_increment" not in own:
                return None
            late = (
                (own["wf_start_time"] - first) / np.timedelta64(1, "s")
                if "wf_start_time" in own
                else 0
            )
            steps = own["wf_increment"] * np.arange(len(channel))
            return _nanoseconds(late + own.get("wf_start_offset", 0) + steps)

        def signal(name: str) -> Signal:
            own = channels[name]
            unit = str(own.properties.get("unit_string", ""))
            return Signal(clock(own), _numbers(own[:], name, path), unit)

        names = {name: own.group_name for name, own in channels.items()}
        notices = [CUT_OFF] * log.file_status.incomplete_final_segment
        yield Recording(
            names, lambda wanted: {n: signal(n) for n in wanted}, {n: n for n in names}, notices
        )


def _nanoseconds(seconds: np.ndarray) -> np.ndarray:
    return (1e9 * np.asarray(seconds, float)).round().astype(np.int64)


def _numbers(values: np.ndarray, name: str, path: Path) -> np.ndarray:
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise PhyszooError(f"{path}: {name!r} does not hold one number at each time.")
    return values


OPENERS: dict[str, Callable[[Path], AbstractContextManager[Recording]]] = {
    ".bag": _bag,
    ".db3": _bag,
    ".mcap": _mcap,
    ".ulg": _ulog,
    ".mf4": _mdf,
    ".mdf": _mdf,
    ".tdms": _tdms,
}
