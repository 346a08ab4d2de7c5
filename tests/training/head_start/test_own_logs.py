"""From a user's arrays to prior data, and from there to a pretrained policy with a verdict."""

import signal
import sys
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from run_files import newest_checkpoint, stored_rows, stored_steps
from training.head_start.cues import Cue

import alf_async as alf

CUE = {"observation_space": Cue.observation_space, "action_space": Cue.action_space, "step_interval": 0}
NESTED = {
    "observation_space": spaces.Dict(arm=spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.Discrete(3)])),
    "action_space": spaces.Box(-9, 9, (1,)),
    "step_interval": 0.02,
}


def episode(seed=0, steps=5, act=lambda cue, random: 12 + cue):
    random = np.random.default_rng(seed)
    cue = random.choice([-1.0, 1.0], steps + 1)
    observation = np.stack([cue, np.arange(steps + 1)], 1)
    return {
        "observation": observation,
        "action": act(cue[:-1], random),
        "reward": np.ones(steps),
        "terminated": False,
    }


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=1, max_size=4))
def test_what_is_written_is_what_was_given_as_arrays_or_step_by_step(tmp_path_factory, episodes):
    def made(steps, terminated, is_by_step):
        places, grips = np.arange(2 * steps + 2).reshape(-1, 2) / 4, np.arange(steps + 1) % 3
        by_step = [{"arm": each} for each in zip(places, grips, strict=True)]
        observation = by_step if is_by_step else {"arm": (places, grips)}
        counts = list(range(1, steps + 1))
        return {"observation": observation, "action": counts, "reward": counts, "terminated": terminated}

    alf.write_episodes(
        folder := tmp_path_factory.mktemp("logs"), (made(*each) for each in episodes), **NESTED
    )
    rows, ages = stored_rows(folder), np.concatenate([np.arange(steps + 1) for steps, *_ in episodes])
    assert stored_steps(folder) == sum(steps for steps, *_ in episodes)
    assert rows["reward"].tolist() == rows["prev_action"][:, 0].tolist() == ages.tolist()
    assert (rows["observation/arm/0"][:, 0] == ages / 2).all() and (
        rows["observation/arm/1"] == ages % 3
    ).all()
    assert rows["discount"][rows["step_type"] == 2].tolist() == [not ended for _, ended, _ in episodes]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"observation": np.zeros((5, 2))}, "observation has 5 entries instead of 6. An episode needs T"),
        ({"observation": np.zeros((6, 3))}, r"observation has shape \(6, 3\)"),
        ({"observation": [[0, 0]] * 5 + [[0]]}, "observation has steps of different shapes"),
        ({"observation": np.full((6, 2), np.nan)}, "observation is not finite"),
        ({"action": np.ones(6)}, "action has 6 entries instead of 5"),
        ({"action": ["up"] * 5}, "action is not numeric"),
        ({"reward": [0, 0, np.inf, 0, 0]}, "reward is not finite in step 2"),
        ({"action": np.full(5, 1e6)}, "action is 1e.06, far outside"),
        ({"reward": [0, [0, 0], 0, 0, 0]}, "reward has steps of different shapes"),
        ({"terminated": np.nan}, "terminated is not finite"),
        ({"reward": []}, "reward holds no steps"),
        ({"reward": 1.0}, "reward holds no steps"),
        ({"terminated": "no"}, "terminated is not numeric"),
        ({"action": None, "actions": np.ones(5)}, "action is missing. Is it 'actions'"),
    ],
)
def test_a_fault_names_its_episode_and_field_and_leaves_nothing(tmp_path, changes, complaint):
    faulty = {key: value for key, value in (episode() | changes).items() if value is not None}
    with pytest.raises(alf.ConfError, match=f"In episode 1, counted from 0, {complaint}"):
        alf.write_episodes(tmp_path / "logs", [episode(), faulty], **CUE)
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_and_no_episode_is_no_data(tmp_path):
    alf.write_episodes(tmp_path / "logs", [episode()], **CUE)
    for name, episodes, complaint in [
        ("logs", [episode()], "exists"),
        ("a", [], "no episode"),
        ("b", episode(), "a list"),
    ]:
        with pytest.raises(alf.ConfError, match=complaint):
            alf.write_episodes(tmp_path / name, episodes, **CUE)
    assert stored_steps(tmp_path / "logs") == 5 and len(list(tmp_path.iterdir())) == 1


def test_it_holds_one_episode_at_a_time(tmp_path):
    tracemalloc.start()
    alf.write_episodes(tmp_path / "logs", (episode(steps=1000) for _ in range(100)), **CUE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored_rows(tmp_path / "logs").nbytes / 5


@pytest.fixture
def command(runs):
    """Starts `pretrain` or `train` on Cue, whose file `motor` exists once the env has been opened."""

    def start(name, *lines, updates=150):
        conf = [
            "import training.head_start.cues",
            "create_environment.env_name = 'Cue-v0'",
            "create_environment.env_kwargs = {'log': 'motor'}",
            "TrainerConfig.algorithm_ctor = @XqcAlgorithm",
            "XqcAlgorithm.actor_hidden_sizes = (32,)",
            "XqcAlgorithm.critic_hidden_sizes = (32,)",
            "TrainerConfig.mini_batch_size = 32",
            "TrainerConfig.prior_data = 'logs'",
            f"TrainerConfig.pretrain_updates = {updates}",
            "TrainerConfig.num_env_steps = 30",
            "TrainerConfig.random_seed = 1",
        ]
        (runs.folder / "run.gin").write_text("\n".join([*conf, *lines]))
        return runs.start(
            [sys.executable, "-m", f"alf_async.{name}", "--conf=run.gin", f"--root_dir={runs.root_dir}"]
        )

    return start


def test_a_policy_is_pretrained_without_the_env_and_train_goes_on_from_it(runs, command):
    alf.write_episodes(runs.folder / "logs", map(episode, range(40)), **CUE)
    first = command("pretrain").finish()
    summary = first.summary
    assert "On 20 steps that it was not shown" in first.output and "It is fit to try" in first.output
    assert (
        summary["held_out_error"] < 0.15 < summary["trivial_error"] and not (runs.folder / "motor").exists()
    )

    second = command("train").finish()
    cues, commands = np.loadtxt(runs.folder / "motor").T
    assert np.abs(commands - 12 - cues).mean() < 0.35 and "It is fit to try" in second.output
    assert second.summary["held_out_error"] == pytest.approx(summary["held_out_error"])
    assert "has moved its plant" in command("pretrain").finish(2).output


def test_what_was_only_learned_by_heart_is_not_fit_to_drive(runs, command):
    logs = (episode(seed, act=lambda cue, random: random.uniform(10, 14, len(cue))) for seed in range(200))
    alf.write_episodes(runs.folder / "logs", logs, **CUE)
    output = command("train").finish().output
    assert "It is NOT fit to drive" in output and "always giving the usual action" in output


@pytest.mark.parametrize("lively", [0, 1])
def test_a_policy_is_not_judged_by_an_episode_in_which_nothing_happens(runs, command, lively):
    def shown(seed):
        if seed % 2 == lively:
            return episode(seed, steps=30)
        return episode(steps=30, act=lambda cue, random: 12 + 0 * cue) | {"observation": np.zeros((31, 2))}

    alf.write_episodes(runs.folder / "logs", map(shown, range(10)), **CUE)
    assert command("pretrain", updates=10).finish().summary["trivial_error"] == pytest.approx(0.5)


def test_quiet_episodes_are_held_out_as_often_as_they_were_shown(runs, command):
    """In a third of them the controller is idle, for a reason that the observation lacks."""
    idle = {"act": lambda cue, random: 12 + 0 * cue}
    logs = (episode(seed, **({} if seed % 3 else idle)) for seed in range(600))
    alf.write_episodes(runs.folder / "logs", logs, **CUE)
    assert command("pretrain", updates=10).finish().summary["trivial_error"] == pytest.approx(1 / 3, abs=0.08)


def test_too_few_steps_to_hold_any_out_get_a_warning(runs, command):
    alf.write_episodes(runs.folder / "logs", [episode(steps=3)], **CUE)
    assert "too few to tell whether" in command("pretrain", updates=10).finish().output


def test_a_policy_of_positions_must_do_better_than_standing_still(runs, command):
    def creeping(seed):
        random = np.random.default_rng(seed)
        places = random.uniform(10.5, 13.5) + random.normal(0, 0.01, 6).cumsum()
        return episode() | {"observation": np.stack([places, 0 * places], 1), "action": places[1:]}

    wide = CUE | {"observation_space": spaces.Box(-20, 20, (2,))}
    alf.write_episodes(runs.folder / "logs", map(creeping, range(100)), **wide)
    assert "It is fit to try" in command("pretrain").finish().output
    held = command("pretrain", "create_environment.hold_action = 'observation[0:1]'").finish().output
    assert "standing still errs by" in held and "It is NOT fit to drive" in held


@pytest.mark.parametrize(("stages", "readings"), [("[]", 4), ("[@FrameStacker]", 4), ("[]", 8)])
def test_a_few_slow_paths_teach_an_arm_to_move_between_them(runs, command, stages, readings):
    """Without shifted poses, it errs by more than the whole motion. Readings 4 to 7 are the last command."""

    def guided(seed):
        sway, poses, commands = np.random.default_rng(seed).normal(0, 0.25, 4), [np.zeros(4)], []
        for _ in range(50):
            gap = [45, -50, 30, 0] - poses[-1]
            commands.append(poses[-1] + 2 * gap / np.abs(gap).max() + sway)
            poses.append((poses[-1] + commands[-1]) / 2)
        observation = np.hstack([poses, [poses[0], *commands]])[:, :readings]
        return episode(steps=50) | {"observation": observation, "action": np.stack(commands)}

    joints = {
        "observation_space": spaces.Box(-100, 100, (readings,)),
        "action_space": spaces.Box(-100, 100, (4,)),
    }
    alf.write_episodes(runs.folder / "logs", map(guided, range(5)), **CUE | joints)
    lines = (
        "create_environment.hold_action = 'observation[0:4]'",
        "XqcAlgorithm.actor_hidden_sizes = (64, 64)",
    )
    run = command("pretrain", *lines, f"TrainerConfig.data_transformer_ctor = {stages}", updates=1200)
    assert run.finish().summary["held_out_error"] < 0.01  # To stay at the pose errs by 0.0127.


def test_a_signal_keeps_what_was_pretrained(runs, command):
    alf.write_episodes(runs.folder / "logs", map(episode, range(10)), **CUE)
    run = command("pretrain", "TrainerConfig.checkpoint_interval = 0.2", updates=10**6)
    run.wait_for(lambda: any(runs.root_dir.glob("checkpoints/*.pt")), "a checkpoint").signal(signal.SIGINT)
    summary = run.finish(130).summary
    assert summary["status"] == "stopped" and "held_out_error" not in summary
    assert newest_checkpoint(runs.root_dir)["learner"]["pretrained"] == summary["pretrained"] > 0


def test_a_conf_without_pretraining_is_refused(runs, command):
    alf.write_episodes(runs.folder / "logs", [episode()], **CUE)
    assert (
        "pretrain_updates" in command("pretrain", updates=0).finish(2).output and not runs.root_dir.exists()
    )
