"""A policy that collapses, as the motor sees it. Each run is in sync mode, so its steps are exact."""

import pytest
from run_files import newest_checkpoint, stored_rows

pytestmark = pytest.mark.system

MODULE = """
import gymnasium as gym, numpy as np, torch
from fake_policies import CountingAlgorithm
from alf_async import configurable
from alf_async.algorithms import Update

@configurable
class Spoiling(CountingAlgorithm):
    '''An update makes its action 1 from step 600 until step `spoils_at`, and otherwise 0.'''

    trainer_defaults = {"keep_progress": True}

    def __init__(self, task, spoils_at=2250):
        super().__init__(task)
        self._spoils_at, self._steps = spoils_at, 0

    def follow_schedule(self, progress):
        self._steps = progress.env_steps

    def update(self, batch):
        self.policy.count.data.fill_(600 <= self._steps < self._spoils_at)
        return Update({})

    def update_critics(self, batch):
        self.policy.count.data.fill_(0)  # as critics move an encoder that they share with the policy
        return Update({})

@configurable
class Paying(gym.Env):
    '''It pays for an action of 1, and from step `changes_at` a little for an action of 0 instead.'''

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(
        self, episode=100, changes_at=10**9, noise=0.0, offset=0.0, helps_at=10**9, falls=(), consolation=0.2
    ):
        self._episode, self._changes_at, self._noise, self._offset = episode, changes_at, noise, offset
        self._steps, self._random = 0, np.random.default_rng(0)
        self._helps_at, self._falls, self._consolation = helps_at, falls, consolation

    def reset(self, **_):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._steps += 1
        with open("motor", "a") as log:
            log.write(f"{action[0]:.0f}")
        reward = float(action[0] if self._steps < self._changes_at else self._consolation * (1 - action[0]))
        reward += self._offset + self._noise * self._random.normal()
        info = {"intervene_action": action} if self._steps > self._helps_at else {}
        ends = self._steps in self._falls, self._steps % self._episode == 0
        return np.zeros(1, np.float32), reward, *ends, info

gym.register("Paying-v0", Paying)
"""


def train(runs, steps, spoils_at=2250, env=None, **settings):
    (runs.folder / "spoiling.py").write_text(MODULE)
    lines = [
        "import spoiling",
        "create_environment.env_name = 'spoiling:Paying-v0'",
        f"create_environment.env_kwargs = {env or {}}",
        "TrainerConfig.algorithm_ctor = @Spoiling",
        f"Spoiling.spoils_at = {spoils_at}",
    ]
    sync = {"async_unroll": False, "unroll_step_interval": 0, "unroll_length": 25}
    run = runs.train(*lines, num_env_steps=steps, **sync | settings).finish()
    final = float(newest_checkpoint(run.root_dir)["agent"]["algorithm.policy.count"])
    return run, (runs.folder / "motor").read_text(), final


@pytest.mark.parametrize("offset", [0, -1.5], ids=["rewards", "costs"])
def test_the_best_policy_drives_in_place_of_one_that_has_collapsed(runs, offset):
    run, motor, final = train(runs, 3900, env={"offset": offset})
    assert set(motor[700:2250]) == set(motor[3100:]) == {"1"} and set(motor[2300:3000]) == {"0"}
    assert (final, run.summary["collapses"]) == (1, 1)
    assert run.output.count("The policy has collapsed") == 1 and "was put back: 1" in run.output
    assert len(stored_rows(run.root_dir)) >= 3900


def test_it_learns_on_after_its_trial_and_is_put_back_again(runs):
    run, motor, _ = train(runs, 5500)
    assert set(motor[3100:4100]) == set(motor[5300:]) == {"1"} and set(motor[4200:5100]) == {"0"}
    assert run.summary["collapses"] == 2


def test_a_run_does_not_end_on_a_collapse_that_its_last_episodes_show(runs):
    run, motor, final = train(runs, 2700, spoils_at=2050, evaluate=True, eval_interval=10**6)
    assert set(motor[2100:2700]) == {"0"} and set(motor[2700:]) == {"1"}
    assert (final, run.summary["eval_return"]) == (1, 100)


def test_after_the_plant_has_changed_the_newer_policy_is_given_back(runs):
    run, motor, final = train(runs, 5500, env={"changes_at": 2250})
    assert set(motor[3100:4100]) == {"1"} and set(motor[4200:]) == {"0"}
    assert (final, run.summary["collapses"]) == (
        0,
        1,
    ) and "task may have changed" in run.output


def test_a_best_that_does_not_repeat_itself_gives_way_to_the_newer_policy(runs):
    """From step 2,250 on, neither earns anything."""
    run, motor, _ = train(runs, 5000, env={"changes_at": 2250, "consolation": 0})
    assert set(motor[3100:4100]) == {"1"} and set(motor[4200:]) == {"0"} and "was lucky" in run.output


def test_a_task_without_episodes_is_judged_by_its_rewards(runs):
    """Neither an early fall nor the one that comes with the collapse makes it lose track."""
    _, motor, final = train(runs, 9000, spoils_at=7050, env={"episode": 10**9, "falls": (50, 7300)})
    assert set(motor[7100:7700]) == {"0"} and set(motor[8400:]) == {"1"} and final == 1


def test_a_policy_learns_on_if_a_person_helps_in_all_of_its_trial(runs):
    _, motor, _ = train(runs, 4500, env={"helps_at": 3010})
    assert set(motor[3100:4100]) == {"1"} and set(motor[4200:]) == {"0"}


@pytest.mark.parametrize(("spoils_at", "ends_on"), [(3100, 1), (3500, 0)], ids=["two", "one"])
def test_of_long_episodes_two_poor_ones_at_the_end_are_a_collapse(runs, spoils_at, ends_on):
    assert train(runs, 4000, spoils_at=spoils_at, env={"episode": 500})[2] == ends_on


def test_an_early_fall_of_a_new_policy_is_left_to_it_until_half_of_the_run(runs):
    _, motor, _ = train(runs, 8000)
    assert set(motor[2300:3900]) == {"0"} and set(motor[4600:5000]) == {"1"}


def test_noisy_returns_are_no_collapse(runs):
    run, _, _ = train(runs, 8000, spoils_at=10**9, env={"noise": 30.0})
    assert run.summary["collapses"] == 0


def test_a_policy_that_has_gained_nothing_has_nothing_to_lose(runs):
    """It pays a little at first, and then five times as much for trying something."""
    run, _, _ = train(runs, 3000, spoils_at=10**9, env={"changes_at": 0, "offset": -0.25})
    assert run.summary["collapses"] == 0


def test_it_can_be_turned_off(runs):
    run, motor, final = train(runs, 3900, keep_progress=False)
    assert set(motor[2300:]) == {"0"} and (final, run.summary["collapses"]) == (0, 0)
