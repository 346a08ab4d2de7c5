"""Ros2Env against peers that have their own types and encoder. DDS runs only where there is just loopback."""

import itertools
import re
import struct
import sys
import threading
import time
import tracemalloc
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import wait_until
from folders import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import alf_async as alf

pytest.importorskip("cyclonedds")
sys.path.append(str(ROOT / "examples"))

import ros2_pendulum_robot as wire
from cyclonedds import builtin
from cyclonedds.idl import IdlStruct, types
from cyclonedds.qos import Policy, Qos
from rosbags.rosbag2 import StoragePlugin, Writer

from alf_async.integrations.ros2 import Ros2Env
from alf_async.integrations.ros2.messages import MessageTypes

JOINTS = {"topic": "/joint_states", "type": "JointState", "joints": ["a", "b"], "fields": ["position"]}
EFFORT = {"topic": "/effort", "type": "Float64MultiArray", "shape": 1, "low": -1e6, "high": 1e6, "calm": 0}
TYPES, DOMAINS, STAMPS = MessageTypes([]), itertools.count(1), itertools.count(1)


@dataclass
class Twist(IdlStruct, typename="geometry_msgs::msg::dds_::Twist_"):
    linear: wire.Vector3
    angular: wire.Vector3


@dataclass
class Grip(IdlStruct, typename="hand_msgs::msg::dds_::Grip_"):
    closed: bool
    forces: types.array[types.float32, 2]
    offset: wire.Vector3


def no_reward(observation, action, next_observation, info):
    return 0.0


def joints(stamp=None, **positions):
    header = wire.Header(wire.Time(stamp or next(STAMPS), 0))
    return wire.JointState(header, list(positions), list(positions.values()), [], [])


class Peer:
    """A robot in this process, which sends each of `streams` every few milliseconds."""

    def __init__(self):
        self.number, self.streams, self._envs = next(DOMAINS), {}, []
        self.participant, self._is_closed = wire.DomainParticipant(self.number), threading.Event()
        self._thread = threading.Thread(target=self._send)
        self._thread.start()

    def _send(self):
        while not self._is_closed.wait(0.003):
            for writer, make in list(self.streams.items()):
                writer.write(make())

    def stream(self, name, make, *policies):
        topic = wire.Topic(self.participant, f"rt{name}", type(make()))
        self.streams[writer := wire.DataWriter(self.participant, topic, Qos(*policies))] = make
        return writer

    def listen(self, name, kind=wire.Float64MultiArray, *policies):
        qos = Qos(Policy.History.KeepAll, Policy.Reliability.Reliable(0), *policies)
        return wire.DataReader(self.participant, wire.Topic(self.participant, f"rt{name}", kind), qos)

    def open(self, sensor=JOINTS, action=EFFORT, **options):
        sensor = {"timeout": 60.0, **sensor}
        self._envs.append(Ros2Env({"it": sensor}, action, no_reward, domain=self.number, **options))
        return self._envs[-1]

    def close(self):
        self._is_closed.set()
        self._thread.join()
        for env in self._envs:
            env.close()


@pytest.fixture
def peer(offline):
    yield (made := Peer())
    made.close()


def step_until_it_fails(env):
    with pytest.raises(alf.AlfError) as failure:
        wait_until(lambda: env.step(np.ones(1)) is None, "the failure")
    return str(failure.value)


def test_names_and_bytes_on_the_wire_are_those_of_ros_2(peer, monkeypatch):
    """The names are from ROS 2's design articles. The bytes are OMG's CDR, each value aligned to its size."""
    peer.stream("/joint_states", lambda: joints(a=1, b=2))
    commands = peer.listen("/arm/command", wire.JointState)
    action = {"topic": "arm/command", "type": "sensor_msgs/JointState", "joints": ["b"], "low": -9, "high": 9}
    env = peer.open(action=action | {"constants": {"header.frame_id": "base"}})
    env.reset()
    monkeypatch.setattr(wire.JointState, "deserialize", lambda raw: SimpleNamespace(raw=raw))
    monkeypatch.setattr(time, "time_ns", lambda: 7_000_000_009)
    env.step(np.float32([1.5]))
    expected = b"\0\1\0\0" + struct.pack("<iII5s3xII2s2xI4xdII", 7, 9, 5, b"base", 1, 2, b"b", 1, 1.5, 0, 0)
    assert [each.raw for each in commands.take(9)] == [expected]
    publishers = builtin.BuiltinDataReader(peer.participant, builtin.BuiltinTopicDcpsPublication).read(99)
    (ours,) = (each for each in publishers if each.topic_name == "rt/arm/command")
    assert ours.type_name == "sensor_msgs::msg::dds_::JointState_"
    assert ours.qos[Policy.Userdata].data.startswith(b"typehash=RIHS01_")


def test_joints_are_matched_by_name_also_from_several_publishers(peer):
    peer.stream("/joint_states", lambda: joints(c=9, b=2))
    peer.stream("/joint_states", lambda: joints(a=1))
    _commands = peer.listen("/effort")
    env = peer.open()
    assert env.reset()[0]["it"].tolist() == [1, 2]
    assert 0 <= env.step(np.zeros(1))[4]["it_age"] < 60


def test_a_stop_sends_a_twist_of_zero(peer):
    peer.stream("/joint_states", lambda: joints(a=1, b=2))
    commands = peer.listen("/cmd_vel", Twist)
    env = peer.open(action={"topic": "/cmd_vel", "type": "Twist", "low": [0, -1], "high": [2, 1]})
    env.reset()
    env.step(np.float32([2, -1]))
    env.safe_stop()
    assert [(each.linear.x, each.angular.z) for each in commands.take(9)] == [(0, 0), (2, -1), (0, 0)]


def test_a_stop_holds_positions_and_sends_nothing_before_the_first_command(peer):
    peer.stream("/joint_states", lambda: joints(a=1, b=2))
    commands = peer.listen("/effort")
    env = peer.open(action=EFFORT | {"shape": None, "joints": ["b", "wheel"], "calm": ["hold", 0]})
    assert env.hold_action(env.reset()[0]).tolist() == [2, 0]
    env.step(np.float32([2.5, 7]))
    env.safe_stop()
    assert [each.data for each in commands.take(9)] == [[2.5, 7], [2.5, 0]]


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (None, r"/joint_states has been silent for 0\.\d+ s, and its timeout is 0.3 s"),
        (lambda: joints(stamp=5, a=1, b=2), "/joint_states has repeated the same time stamp"),
        (lambda: joints(a=1), r"/joint_states has not had the joints \['b'\]"),
    ],
)
def test_a_stale_topic_stops_the_robot_and_is_named(peer, then, message):
    writer, commands = peer.stream("/joint_states", lambda: joints(a=1, b=2)), peer.listen("/effort")
    env = peer.open(JOINTS | {"timeout": 0.3})
    env.reset()
    peer.streams.update({writer: then}) if then else peer.streams.clear()
    assert re.search(message, step_until_it_fails(env))
    assert [each.data for each in commands.take(10**5)][-2:] == [[1], [0]]


def test_a_reset_that_drives_is_calmed_when_a_topic_falls_silent_and_when_it_ends(peer):
    writer, commands = peer.stream("/joint_states", lambda: joints(a=1, b=2)), peer.listen("/effort")
    env = peer.open(JOINTS | {"timeout": 0.1}, reset=lambda env: env.send([3]))
    env.reset()
    assert [each.data for each in commands.take(9)] == [[0], [3], [0]]
    env.send([4])
    streamed = peer.streams.pop(writer)
    time.sleep(0.1)
    (waiting := threading.Thread(target=env.observe)).start()
    wait_until(lambda: [each.data for each in commands.read(9)] == [[4], [0]], "the calm command", 8)
    peer.streams[writer] = streamed
    waiting.join()


def test_no_command_is_made_of_a_reading_that_is_not_finite(peer):
    peer.stream("/joint_states", lambda: joints(a=np.nan, b=2))
    commands = peer.listen("/effort")
    with pytest.raises(ValueError, match="not finite"):
        peer.open(action=EFFORT | {"joints": ["a"], "calm": "hold"}).move_to([0])
    assert commands.take() == []


def test_a_subscriber_that_has_gone_is_named(peer):
    peer.stream("/joint_states", lambda: joints(a=1, b=2))
    commands = peer.listen("/effort")
    env = peer.open()
    env.reset()
    del commands
    assert "/effort has no subscriber" in step_until_it_fails(env)


@pytest.mark.parametrize(
    ("sensor", "subscriber", "message"),
    [
        ({"topic": "/joint_state"}, [], "/joint_state has no publisher. Did you mean '/joint_states'"),
        (
            {"type": "Imu", "fields": None},
            [],
            "has the type sensor_msgs/msg/JointState, and the conf says .*Imu",
        ),
        ({"reliable": True}, [], "publisher of /joint_states has a QoS whose reliability does not fit"),
        ({}, [Policy.Durability.TransientLocal], "subscriber of /effort has a QoS whose durability"),
        ({"joints": ["a", "x"]}, [], r"not had the joints \['x'\]. It has had \['a', 'b'\]"),
        ({"fields": None}, [], "has 0 values in velocity instead of 2"),
    ],
)
def test_a_mismatch_is_named_before_any_command(peer, sensor, subscriber, message):
    peer.stream("/joint_states", lambda: joints(a=1, b=2), Policy.Reliability.BestEffort)
    commands = peer.listen("/effort", wire.Float64MultiArray, *subscriber)
    with pytest.raises(alf.AlfError, match=message):
        peer.open(JOINTS | sensor, discovery_seconds=0.5)
    assert commands.take() == []


def test_a_type_of_ones_own_is_read_and_written(peer, tmp_path):
    (file := tmp_path / "hand_msgs/msg/Grip.msg").parent.mkdir(parents=True)
    file.write_bytes(
        "\ufeff# in °\r\nbool closed\r\nfloat32[2] forces\r\ngeometry_msgs/Vector3 offset\r\n".encode()
    )
    peer.stream("/hand", lambda: Grip(True, [1, 2], wire.Vector3(3, 4, 5)))
    commands = peer.listen("/grip", Grip)
    action = {
        "topic": "/grip",
        "type": "Grip",
        "fields": ["forces", "closed"],
        "low": 0,
        "high": 1,
        "calm": 0,
    }
    env = peer.open({"topic": "/hand", "type": "hand_msgs/msg/Grip"}, action, message_files=[str(file)])
    assert env.reset()[0]["it"].tolist() == [1, 1, 2, 3, 4, 5]
    env.step(np.float32([0.25, 0.5, 0.4]))
    assert commands.take(9)[-1] == Grip(False, [0.25, 0.5], wire.Vector3(0, 0, 0))


@pytest.mark.parametrize(
    ("sensor", "action", "message"),
    [
        ({"jionts": []}, {}, "Did you mean 'joints'"),
        ({"type": "JointStates"}, {}, "Did you mean 'JointState'"),
        ({"joints": None}, {}, "needs 'joints'"),
        ({"fields": ["speed"]}, {}, "Choose from: position, velocity, effort"),
        ({"topic": "~/joints"}, {}, "full name"),
        ({"timeout": 0}, {}, r"\['timeout'\] must be"),
        ({"type": "Image", "joints": None, "fields": None}, {}, "needs a 'shape'"),
        ({}, {"calm": None}, "not tell what a stop must send"),
        ({}, {"type": "JointState", "joints": ["a"], "calm": None, "write": dict}, "not tell what a stop"),
        ({}, {"read": list}, "needs one to 'write'"),
        ({}, {"calm": "hold"}, "its 'joints' must name it"),
        ({}, {"low": 1}, "data.0. is calm at 0.0, outside its bounds"),
        ({}, {"high": -1e7}, "needs the bounds"),
        ({}, {"low": [1, 2]}, "one for each"),
    ],
)
def test_wrong_settings_are_named(sensor, action, message):
    with pytest.raises(alf.ConfError, match=message):
        Ros2Env({"it": JOINTS | sensor}, EFFORT | action, no_reward, connect=False)


def write_bag(folder, messages, storage=StoragePlugin.MCAP):
    """Each message is its time in seconds, its topic, its type and its fields."""
    with Writer(folder, version=9, storage_plugin=storage) as bag:
        connections = {}
        for seconds, topic, kind, fields in messages:
            name = TYPES.full_name(kind)
            if topic not in connections:
                connections[topic] = bag.add_connection(topic, name, typestore=TYPES.store)
            raw = TYPES.store.serialize_cdr(TYPES.build(name, fields), name)
            bag.write(connections[topic], round((1 + seconds) * 1e9), raw)
    return folder


def timed(sensor_times, command_times):
    """Each message holds its own time, in milliseconds."""
    sensors = [
        (t, "/joint_states", "JointState", {"name": ["b", "a"], "position": [0, t * 1e3]})
        for t in sensor_times
    ]
    commands = [(t, "/effort", "Float64MultiArray", {"data": [t * 1e3]}) for t in command_times]
    return sorted(sensors + commands, key=lambda message: message[0])


def episodes_in(bag, sensor=JOINTS, **options):
    def no_reward(observation, action, next_observation, info):
        return -info["it_age"]

    most, episodes = Ros2Env({"it": sensor}, EFFORT, no_reward, connect=False, **options).read_log(bag, 0.01)
    episodes = list(episodes)
    assert sum(len(episode["observation"]) for episode in episodes) <= most
    return episodes


def times_of(episode):
    return np.array([each["it"][0] for each in episode["observation"]]), np.ravel(episode["action"])


@pytest.mark.parametrize("storage", StoragePlugin)
def test_each_command_is_paired_with_the_reading_just_before_it_though_the_controller_drifts(
    tmp_path, storage
):
    sent = 0.0035 + np.arange(300) * 0.0101 + np.random.default_rng(0).uniform(0, 0.001, 300)
    (episode,) = episodes_in(write_bag(tmp_path / "bag", timed(np.arange(3025) / 1e3, sent), storage))
    seen, actions = times_of(episode)
    np.testing.assert_allclose(actions, sent[:-1] * 1e3, atol=1e-3)
    np.testing.assert_allclose(seen, np.floor(sent * 1e3), atol=1e-3)


@settings(max_examples=15)
@given(st.floats(0.001, 0.05), st.floats(0.001, 0.08), st.floats(0, 0.01))
def test_at_any_rates_the_ticks_keep_the_period_and_see_no_future(tmp_path_factory, sensor, command, phase):
    messages = timed(np.arange(0, 1, sensor), np.arange(phase + 1e-5, 1, command))
    (episode,) = episodes_in(write_bag(tmp_path_factory.mktemp("ros") / "bag", messages))
    (seen, actions), end = times_of(episode), messages[-1][0]
    assert len(actions) == pytest.approx((end - phase) / 0.01, rel=0.021, abs=1.5)
    latest = (phase + 0.0026 + 0.0102 * np.arange(len(seen))) * 1e3
    assert (seen <= latest).all() and (actions <= latest[:-1]).all()
    is_new = np.diff(actions, prepend=-1) > 0  # A new command is paired with no reading from a later tick.
    assert (seen[:-1][is_new] <= actions[is_new] + 10.2).all()


def test_episodes_end_at_a_gap_at_the_end_of_the_task_and_at_their_length(tmp_path, caplog):
    times = np.r_[0:50, 200:260] / 100
    bag = write_bag(tmp_path / "bag", timed(times, times + 0.001))
    found = episodes_in(bag, episode_steps=40, is_done=lambda seen: 2195 < seen["it"][0] < 2395)
    spans = [(*times_of(each)[0][[0, -1]].round(), each["terminated"]) for each in found]
    assert spans == [(0, 400, False), (400, 490, False), (2000, 2200, True), (2400, 2590, False)]
    assert [len(each["action"]) for each in found] == [40, 9, 20, 19]
    assert re.search(r"50% of .* is left out, mostly since /joint_states", caplog.text), caplog.text


def image(encoding, values, padding=0, is_bigendian=0):
    lines = np.pad(values.reshape(len(values), -1).view(np.uint8), [(0, 0), (0, padding)])
    sizes = {"height": values.shape[0], "width": values.shape[1], "step": lines.shape[1]}
    return {**sizes, "encoding": encoding, "is_bigendian": is_bigendian, "data": lines.ravel()}


COLOURS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
SCAN = {"range_min": 0.1, "range_max": 8, "ranges": [np.inf, np.nan, 3, 2, 0, 5, -np.inf, 4]}


@pytest.mark.parametrize(
    ("kind", "more", "fields", "expected"),
    [
        ("Imu", {}, {"orientation.w": 1, "linear_acceleration.z": 9}, [0, 0, 0, 1, 0, 0, 0, 0, 0, 9]),
        ("Odometry", {}, {"pose.pose.position.x": 1, "twist.twist.angular.z": 2}, [1, *[0] * 11, 2]),
        ("Twist", {}, {"angular.x": 3}, [0, 0, 0, 3, 0, 0]),
        ("Float64MultiArray", {"shape": 2}, {"data": [1, 2]}, [1, 2]),
        ("Float64MultiArray", {"shape": 1, "read": lambda it: [it.data.sum()]}, {"data": [1, 2]}, [3]),
        ("LaserScan", {"shape": 4}, SCAN, [8, 2, 5, 0.1]),
        ("Image", {"shape": (4, 4, 3)}, image("rgb8", COLOURS, padding=4), COLOURS),
        ("Image", {"shape": (2, 2, 3)}, image("bgr8", COLOURS), COLOURS[1::2, 1::2, ::-1]),
        (
            "Image",
            {"shape": (1, 2)},
            image("16UC1", np.array([[1500, 2]], ">u2"), is_bigendian=1),
            [[1.5, 0.002]],
        ),
        ("Image", {"shape": (1, 2)}, image("32FC1", np.float32([[np.nan, 2]])), [[0, 2]]),
    ],
)
def test_the_standard_messages_are_read(tmp_path, kind, more, fields, expected):
    bag = write_bag(tmp_path / "bag", [(0, "/it", kind, fields), *timed([], [0.01, 0.02])])
    sensor = {"topic": "/it", "type": kind, **more}
    seen = episodes_in(bag, sensor)[0]["observation"][0]
    np.testing.assert_allclose(seen["it"], expected, rtol=1e-6)
    assert seen in Ros2Env({"it": sensor}, EFFORT, no_reward, connect=False).observation_space


def test_a_bag_that_does_not_fit_is_refused(tmp_path):
    bag = write_bag(tmp_path / "bag", timed([0, 0.01], [0.001, 0.011]))
    for change, message in [
        ({"topic": "/joints"}, "no message on /joints. It has .*/joint_states"),
        ({"type": "Imu", "fields": None}, "is a sensor_msgs/msg/JointState"),
        ({"joints": ["a", "x"]}, r"has not had the joints \['x'\]"),
    ]:
        with pytest.raises(alf.ConfError, match=message):
            episodes_in(bag, JOINTS | change)
    (file,) = bag.glob("*.mcap")
    assert len(episodes_in(file)) == 1
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(alf.ConfError, match="cannot be read"):
        episodes_in(bag)


@pytest.mark.parametrize("storage", StoragePlugin)
def test_a_bag_ten_times_as_long_takes_no_more_memory(tmp_path, storage):
    frame, peaks = image("rgb8", np.zeros((128, 128, 3), np.uint8)), []
    sensor = {"topic": "/it", "type": "Image", "shape": (128, 128, 3)}
    env = Ros2Env({"it": sensor}, EFFORT, no_reward, episode_steps=20, connect=False)
    for count in (60, 600):
        steps = ([(t, "/it", "Image", frame), *timed([], [t + 0.001])] for t in np.arange(count) / 100)
        bag = write_bag(tmp_path / str(count), itertools.chain.from_iterable(steps), storage)
        tracemalloc.start()
        assert sum(len(episode["action"]) for episode in env.read_log(bag, 0.01)[1]) == count - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
