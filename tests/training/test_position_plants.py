"""Every way in which a policy comes to drive a plant that takes positions, judged by the motors' own logs."""

import json
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from arms import HIGH, LOW, SAG, Arm, CountingArm, events, largest_share, sent
from commands import Runs, export_policy
from run_files import amend_checkpoint, newest_checkpoint

from alf_async import AsyncUnroller, ConfError, create_algorithm

SHARE = 0.01 + 1e-6  # the default limit at 200 Hz
LEASH = 0.04 + 1e-6
HOLDS = {
    "place": ["create_environment.hold_action = 'observation[1:3]'"],
    "function": ["create_environment.hold_action = @arms.hold"],
    "method": ["create_environment.env_factory = @HoldingArm"],
}


def arm_flags(folder, **env):
    return [f"--conf_param=create_environment.env_kwargs={ {'folder': str(folder), 'episode': 40, **env} }"]


def command(runs, name, *flags, code=0):
    return runs.start([sys.executable, "-m", f"alf_async.{name}", *map(str, flags)]).finish(code)


def drive(runs, name, label, *lines, algorithm="Xqc", env=None, flags=(), code=0, **settings):
    """Runs a command on a conf. Returns it, with the folder of the motors' logs as `motors`."""
    usual = {"num_env_steps": 130, "unroll_step_interval": 0.005, "initial_collect_steps": 50}
    usual |= {"mini_batch_size": 8, "compile_updates": False, "learner_threads": 1, "random_seed": 1}
    conf = ["import arms", "create_environment.env_factory = @Arm"]
    conf += [f"TrainerConfig.algorithm_ctor = @{algorithm}Algorithm"]
    conf += [f"{algorithm}Algorithm.{part}_hidden_sizes = (16,)" for part in ("actor", "critic")]
    conf += [f"TrainerConfig.{key} = {value!r}" for key, value in (usual | settings).items()]
    (path := runs.folder / f"{label}.gin").write_text("\n".join([*conf, *lines]))
    motors = runs.folder / f"{label} motors"
    root = [] if name == "check" else [f"--root_dir={runs.folder / label.rstrip('2')}"]
    run = command(runs, name, f"--conf={path}", *root, *arm_flags(motors, **env or {}), *flags, code=code)
    run.motors = motors
    return run


def assert_gentle(motors, share=SHARE, least=100):
    assert len(sent(motors, "command")) >= least
    assert 0 < largest_share(motors) <= share and largest_share(motors, "pose") <= LEASH


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Under a tighter limit than the default, with each of the two forms in which a pose is exported."""
    runs = Runs(tmp_path_factory.mktemp("trained"))
    for hold in ("place", "function"):
        assert_gentle(
            drive(runs, "train", hold, *HOLDS[hold], unroll_max_action_change=0.9).motors, 0.005 + 1e-6
        )
    return runs.folder


@pytest.mark.parametrize("seed", range(5))
def test_each_algorithm_explores_from_where_the_plant_stands(runs, seed):
    chance, algorithm = random.Random(seed), ["Xqc", "Sac", "Td3", "Ppo", "Sac"][seed]
    lines, settings = HOLDS[[*HOLDS][seed % 3]], {"async_unroll": chance.random() < 0.5}
    if seed == 4:
        lines = [*lines, "create_environment.env_factory = @pair_of_arms"]
    elif chance.random() < 0.5:
        lines = [*lines, "TrainerConfig.data_transformer_ctor = @ActionHistory"]
    run = drive(runs, "train", "run", *lines, algorithm=algorithm, **settings)
    assert_gentle(run.motors)
    first_episode = np.array([each["command"] for each in events(run.motors)[-1][1:41]])
    assert (
        np.abs(first_episode - first_episode[0]) / (HIGH - LOW)
    ).max() < 0.2  # nothing draws it to the middle
    summary = json.loads((runs.folder / "run" / "summary.json").read_text())
    assert summary["updates"] > 0 and "The plant was stopped safely" in run.output


def test_a_joint_is_not_thrown_back_and_forth_unless_smoothness_is_off(runs):
    def reversals(label, *lines):
        settings = {"async_unroll": False, "initial_collect_steps": 1000, "env": {"episode": 130}}
        lines = *HOLDS["place"], "XqcAlgorithm.noise_color = 'white'", *lines
        steps = np.diff(sent(drive(runs, "train", label, *lines, **settings).motors, "command")[:, 0])
        return np.count_nonzero(np.diff(np.sign(steps[np.abs(steps) > 1e-4])))

    assert 0 < reversals("smooth") < reversals("free", "XqcAlgorithm.smoothness = 0") / 3


def test_a_run_that_has_learned_nothing_forgets_the_calm_command_of_its_last_launch(runs):
    drive(runs, "train", "run", "create_environment.safe_action = [-100, 0]", num_env_steps=5)
    commands = sent(drive(runs, "train", "run2", *HOLDS["place"], num_env_steps=45).motors, "command")
    assert (np.abs(commands - commands[0]) / (HIGH - LOW)).max() < 0.1


@pytest.mark.parametrize("name", ["train", "collect", "check"])
def test_a_conf_that_does_not_say_what_is_calm_is_refused_before_a_reset(runs, name):
    run = drive(runs, name, "run", code=2)
    assert "create_environment.hold_action = 'observation[" in run.output
    assert [each["event"] for each in events(run.motors)[0]] == ["close"]


def test_the_preflight_is_as_gentle_and_its_stand_in_moves_nothing(runs):
    slow = {"unroll_step_interval": 0.1, "flags": ["--seconds=1"], "unroll_max_action_change": 1.8}
    assert_gentle(drive(runs, "check", "moves", *HOLDS["place"], **slow).motors, least=10)
    run = drive(
        runs, "check", "stands", *HOLDS["function"], **slow | {"flags": ["--seconds=1", "--stand_in"]}
    )
    assert "holding its last position" in run.output and not len(sent(run.motors, "command"))


def test_a_joint_stays_where_a_person_lets_go_of_it(runs):
    run = drive(runs, "collect", "run", *HOLDS["method"], env={"helped": (3, 4, 5)}, num_env_steps=30)
    assert [each["event"] for each in events(run.motors)[0]].count("person") == 3
    assert len(sent(run.motors, "command")) == 27 and largest_share(run.motors) == 0


def test_a_plan_that_comes_late_goes_on_from_the_pose(runs):
    settings = {"unroll_chunk_length": 12, "unroll_max_action_change": 1000, "async_unroll": True}
    lines = [*HOLDS["place"], "TrainerConfig.base_policy = @slow_plan"]
    run = drive(runs, "collect", "run", *lines, **settings)
    assert "have run out" in run.output and len(sent(run.motors, "command")) == 130
    assert np.abs(sent(run.motors, "command") - sent(run.motors, "before")).max() <= 1 + SAG + 1e-4


@pytest.mark.system
@pytest.mark.parametrize("setting", ["base_policy", "init_from"])
def test_another_run_keeps_the_limit_and_needs_the_hold_action(runs, trained, setting):
    settings = {setting: str(trained / "place"), "base_episodes": 1, "residual_phase_in_steps": 5}
    refused = drive(runs, "train", "run", "create_environment.safe_action = 0", code=2, **settings)
    assert "was trained with a hold_action" in refused.output and not len(sent(refused.motors, "command"))
    assert_gentle(drive(runs, "train", "run2", *HOLDS["method"], **settings).motors, 0.005 + 1e-6)
    resumed = drive(runs, "train", "run22", *HOLDS["method"], num_env_steps=240, **settings)
    assert_gentle(resumed.motors, 0.005 + 1e-6)


def test_each_run_of_a_sweep_starts_from_the_pose(runs):
    run = drive(runs, "sweep", "sweep", *HOLDS["function"], flags=["--seeds=2"], num_env_steps=60)
    assert len(events(run.motors)) == 2
    assert_gentle(run.motors)


@pytest.mark.parametrize(("hold", "name"), [("place", "arm.onnx"), ("function", "arm.pt2")])
def test_play_and_an_export_send_the_same_and_do_not_push_into_a_wall(runs, trained, hold, name):
    """The wall trembles for 30 steps, and then forces the joint back."""
    root = pushing(shutil.copytree(trained / hold, runs.root_dir), elements=1)
    played, walls = runs.folder / "played", {"wall": [-85.0, -86.5] * 15 + [-87.0, -87.5, -88.0, -88.5]}
    command(runs, "play", f"--root_dir={root}", "--num_episodes=1", *arm_flags(played, **walls))
    assert_gentle(played, 0.005 + 1e-6, least=40)
    pushed = sent(played, "command")[:, 0]
    assert (np.diff(pushed[:31]) >= 0).all() and pushed[30] == pytest.approx(-85 + 0.03 * 200)
    assert pushed[-1] == pytest.approx(-88.5 + 0.04 * 200)

    output = export_policy(root, runs.folder / name)
    assert ("give its action as hold_action" in output) == (hold == "function")
    drive_by_export(Arm(runs.folder / "exported", **walls), runs.folder / name)
    assert sent(runs.folder / "exported", "command") == pytest.approx(sent(played, "command"), abs=0.01)


def test_an_export_leashes_a_joint_that_is_stuck_from_the_start_and_not_a_wheel(runs):
    drive(runs, "train", "run", *HOLDS["method"], env={"wheel": True})
    root = pushing(runs.folder / "run", elements=3)
    export_policy(root, runs.folder / "arm.pt2")
    program = torch.export.load(runs.folder / "arm.pt2")
    module, state = program.module(), program.example_inputs[0][1]
    for _ in range(120):
        action, state = module(torch.zeros(3), state, torch.zeros(3))
    assert action.tolist() == pytest.approx([*(0.03 * (HIGH - LOW)), 5])


def test_play_and_an_export_send_the_same_whole_numbers_at_a_wall(runs):
    drive(runs, "train", "run", *HOLDS["place"], "create_environment.env_factory = @CountingArm")
    root = pushing(runs.folder / "run", elements=2)
    played = runs.folder / "played"
    command(runs, "play", f"--root_dir={root}", "--num_episodes=1", *arm_flags(played, wall=-85.0))
    export_policy(root, runs.folder / "arm.onnx")
    drive_by_export(CountingArm(runs.folder / "exported", wall=-85.0), runs.folder / "arm.onnx")
    assert sent(runs.folder / "exported", "command").tolist() == sent(played, "command").tolist()
    assert sent(played, "command")[-1].tolist() == [-85 + 7, 180]


def pushing(root, elements):
    """Sets the checkpoint's actor to push the first elements up as fast as it may."""
    state = newest_checkpoint(root)
    [*_, bias] = (key for key in state["agent"] if ".policy.actor." in key and key.endswith("bias"))
    state["agent"][bias][:elements], state["agent"]["algorithm.policy.reach"] = 1e3, torch.tensor(1.0)
    amend_checkpoint(root, **state)
    return root


def drive_by_export(arm, path):
    act, (observation, _) = exported(path), arm.reset()
    for _ in range(40):
        observation, *_ = arm.step(act(observation))


def exported(path):
    if path.suffix == ".onnx":
        import onnxruntime

        session, state = onnxruntime.InferenceSession(path), {}
        names = [output.name for output in session.get_outputs()]

        def act(observation):
            outputs = dict(zip(names, session.run(names, {"observation": observation} | state), strict=True))
            state.update({name.removeprefix("next_"): outputs[name] for name in names if name != "action"})
            return outputs["action"]

        return act
    program = torch.export.load(path)
    module, states = program.module(), [program.example_inputs[0][1]]

    def act(observation):
        action, states[0] = module(torch.tensor(observation), states[0], torch.tensor(observation[1:]))
        return action.numpy()

    return act


def test_weights_that_give_steps_do_not_load_into_a_module_that_gives_positions(trained):
    stored = newest_checkpoint(trained / "place")
    with AsyncUnroller.from_conf(
        trained / "place.gin", [arm_flags(trained / "own")[0].partition("=")[2]]
    ) as own:
        agent = create_algorithm(own.observation_space, own.action_space)
        with pytest.raises(ConfError, match="Give their run as base_policy"):
            agent.load_state_dict(stored["agent"])
