"""Gymnasium's pendulum as a robot that speaks only DDS, as a ROS 2 node would. It runs five times too fast.

    python examples/ros2_pendulum_robot.py               # It runs until Ctrl-C.
    python examples/ros2_pendulum_robot.py --bag FOLDER  # A script drives it off the clock, into a bag.

It publishes /joint_states and /imu at 200 Hz, and obeys /effort and /reset. Its types are written out from
ROS 2's definitions, and it shares no code with alf_async.
"""

import argparse
import contextlib
import itertools
import time
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from cyclonedds.domain import DomainParticipant
from cyclonedds.idl import IdlStruct
from cyclonedds.idl.types import array, float64, int32, sequence, uint8, uint32
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic

PERIOD = 0.005  # seconds


@dataclass
class Time(IdlStruct, typename="builtin_interfaces::msg::dds_::Time_"):
    sec: int32
    nanosec: uint32


@dataclass
class Header(IdlStruct, typename="std_msgs::msg::dds_::Header_"):
    stamp: Time
    frame_id: str = ""


@dataclass
class JointState(IdlStruct, typename="sensor_msgs::msg::dds_::JointState_"):
    header: Header
    name: sequence[str]
    position: sequence[float64]
    velocity: sequence[float64]
    effort: sequence[float64]


@dataclass
class Vector3(IdlStruct, typename="geometry_msgs::msg::dds_::Vector3_"):
    x: float64
    y: float64
    z: float64


@dataclass
class Quaternion(IdlStruct, typename="geometry_msgs::msg::dds_::Quaternion_"):
    x: float64
    y: float64
    z: float64
    w: float64


@dataclass
class Imu(IdlStruct, typename="sensor_msgs::msg::dds_::Imu_"):
    header: Header
    orientation: Quaternion
    orientation_covariance: array[float64, 9]
    angular_velocity: Vector3
    angular_velocity_covariance: array[float64, 9]
    linear_acceleration: Vector3
    linear_acceleration_covariance: array[float64, 9]


@dataclass
class Dimension(IdlStruct, typename="std_msgs::msg::dds_::MultiArrayDimension_"):
    label: str
    size: uint32
    stride: uint32


@dataclass
class Layout(IdlStruct, typename="std_msgs::msg::dds_::MultiArrayLayout_"):
    dim: sequence[Dimension] = field(default_factory=list)
    data_offset: uint32 = 0


@dataclass
class Float64MultiArray(IdlStruct, typename="std_msgs::msg::dds_::Float64MultiArray_"):
    layout: Layout
    data: sequence[float64]


@dataclass
class Empty(IdlStruct, typename="std_msgs::msg::dds_::Empty_"):
    structure_needs_at_least_one_member: uint8 = 0


def make_pendulum():
    pendulum = gym.make("Pendulum-v1").unwrapped
    pendulum.dt = 5 * PERIOD
    pendulum.reset(seed=0)
    return pendulum


def readings(pendulum, nanoseconds):
    (angle, speed), header, unknown = pendulum.state, Header(Time(*divmod(nanoseconds, 10**9))), [0.0] * 9
    turn, gravity = (
        Quaternion(0, np.sin(angle / 2), 0, np.cos(angle / 2)),
        Vector3(np.sin(angle), 0, np.cos(angle)),
    )
    return {
        "/joint_states": JointState(header, ["stand", "hinge"], [0, angle], [0, speed], []),
        "/imu": Imu(header, turn, unknown, Vector3(0, speed, 0), unknown, gravity, unknown),
    }


def serve(on_effort=lambda effort: None, is_silent=lambda topic: False):
    pendulum, effort, participant = make_pendulum(), 0.0, DomainParticipant()
    kinds = {"/joint_states": JointState, "/imu": Imu, "/effort": Float64MultiArray, "/reset": Empty}
    topics = {name: Topic(participant, f"rt{name}", kind) for name, kind in kinds.items()}
    writers = {name: DataWriter(participant, topics[name]) for name in ("/joint_states", "/imu")}
    efforts, resets = (DataReader(participant, topics[name]) for name in ("/effort", "/reset"))
    due = time.monotonic()
    while True:
        for message in efforts.take():
            if isinstance(message, Float64MultiArray):
                on_effort(effort := message.data[0])
        if any(isinstance(message, Empty) for message in resets.take()):
            pendulum.reset()
        pendulum.step([effort])
        for name, message in readings(pendulum, time.time_ns()).items():
            if not is_silent(name):
                writers[name].write(message)
        due = max(due + PERIOD, time.monotonic() - PERIOD)
        time.sleep(max(due - time.monotonic(), 0))


def record(folder, episodes):
    """Each episode lasts two seconds, and a second of silence follows it."""
    from rosbags.rosbag2 import StoragePlugin, Writer
    from rosbags.typesys import Stores, get_typestore

    pendulum, store = make_pendulum(), get_typestore(Stores.LATEST)
    kinds = {"/joint_states": "sensor_msgs/msg/JointState", "/imu": "sensor_msgs/msg/Imu"}
    kinds["/effort"] = "std_msgs/msg/Float64MultiArray"
    with Writer(folder, version=9, storage_plugin=StoragePlugin.MCAP) as bag:
        connections = {name: bag.add_connection(name, kind, typestore=store) for name, kind in kinds.items()}
        for episode, step in itertools.product(range(episodes), range(400)):
            now, (angle, speed) = round((1 + 3 * episode + step * PERIOD) * 1e9), pendulum.state
            for name, message in readings(pendulum, now).items():
                bag.write(connections[name], now, message.serialize())
            if step % 2 == 0:
                cosine, sine = np.cos(angle), np.sin(angle)
                lacking_energy = 15 * (1 - cosine) - speed**2 / 2
                effort = np.clip(
                    -12 * sine - 2.5 * speed if cosine > 0.8 else speed * lacking_energy / 2, -2, 2
                )
                bag.write(
                    connections["/effort"], now + 100_000, Float64MultiArray(Layout(), [effort]).serialize()
                )
            pendulum.reset() if step == 399 else pendulum.step([effort])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bag")
    parser.add_argument("--episodes", type=int, default=20)
    flags = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        record(flags.bag, flags.episodes) if flags.bag else serve()
