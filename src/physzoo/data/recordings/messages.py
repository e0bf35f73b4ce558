"""Signals from streams of nested messages, as ROS bags and MCAP files hold them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from physzoo.data.recordings.signals import Recording, Signal

# From topics to their messages, each with its topic and the nanosecond at which it was logged.
Stream = Callable[[list[str]], Iterable[tuple[str, int, Any]]]

FIRST_MESSAGES = 50  # of a topic, which show its fields: several nodes may each publish some joints
LONGEST, DEEPEST = 256, 12  # an array that is longer is an image or a scan
ONE_CLOCK = 1e9  # nanoseconds, within which two clocks are the same but for latency
JOINT_FIELDS = {
    "position": [""],
    "velocity": ["_rate", "_velocity"],
    "effort": ["_effort"],
}


def from_messages(topics: Iterable[str], stream: Stream) -> Recording:
    names, aliases = dict[str, str](), dict[str, str]()
    for topic in topics:
        for _, _, message in islice(stream([topic]), FIRST_MESSAGES):
            names |= {name: topic for name, _ in _leaves(message, topic, DEEPEST)}
    for name, topic in names.items():
        field, _, joint = name.removeprefix(f"{topic}/").partition("/")
        if field in JOINT_FIELDS and joint and not joint.isdigit() and joint not in "xyz":
            endings = [*JOINT_FIELDS[field], f"/{field}"]
            aliases |= {f"{topic}/{joint}{ending}": name for ending in endings}

    def read(wanted: list[str]) -> dict[str, Signal]:
        samples: dict[str, list[tuple[int, int, float]]] = {name: [] for name in wanted}
        for topic, logged, message in stream(list({names[name] for name in wanted})):
            leaves = dict(_leaves(message, topic, DEEPEST))
            stamp = _stamp(leaves, topic)
            for name in samples.keys() & leaves.keys():
                samples[name].append((logged, stamp, leaves[name]))
        columns = {name: list(map(np.array, zip(*own))) for name, own in samples.items()}
        return _timed(columns)

    return Recording(names, read, aliases)


def _timed(columns: Mapping[str, list[np.ndarray]]) -> dict[str, Signal]:
    """A header's stamp is when a value was measured, so it is the better time. It serves if it is
    on the recorder's clock, or if all the stamps are on one clock of their own."""
    offsets: dict[str, float] = defaultdict(lambda: np.inf)
    for name, (logged, stamps, _) in columns.items():
        if stamps[1:].all() and stamps[-1] > stamps[0]:
            offsets[name] = float(np.median(stamps - logged))
    are_all = len(offsets) == len(columns) and np.ptp(list(offsets.values())) < ONE_CLOCK
    return {
        name: Signal(stamps if are_all or abs(offsets[name]) < ONE_CLOCK else logged, values)
        for name, (logged, stamps, values) in columns.items()
    }


def _stamp(leaves: Mapping[str, float], topic: str) -> int:
    parts = (leaves.get(f"{topic}/header/stamp/{part}", 0) for part in ("sec", "nanosec"))
    return sum(int(part) * unit for part, unit in zip(parts, (10**9, 1)))


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, float]]:
    """Yield each number with its path. An array as long as a list of names is indexed by those."""
    if isinstance(value, Real | np.bool_):
        yield path, float(value)
    elif isinstance(value, list | np.ndarray):
        for place, item in enumerate(value if depth and len(value) <= LONGEST else ()):
            yield from _leaves(item, f"{path}/{place}", depth - 1)
    elif depth and (isinstance(value, dict) or hasattr(value, "__dataclass_fields__")):
        fields = value if isinstance(value, dict) else vars(value)
        labels: Any = fields.get("name", fields.get("joint_names"))
        for name, item in fields.items():
            is_labelled = isinstance(labels, list) and isinstance(item, list | np.ndarray)
            own = dict(zip(labels, item)) if is_labelled and len(item) == len(labels) else item
            if not str(name).isupper():  # a constant of the type
                yield from _leaves(own, f"{path}/{name}", depth - 1)
