"""The commands, as a user chains them, judged by what the motor gets."""

import json
import shutil
import signal
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from folders import FIXTURES
from run_files import LAST, checkpoint_paths, newest_checkpoint, stored_rows, stored_steps
from training.head_start.cues import episodes, layout_of, store

CONF = """
import training.head_start.cues
create_environment.env_name = 'Cue-v0'
TrainerConfig.algorithm_ctor = @SacAlgorithm
SacAlgorithm.actor_hidden_sizes = (32,)
SacAlgorithm.critic_hidden_sizes = (16,)
TrainerConfig.mini_batch_size = 32
TrainerConfig.random_seed = 1
"""


@pytest.fixture
def command(runs):
    """Runs one, and returns it with the motor's log as `cues` and `commands`."""
    (runs.folder / "cue.gin").write_text(CONF)

    def run(name, *flags, code=0, env=None, until=None, **settings):
        (log := runs.folder / "motor").write_text("")
        if name != "export":
            flags += (f"--conf_param=create_environment.env_kwargs={ {'log': str(log), **(env or {})} }",)
        flags += ("--conf=cue.gin",) * (name not in ("play", "export"))
        flags += tuple(f"--conf_param=TrainerConfig.{key}={value}" for key, value in settings.items())
        done = runs.start([sys.executable, "-m", f"alf_async.{name}", *flags])
        if until:
            done.wait_for(lambda: until in done.output, until).signal(signal.SIGINT)
        done.finish(code)
        done.cues, done.commands = np.reshape([*map(float, log.read_text().split())], (-1, 2)).T
        return done

    return run


def test_from_a_controller_to_demonstrations_to_a_policy_to_another_run(command, runs):
    flags = ["--root_dir=shown", "--num_episodes=4", "--only_successful", "--conf_param=controller.gain=1"]
    collected = command(
        "collect", *flags, base_policy="@controller", async_unroll=True, unroll_step_interval=0.002
    )
    assert len(collected.commands) >= 60
    assert (collected.commands == 12 + collected.cues).all()
    assert "Nothing was learned" not in collected.output
    episodes_shown = stored_rows(runs.folder / "shown").reshape(4, 6)
    assert episodes_shown["step_type"].tolist() == [[0, 1, 1, 1, 1, LAST]] * 4
    assert (episodes_shown["reward"][:, 1:] == 1).all() and episodes_shown["env_info/is_success"][:, 1:].all()

    settings = {"prior_data": "'shown'", "num_env_steps": 40, "initial_collect_steps": 10}
    stopped = command(
        "train", "--root_dir=pupil", code=130, until="pretraining", pretrain_updates=10**6, **settings
    )
    assert not len(stopped.commands)
    done = torch.load(next(runs.folder.glob("pupil/checkpoints/step*")))["learner"]["pretrained"]
    pupil = command("train", "--root_dir=pupil", pretrain_updates=done + 200, **settings)
    assert np.abs(pupil.commands - 12 - pupil.cues).mean() < 0.35  # a random policy is 1.25 off

    source = {path: path.read_bytes() for path in (runs.folder / "pupil").rglob("*.*")}
    settings = {"init_from": "'pupil'", "data_transformer_ctor": "@ActionHistory"}
    first = command("train", "--root_dir=root", num_env_steps=20, **settings)
    assert source == {path: path.read_bytes() for path in (runs.folder / "pupil").rglob("*.*")}
    shutil.move(runs.folder / "pupil", runs.folder / "moved")
    second = command("train", "--root_dir=root", num_env_steps=40, **settings)
    for robot in (first, second):
        assert len(robot.commands) == 20
        assert np.abs(robot.commands - 12 - robot.cues).mean() < 0.35

    settings = {
        "base_policy": "'moved'",
        "base_episodes": 1,
        "initial_collect_steps": 5,
        "residual_scale": 0.1,
    }
    command("train", "--root_dir=corrected", num_env_steps=30, **settings)
    shutil.rmtree(runs.folder / "moved")
    played = command("play", "--root_dir=corrected", "--num_episodes=1")
    command("export", "--root_dir=corrected", "--policy_file=whole.pt2")
    program = torch.export.load(runs.folder / "whole.pt2")
    action, _ = program.module()(torch.tensor([played.cues[0], 0.0]).float(), program.example_inputs[0][1])
    assert action.item() == pytest.approx(played.commands[0], abs=1e-4)


def test_a_residual_run_is_checked_trained_played_and_exported(command, runs):
    settings = {"base_policy": "@controller", "async_unroll": True, "unroll_step_interval": 0.005}
    checked = command("check", "--seconds=0.5", **settings | {"unroll_step_interval": 0, "base_episodes": 0})
    assert "with its base_policy alone" in checked.output
    assert len(checked.commands) > 100
    assert (checked.commands == 12 + 0.5 * checked.cues).all()

    settings |= {
        "num_env_steps": 200,
        "initial_collect_steps": 10,
        "evaluate": True,
        "eval_on_same_env": True,
    }
    trained = command("train", "--root_dir=root", eval_interval=5, num_eval_episodes=1, **settings)
    corrections = np.abs(trained.commands - 12 - 0.5 * trained.cues)
    assert corrections[:25].max() == 0 < corrections.max() <= 0.4 + 1e-5
    assert trained.summary["base_return"] == 3.75
    assert "Base     3.8" in trained.output

    played = command("play", "--root_dir=root", "--num_episodes=1")
    exported = command("export", "--root_dir=root", "--policy_file=correction.onnx")
    assert "Running the conf" not in exported.output
    inputs = {"observation": [played.cues[0], 0], "base_action": [12 + 0.5 * played.cues[0]]}
    session = onnxruntime.InferenceSession(runs.folder / "correction.onnx")
    [action] = session.run(["action"], {name: np.float32(value) for name, value in inputs.items()})
    assert action.item() == pytest.approx(played.commands[0], abs=1e-4)


def test_a_person_is_collected_without_a_controller_or_an_algorithm(command, runs):
    rest, settings = (
        "--conf_param=create_environment.safe_action=11",
        {"algorithm_ctor": None, "env": {"helped_at": 2}},
    )
    collected = command("collect", "--root_dir=root", "--num_episodes=2", rest, **settings)
    assert collected.commands[:10].tolist() == [11, 11, 14, 11, 11] * 2
    rows = stored_rows(runs.root_dir)
    assert rows["prev_action"][rows["intervened"]].tolist() == [[14], [14]]
    assert rows["prev_action"][rows["idle"]].tolist() == [[11]] * 8
    assert "Train in a new root_dir" in command("train", "--root_dir=root", code=2).output


def test_a_collection_stops_at_its_budget_with_every_step_kept(command, runs):
    settings = {"base_policy": "@controller", "unroll_step_interval": 0.002, "experience_budget_gb": 2e-5}
    collected = command("collect", "--root_dir=root", code=1, **settings)
    assert "has room for about" in collected.output and "deletes nothing" in collected.output
    steps = stored_steps(runs.root_dir)
    assert steps == len(collected.commands) > 100
    assert f"holds {steps:,} steps" in collected.output


def test_a_kill_loses_neither_the_pretraining_nor_the_end_of_the_warm_up(runs):
    shown = store(runs.folder / "shown", layout_of(), episodes(layout_of(), 4))
    settings = {"prior_data": shown, "pretrain_updates": 20, "initial_collect_steps": 100}
    lines = [f"TrainerConfig.{name} = {value!r}" for name, value in settings.items()]
    lines += ["TrainerConfig.unroll_step_interval = 0.02", "create_environment.env_kwargs = {'log': 'motor'}"]
    (runs.folder / "cue.gin").write_text(CONF + "\n".join(lines))
    run, motor = runs.command("--conf=cue.gin", "--root_dir=root"), runs.folder / "motor"
    run.wait_for(lambda: motor.exists() and motor.read_text(), "a command")
    first = torch.load(checkpoint_paths(runs.root_dir)[0], weights_only=True)
    assert first["learner"]["pretrained"] == 20
    run.wait_for(lambda: max(checkpoint_paths(runs.root_dir)), "a second checkpoint").kill()
    counters = newest_checkpoint(runs.root_dir)["counters"]
    assert counters["updates"] and counters["seconds"] < 60


def test_a_stored_residual_run_resumes_with_a_stored_collection(runs):
    """The fixture holds XQC on a trained base whose folder is gone. Never change it."""
    shutil.copytree(FIXTURES / "head_start_v1", runs.folder, dirs_exist_ok=True)
    before = json.loads((runs.folder / "residual/summary.json").read_text())
    settings = [
        f"--conf_param=TrainerConfig.{each}" for each in ("num_env_steps=30", "prior_data='collection'")
    ]
    resumed = runs.command("--conf=residual/conf_001/residual.gin", "--root_dir=residual", *settings).finish()
    after = json.loads((runs.folder / "residual/summary.json").read_text())
    assert "Prior data: 10 steps" in resumed.output
    assert after["replay_steps"] == 30
    assert after["base_return"] == before["base_return"] < 0
    assert after["residual_share"] >= before["residual_share"] > 0
