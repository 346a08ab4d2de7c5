"""The commands of the two guides for robots, each against its simulated devices, seen from the motors."""

import json
import signal
import sys
import threading
import time

import lerobot_drivers
import numpy as np
import pytest
from fakes import wait_until
from folders import ROOT
from run_files import newest_checkpoint, stored_rows

sys.path.append(str(EXAMPLES := ROOT / "examples"))


def start(runs, command, conf, folder, *flags, **settings):
    params = [f"--conf_param=TrainerConfig.{name}={value!r}" for name, value in settings.items()]
    words = [
        f"alf_async.{command}",
        *[f"--conf={conf}"] * bool(conf),
        f"--root_dir={folder}",
        *flags,
        *params,
    ]
    return runs.start([sys.executable, "-m", *words])


@pytest.mark.skipif(not lerobot_drivers.FOLDER.exists(), reason="needs LeRobot's drivers")
def test_the_scripted_person_shows_the_task_in_every_episode(runs):
    (runs.folder / "arm.gin").write_text(f"import lerobot_drivers\ninclude '{EXAMPLES / 'so101.gin'}'")
    arms = runs.start([sys.executable, str(EXAMPLES / "so101_simulated.py")])
    arms.wait_for(lambda: "The arms are at" in arms.output, "the arms")
    start(runs, "collect", "arm.gin", "shown", "--num_episodes=3").finish()
    assert stored_rows(runs.folder / "shown")["reward"].sum() == 3


@pytest.mark.skipif(not lerobot_drivers.FOLDER.exists(), reason="needs LeRobot's drivers")
def test_an_so101_is_shown_pretrained_helped_and_exported(runs):
    from so101_simulated import HOME, Bus

    (runs.folder / "so101").mkdir()
    follower, leader = (Bus(runs.folder / "so101" / name) for name in ("follower", "leader"))
    (runs.folder / "so101_task.py").write_text((EXAMPLES / "so101_task.py").read_text().replace("1.5", "0.5"))
    conf = (
        (EXAMPLES / "so101.gin")
        .read_text()
        .replace("'so101_follower',", "'so101_follower', 'max_relative_target': 30.0,")
    )
    (runs.folder / "so101.gin").write_text(f"import lerobot_drivers\n{conf}\nLeRobotEnv.episode_steps = 25")

    def wave_the_leader(run, after):
        run.wait_for(lambda: len(follower.commands) > after, "commands")
        while run.process.poll() is None:
            leader.pose = HOME + 70 + 10 * np.sin(3 * time.monotonic())
            time.sleep(0.01)
        return run.finish()

    wave_the_leader(start(runs, "collect", "so101.gin", "runs/so101_shown", "--num_episodes=2"), 0)
    shown = stored_rows(runs.folder / "runs/so101_shown")
    assert shown["intervened"].mean() > 0.5
    sent = len(follower.commands)
    assert (
        "that it was not shown"
        in start(runs, "pretrain", "so101.gin", "run", pretrain_updates=20).finish().output
    )
    assert len(follower.commands) == sent

    wave_the_leader(
        start(runs, "train", "so101.gin", "run", pretrain_updates=20, num_env_steps=50), sent + 60
    )
    rows, commands = stored_rows(runs.folder / "run"), np.array(follower.commands)
    actions = rows["prev_action"][rows["step_type"] != 0]
    assert 0 < rows["intervened"].sum() < len(actions)
    assert np.abs(actions[:, None, :5] - commands[sent:, :5]).max(2).min(1).max() < 0.1  # degrees
    assert np.abs(np.diff(commands, axis=0)).max() < 35  # The leader stood 70 degrees away.
    assert follower.has_torque
    start(runs, "export", None, "run", "--policy_file=arm.pt2").finish()
    start(runs, "export", None, "run", "--lerobot_dir=dataset", "--task=Reach.").finish()
    assert (runs.folder / "arm.pt2").exists()
    for bus in (follower, leader):
        bus.close()


def test_a_ros2_robot_is_pretrained_from_a_bag_and_stopped_when_a_topic_falls_silent(runs, offline):
    pytest.importorskip("cyclonedds")
    import ros2_pendulum_robot as robot

    conf = EXAMPLES / "ros2_pendulum.gin"
    robot.record(runs.folder / "bag", episodes=20)
    settings = {"prior_data": "bag", "pretrain_updates": 500, "random_seed": 1}
    assert "Prior data: 3,999 steps" in start(runs, "pretrain", conf, "run", **settings).finish().output
    summary = json.loads((runs.folder / "run/summary.json").read_text())
    assert summary["held_out_error"] < summary["trivial_error"]
    assert not newest_checkpoint(runs.folder / "run")["limits"]["has_hold"]

    efforts, silent = [], set()

    def is_silent(topic):
        if "all" in silent:
            raise SystemExit
        return topic in silent

    def serve():
        with pytest.raises(SystemExit):
            robot.serve(efforts.append, is_silent)

    (thread := threading.Thread(target=serve)).start()
    try:
        run = start(runs, "train", conf, "run", **settings)
        run.wait_for(lambda: np.count_nonzero(efforts) > 30, "commands").signal(signal.SIGINT).finish(130)
        assert efforts[-1] == 0
        efforts.clear()
        run = start(runs, "train", conf, "run", **settings)
        run.wait_for(lambda: np.count_nonzero(efforts) > 30, "commands")
        silent.add("/imu")
        assert "The topic /imu has been silent" in run.finish(1).output
        wait_until(lambda: efforts[-1] == 0, "the calm command")
    finally:
        silent.add("all")
        thread.join()
