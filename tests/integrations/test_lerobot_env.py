"""LeRobot's own SO-101 classes over simulated servos, and other robots through LeRobot's interfaces."""

import dataclasses
import sys
import threading
import time
from types import SimpleNamespace

import lerobot_drivers  # noqa: F401
import numpy as np
import pytest
from fakes import wait_until
from folders import ROOT
from internal.core import Layout
from runs.datasets.test_lerobot import rows_in
from runs.datasets.test_lerobot_as_found import dataset

import alf_async as alf

pytest.importorskip("lerobot.robots")
sys.path.append(str(ROOT / "examples"))

from lerobot.robots import Robot, RobotConfig
from so101_simulated import HOME, JOINTS, Bus

from alf_async.integrations.lerobot import LeRobotEnv, devices

NAMES = [f"{joint}.pos" for joint in JOINTS]
TICK = 360 / 4095  # degrees


def no_reward(observation, action, next_observation, info):
    return 0.0


@pytest.fixture
def arms(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_WARNING_SECONDS", 0)
    (folder := tmp_path / "so101").mkdir()
    buses = {name: Bus(folder / name) for name in ("follower", "leader")}
    envs = []

    def settings(name, **more):
        port = str(folder / name)
        return {"type": f"so101_{name}", "port": port, "id": name, "calibration_dir": str(folder), **more}

    def open_env(robot=(), has_leader=False, **options):
        leader = settings("leader") if has_leader else None
        envs.append(
            LeRobotEnv(settings("follower", **dict(robot)), no_reward, teleoperator=leader, **options)
        )
        return envs[-1]

    yield SimpleNamespace(**buses, folder=folder, open=open_env, settings=settings)
    for each in [*envs, *buses.values()]:
        each.close()


def step_leader(arms, env, change, action):
    arms.leader.pose = arms.leader.pose + change
    return env.step(action)[4]


def test_spaces_and_names_come_from_the_features_and_the_calibration(arms):
    env = arms.open(bounds={"wrist_roll.pos": (-20, 30)})
    assert env.action_names == env.state_names == NAMES
    np.testing.assert_allclose(env.action_space.high, [1200 * TICK] * 4 + [30, 100], atol=1e-4)
    np.testing.assert_allclose(env.action_space.low, [-1200 * TICK] * 4 + [-20, 0], atol=1e-4)
    observation, _ = env.reset()
    np.testing.assert_allclose(env.hold_action(observation), [*HOME[:5], 50], atol=TICK)
    assert arms.follower.commands == []


def test_without_connecting_it_knows_its_spaces_and_leaves_the_servos_alone(arms):
    assert arms.open(connect=False, robot={"use_degrees": False}).action_space.high.tolist() == [100] * 6
    assert not arms.follower.has_torque


def test_what_the_driver_has_clipped_is_reported(arms):
    env = arms.open(robot={"max_relative_target": 2.0})
    hold = env.hold_action(env.reset()[0])
    assert env.step(hold + 1)[4] == {}
    info = env.step(hold + 40)[4]
    wait_until(lambda: len(arms.follower.commands) == 2, "the command")
    np.testing.assert_allclose(info["sent_action"][:5], arms.follower.commands[-1][:5], atol=TICK)
    assert (info["sent_action"] < hold + 3.5).all()


@pytest.mark.parametrize("name", ["follower", "leader"])
def test_a_calibration_that_differs_is_refused_with_no_prompt_and_no_command(arms, name):
    path = arms.folder / f"{name}.json"
    path.write_text(path.read_text().replace("848", "900"))
    with pytest.raises(alf.ConfError, match=f"not calibrated.*lerobot-calibrate .*id={name}"):
        arms.open(has_leader=True)
    assert arms.follower.commands == []


@pytest.mark.parametrize(
    ("robot", "options", "message"),
    [
        ({"id": "another"}, {}, "lacks its calibration.*lerobot-calibrate"),
        ({"type": "so101"}, {}, "Choose from: .*so101_follower"),
        ({"use_degrees": False}, {"has_leader": True}, "same use_degrees"),
        ({"prot": "x"}, {}, "does not fit.*prot"),
        ({}, {"bounds": {"griper.pos": (0, 1)}}, "Did you mean.*gripper.pos"),
        ({}, {"bounds": {"gripper.pos": (1, 0)}}, r"range of \['gripper.pos'\]"),
    ],
)
def test_wrong_settings_are_named(arms, robot, options, message):
    with pytest.raises(alf.ConfError, match=message):
        arms.open(robot=robot, **options)
    assert not arms.follower.has_torque


def test_the_arm_keeps_its_torque_at_the_end(arms):
    arms.open().close()
    assert arms.follower.has_torque


def test_an_arm_that_is_to_go_limp_does_so_after_a_warning(arms, caplog, monkeypatch):
    env, seen = arms.open(torque_off_at_close=True), []

    def sleep(seconds):
        seen.append((seconds, arms.follower.has_torque, "Support it now" in caplog.text))

    assert "may go limp for a moment" in caplog.text
    caplog.clear()
    monkeypatch.undo()
    monkeypatch.setattr(devices, "time", SimpleNamespace(sleep=sleep))
    env.close()
    assert (seen, arms.follower.has_torque) == ([(3, True, True)], False)


def test_a_leader_that_stands_elsewhere_causes_no_jump_and_is_caught_up_with(arms):
    arms.leader.pose = np.add(HOME, [50, 40, -30, 0, 0, 0])
    env = arms.open(has_leader=True)
    hold = env.hold_action(env.reset()[0])
    assert env.step(hold)[4] == {}
    infos = [step_leader(arms, env, [change, 0, 0, 0, 0, 0], hold) for change in [3] * 10 + [-3] * 30]
    assert all("intervene_action" in info for info in infos)
    commands = np.array(arms.follower.commands)
    assert np.abs(np.diff(commands, axis=0)).max() < 3 * 1.5 + 3 * TICK
    assert np.ptp(commands[:, 1:], axis=0).max() <= TICK
    assert infos[-1]["intervene_action"][0] == pytest.approx(arms.leader.pose[0], abs=2 * TICK)


def test_the_policy_drives_again_once_the_leader_rests_and_a_reset_hides_its_motion(arms):
    env = arms.open(has_leader=True, rest_seconds=0.05)
    hold = env.hold_action(env.reset()[0])
    env.step(hold)
    assert "intervene_action" in step_leader(arms, env, 5, hold)
    time.sleep(0.06)
    assert step_leader(arms, env, 0.3, hold) == {}
    arms.leader.pose = arms.leader.pose - 30
    assert env.step(env.hold_action(env.reset()[0]))[4] == {}


def test_a_reset_moves_smoothly_and_a_stop_ends_it(arms):
    env = arms.open(reset=lambda env: env.move_to({"shoulder_pan.pos": 20}, seconds=0.4))
    env.reset()
    wait_until(lambda: len(arms.follower.commands) == 20, "the commands")
    commands = np.array(arms.follower.commands)
    np.testing.assert_allclose(commands[-1], np.add(HOME, [20, 0, 0, 0, 0, 0]), atol=2 * TICK)
    assert np.abs(np.diff(commands[:, 0], prepend=0)).max() < 1.8
    env.close()

    env = arms.open(reset=lambda env: env.move_to({"shoulder_pan.pos": -90}, seconds=100))
    threading.Timer(0.1, env.safe_stop).start()
    with pytest.raises(RuntimeError, match="stopped"):
        env.reset()
    assert arms.follower.commands[-1][0] > 0


def largest_step(arms, start):
    wait_until(lambda: np.abs(arms.follower.commands[-1] - arms.follower.pose).max() < 1, "it has arrived")
    return np.abs(np.diff([start, *arms.follower.commands], axis=0)).max()


def test_a_reset_begins_where_the_arm_stands_also_outside_its_bounds_or_after_other_commands(arms):
    env = arms.open(
        bounds={"shoulder_lift.pos": (-10, 10)}, reset=lambda env: env.move_to({"shoulder_lift": 0}, 0.6)
    )
    env.reset()
    assert largest_step(arms, HOME) < 3.5
    arms.follower.commands.clear()
    env.robot.send_action({"shoulder_pan.pos": 60.0})
    wait_until(lambda: arms.follower.pose[0] > 59.9, "the pan")
    env.move_to({"gripper": 51}, 0.1)
    assert min(command[0] for command in arms.follower.commands) > 59


def test_a_reset_waits_for_a_driver_that_limits_its_steps(arms):
    arms.open(robot={"max_relative_target": 5.0}).move_to({"shoulder_pan": 30}, 0.02)
    wait_until(lambda: arms.follower.pose[0] > 29.5, "the goal", 10)


def test_a_converted_leader_causes_no_jump_either(arms):
    env = arms.open(
        has_leader=True, convert_teleop=lambda action, _: {key: -value for key, value in action.items()}
    )
    env.step(hold := env.hold_action(env.reset()[0]))
    assert "intervene_action" in step_leader(arms, env, [5, 0, 0, 0, 0, 0], hold)
    assert largest_step(arms, HOME) < 8


def test_a_lerobot_dataset_is_matched_by_the_names_of_its_joints(arms, tmp_path):
    env = arms.open(connect=False)
    layout = Layout(env.observation_space, env.action_space)
    for names in (NAMES[::-1], [f"main_{joint}" for joint in JOINTS]):
        values = np.tile(np.arange(6, dtype=np.float32), (3, 1))
        folder = dataset(
            tmp_path / names[0],
            [3],
            dict.fromkeys(features := ("action", "observation.state"), values),
            {feature: {"names": names} for feature in features},
        )
        if names[0] in NAMES:
            rows = rows_in(folder, layout, prior_data_final_reward=1.0)
            assert (
                rows["prev_action"][1].tolist() == rows["observation/state"][1].tolist() == [5, 4, 3, 2, 1, 0]
            )
        else:
            with pytest.raises(alf.ConfError, match=r"lacks \['shoulder_pan.pos'"):
                rows_in(folder, layout, prior_data_final_reward=1.0)


def test_two_arms_are_one_robot(arms):
    for side, name in {"left": "follower", "right": "leader"}.items():
        (arms.folder / f"both_{side}.json").write_text((arms.folder / f"{name}.json").read_text())
    ports = {
        f"{side}_arm_config": {"port": str(arms.folder / name)}
        for side, name in (("left", "follower"), ("right", "leader"))
    }
    robot = {"type": "bi_so_follower", "id": "both", "calibration_dir": str(arms.folder), **ports}
    env = LeRobotEnv(robot, no_reward)
    env.close()
    assert env.action_names == [f"{side}_{name}" for side in ("left", "right") for name in NAMES]
    assert arms.follower.has_torque and arms.leader.has_torque


class Camera:
    def __init__(self):
        self.frames, self.next_frame = 0, threading.Semaphore(1)

    def async_read(self, timeout_ms=200):
        if not self.next_frame.acquire(timeout=timeout_ms / 1000):
            raise TimeoutError("no frame")
        self.frames += 1
        return np.full((8, 8, 3), self.frames, np.uint8)


class Rover(Robot):
    """It takes a speed and a position, and its camera gives a frame only when the test allows one."""

    name, is_connected, is_calibrated = "rover", False, True
    observation_features = {"lift.pos": float, "x.vel": float, "front": (8, 8, 3)}  # noqa: RUF012
    action_features = {"x.vel": float, "lift.pos": float}  # noqa: RUF012
    calibrate = configure = None

    def __init__(self, folder):
        super().__init__(
            dataclasses.make_dataclass("Config", [], bases=(RobotConfig,))(calibration_dir=folder)
        )
        self.cameras, self.sent = {"front": Camera()}, []

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        return {"lift.pos": 0.4, "x.vel": 0.0, "front": self.cameras["front"].async_read()}

    def send_action(self, action):
        self.sent.append(action)
        return action


class Gamepad:
    is_connected, is_calibrated, events = True, None, {}

    def connect(self):  # LeRobot's own takes no `calibrate` either.
        pass

    def disconnect(self):
        pass

    def get_action(self):
        return {"delta_x": 0.5}

    def get_teleop_events(self):
        return {"is_intervention": False, **self.events}


@pytest.fixture
def rover(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_WARNING_SECONDS", 0)
    pad, bounds = Gamepad(), {"x.vel": (-1, 1), "lift.pos": (0, 1)}

    def convert(action, readings):
        return {"x.vel": action["delta_x"], "lift.pos": readings["lift.pos"]}

    env = LeRobotEnv(
        lambda: Rover(tmp_path), no_reward, teleoperator=lambda: pad, bounds=bounds, convert_teleop=convert
    )
    yield SimpleNamespace(env=env, pad=pad, camera=env.robot.cameras["front"], sent=env.robot.sent)
    env.close()


def test_a_stop_ends_speeds_and_holds_positions(rover):
    assert rover.env.hold_action(rover.env.reset()[0]).tolist() == pytest.approx([0, 0.4])
    rover.env.step(np.float32([1, 0.5]))
    rover.env.safe_stop()
    assert rover.sent[-1] == {"x.vel": 0, "lift.pos": 0.5}


def test_a_robot_that_may_drop_is_announced(rover, caplog):
    rover.env.close()
    assert "may lose its torque" in caplog.text


def test_steps_do_not_wait_for_a_camera_and_one_that_falls_silent_is_named(rover, monkeypatch):
    monkeypatch.setattr(devices, "_CAMERA_SECONDS", 1000)
    rover.env.reset()
    assert [rover.env.step(np.zeros(2))[0]["front"].max() for _ in range(3)] == [1, 1, 1]
    rover.camera.next_frame.release()
    wait_until(lambda: rover.env.step(np.zeros(2))[0]["front"].max() == 2, "the next frame")
    monkeypatch.setattr(devices, "_CAMERA_SECONDS", 0)
    with pytest.raises(TimeoutError, match="camera 'front' has given no frame"):
        rover.env.step(np.zeros(2))


def test_a_gamepads_buttons_take_over_and_end_the_episode(rover, monkeypatch):
    monkeypatch.setattr(devices, "_CAMERA_SECONDS", 1000)
    rover.env.reset()
    assert rover.env.step(np.float32([0, 0.4]))[4] == {}
    rover.pad.events = {"is_intervention": True, "success": True}
    _, _, terminated, _, info = rover.env.step(np.zeros(2))
    assert rover.sent[-1] == pytest.approx({"x.vel": 0.5, "lift.pos": 0.4})
    assert (terminated, info["is_success"], "intervene_action" in info) == (True, True, True)
