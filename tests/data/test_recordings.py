"""Bags, MCAP, ULog, MDF and TDMS files, as their own libraries write them."""

import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import write_bag

import physzoo as pz
from physzoo.data.recordings.signals import Recording, Signal, Wanted, lined_up

T, SLOW = 0.01 * np.arange(101), 0.05 * np.arange(21)
Q, W, U = np.sin(3 * T), 3 * np.cos(3 * T), np.arange(21.0)
HELD = U.repeat(5)[:101]
JOINT = pz.System(
    [pz.Angle("hip", unit="rad"), pz.Velocity("hip_rate", of="hip")], [pz.Input("hip_effort")]
)


def bag(path, **options):
    states = {"position": np.c_[Q, -Q], "velocity": np.c_[W, -W]}
    topics = {"/joint_states": (["hip", "knee"], T, states)}
    write_bag(path, topics | {"/command": (["hip"], SLOW, {"effort": U[:, None]})}, **options)
    return path


def ros2_mcap(path):
    from rosbags.rosbag2 import StoragePlugin

    return next(bag(path.with_suffix(""), storage_plugin=StoragePlugin.MCAP).glob("*.mcap"))


def json_mcap(path):
    from mcap.writer import Writer

    with path.open("wb") as file:
        (writer := Writer(file)).start()
        states = [{"name": ["hip"], "position": [q], "velocity": [w]} for q, w in zip(Q, W)]
        for topic, t, messages in (
            ("state", T, states),
            ("cmd", SLOW, [{"name": ["hip"], "effort": [u]} for u in U]),
        ):
            channel = writer.register_channel(topic, "json", 0)
            for tick, message in zip((1e9 * t).round().astype(int).tolist(), messages):
                writer.add_message(channel, tick, json.dumps(message).encode(), tick)
        writer.finish()
    return path


def protobuf_mcap(path):
    from google.protobuf.wrappers_pb2 import DoubleValue
    from mcap_protobuf.writer import Writer

    with path.open("wb") as file, Writer(file) as writer:
        for topic, t, values in (("q", T, Q), ("w", T, W), ("u", SLOW, U)):
            for tick, value in zip((1e9 * t).round().astype(int).tolist(), values):
                writer.write_message(topic, DoubleValue(value=value), tick, tick)
    return path


def ulog(path):
    def record(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    parts = [b"ULog\x01\x12\x35\x01" + bytes(8)]
    parts += [
        record("F", b"joint:uint64_t timestamp;double[2] x;"),
        record("F", b"motor:uint64_t timestamp;double u;"),
    ]
    parts += [
        record("A", struct.pack("<BH", 0, i) + name) for i, name in enumerate((b"joint", b"motor"))
    ]
    parts += [record("D", struct.pack("<HQd", 1, round(1e6 * t), u)) for t, u in zip(SLOW, U)]
    parts += [record("D", struct.pack("<HQdd", 0, round(1e6 * t), *x)) for t, *x in zip(T, Q, W)]
    path.write_bytes(b"".join(parts))
    return path


def mdf(path):
    import asammdf

    with asammdf.MDF() as log:
        log.append(
            [
                asammdf.Signal(np.degrees(Q), T, name="Hip", unit="deg"),
                asammdf.Signal(W, T, name="hip_rate"),
            ]
        )
        log.append([asammdf.Signal(U, SLOW, name="hip_effort")])
        return log.save(path)


def tdms(path):
    from nptdms import ChannelObject, TdmsWriter

    fast = {"wf_increment": 0.01, "wf_start_offset": 0.0}
    with TdmsWriter(path) as writer:
        channels = [
            ChannelObject("cmd", "Time [ms]", 1000 * SLOW),
            ChannelObject("cmd", "hip_effort", U),
        ]
        writer.write_segment(
            [
                *channels,
                ChannelObject("rig", "hip", Q, fast),
                ChannelObject("rig", "hip_rate", W, fast),
            ]
        )
    return path


PROTOBUF = {"hip": "q/value", "hip_rate": "w.value", "hip_effort": "/u/value"}
ULOG = {"hip": "joint.x[0]", "hip_rate": "joint/x/1", "hip_effort": "motor.u"}
FILES = {
    "run.bag": (bag, {}),
    "ros2": (bag, {}),
    "ros2.mcap": (ros2_mcap, {}),
    "json.mcap": (json_mcap, {}),
    "protobuf.MCAP": (protobuf_mcap, PROTOBUF),
    "flight.ulg": (ulog, ULOG),
    "car.mf4": (mdf, {}),
    "bench.tdms": (tdms, {}),
}


@pytest.mark.filterwarnings("ignore:.*deg")
@pytest.mark.parametrize("name", FILES)
def test_topics_at_two_rates_line_up_in_every_format(name, tmp_path):
    write, columns = FILES[name]
    t, x, u = pz.read_logs(write(tmp_path / name), JOINT, columns=columns)[0]
    assert np.allclose(t, T) and np.allclose(x, np.c_[Q, W]) and np.allclose(u[:, 0], HELD)


@pytest.mark.parametrize("name", ["run.bag", "ros2.mcap", "json.mcap", "car.mf4"])
@pytest.mark.parametrize("part", [0, 0.5])
def test_a_file_that_is_cut_off_is_named(name, part, tmp_path):
    path = FILES[name][0](tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(part * path.stat().st_size)])
    with pytest.raises(pz.PhyszooError, match=f"{path.name}.*(cut off|no signal)"):
        pz.read_logs(path, JOINT)


@pytest.mark.parametrize("name", ["flight.ulg", "bench.tdms"])
def test_a_stream_that_is_cut_off_gives_what_it_holds_and_says_so(name, tmp_path):
    write, columns = FILES[name]
    path = write(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.warns(UserWarning, match=f"{name}.*cut off"):
        assert np.allclose(pz.read_logs(path, JOINT, columns=columns).x[0][:90, 0], Q[:90])


@pytest.mark.parametrize(
    ("title", "message"),
    [
        ("/joint_state/position/hip", "Did you mean '/joint_states/position/hip'.*/command"),
        ("/joint_states/position/ankle", "ankle.*It holds.*position/knee"),
        ("sec", "could be '/joint_states/header/stamp/sec', '/command"),
    ],
)
def test_an_unknown_or_ambiguous_signal_lists_what_is_there(title, message, tmp_path):
    with pytest.raises(pz.PhyszooError, match=message):
        pz.read_logs(bag(tmp_path / "run.bag"), JOINT, columns={"hip": title})


def test_a_step_resamples_and_a_slower_state_is_empty_between_its_samples(tmp_path):
    path = bag(tmp_path / "run.bag")
    t, x, _ = pz.read_logs(path, JOINT, step=0.025)[0]
    assert np.allclose(np.diff(t), 0.025) and np.allclose(x[:, 0], np.sin(3 * t), atol=1e-3)
    x = pz.read_logs(path, pz.System([pz.Scalar("hip_effort"), pz.Angle("hip")])).x[0]
    assert np.array_equal(x[::5, 0], U) and np.isnan(x[1::5, 0]).all()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 200))
def test_an_input_keeps_its_impulse_whatever_the_order_and_times_of_its_samples(seed, count):
    random = np.random.default_rng(seed)
    t, u = (
        np.r_[0, np.sort(random.choice(np.arange(1, 1000), count, False))],
        random.normal(size=count + 1),
    )
    rows, order = np.arange(0, 1001, 50), random.permutation(count + 1)
    signals = {"x": Signal(rows, 0.0 * rows), "u": Signal(t[order], u[order])}
    table = lined_up(
        Recording(dict.fromkeys(signals, ""), lambda _: signals), Wanted(["x"], ["u"]), "log"
    )
    assert 50 * table.numbers(2)[:-1].sum() == pytest.approx(u @ np.diff(t, append=1000), abs=1e-6)
