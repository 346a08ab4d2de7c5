"""Plants that take positions, under a policy that would throw them. The motors' own logs are the judge."""

import random
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from arms import (
    HIGH,
    HOMES,
    LOW,
    Arm,
    EarlyArm,
    HoldingArm,
    HoldingEarlyArm,
    events,
    hold,
    hold_with_wheel,
    largest_share,
    pair_of_arms,
    sent,
)
from fakes import FakeClock
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from motors import Smooths
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, ConfError, StepType, UnrollerError
from alf_async.envs.delay import ActionDelay
from alf_async.envs.wall_clock import WallClock

DEFAULT_SHARE = 0.02 + 1e-6  # at 50 Hz


class Wild(torch.nn.Module):
    """It swings between the bounds, whatever they are."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self._size = action_space.shape[0]

    def forward(self, observation):
        return (torch.rand(len(observation), self._size) - 0.4) * 1e4


def drive(env, steps=12, kind=SyncUnroller, **options):
    options |= {"clock": FakeClock()} if kind is SyncUnroller else {}
    with kind(env, Wild, step_interval=0.02, **options) as unroller:
        unroller.update_parameter({})
        rows = unroller.gather_unroll_results(steps).rows
    return unroller, rows


class Pushing(Wild):
    def forward(self, observation):
        return torch.full((len(observation), self._size), 1e4)


@pytest.mark.parametrize("limit", [2, 8, 20])
def test_a_command_does_not_copy_the_tremor_of_a_blocked_joint_at_any_limit(tmp_path, limit):
    env = partial(HoldingArm, tmp_path, episode=60, wall=[-85.0, -86.0] * 30)
    options = {"step_interval": 0.02, "max_action_change": limit, "takes_steps": True, "clock": FakeClock()}
    with SyncUnroller(env, Pushing, **options) as unroller:
        unroller.update_parameter({})
        unroller.gather_unroll_results(50)
    pushed = sent(tmp_path, "command")[:, 0]
    assert (np.diff(pushed) >= 0).all() and pushed[-1] == pytest.approx(-85 + max(limit, 6))


class Case(NamedTuple):
    hold: str
    wheel: bool
    is_early: bool
    wrapper: str
    batch: str
    limit: float | None
    has_base: bool
    helped: tuple
    ending: str
    at: int

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        pick, flip = chance.choice, lambda share: chance.random() < share
        batch = pick(["one", "two", "agents", *AutoresetMode.__members__])
        hold = pick(["place", "function", *["method"] * (batch != "agents")])
        wrappers = ["", "delay", "clock", *["rescale", "normalize"] * (hold == "method")]
        wrapper = "" if batch == "agents" else pick(wrappers)
        has_base = batch != "agents" and flip(0.3)
        limit = pick([None, 1.5]) if wrapper != "rescale" else None
        helped = pick([(), (2, 3)]) if not wrapper else ()
        ending, at = pick(["stop", "pause", "resume", "raise"]), chance.randint(1, 16)
        return cls(
            hold,
            hold != "place" and flip(0.5),
            flip(0.4),
            wrapper,
            batch,
            limit,
            has_base,
            helped,
            ending,
            at,
        )

    def one_env(self, folder, clock):
        arguments = {"wheel": self.wheel, "helped": self.helped}
        arguments["fails_at"] = self.at + 1 if self.ending == "raise" else None
        if self.batch == "agents":
            return pair_of_arms(folder, **arguments)
        kinds = (HoldingArm, HoldingEarlyArm) if self.hold == "method" else (Arm, EarlyArm)
        env = kinds[self.is_early and self.wrapper != "clock"](folder, **arguments)
        wrappers = {
            "delay": partial(ActionDelay, steps=2),
            "clock": partial(WallClock, dt=0.02, clock=clock),
            "rescale": partial(
                gym.wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1)
            ),
            "normalize": gym.wrappers.NormalizeObservation,
        }
        return wrappers[self.wrapper](env) if self.wrapper else env

    def env(self, folder, clock):
        if self.batch not in AutoresetMode.__members__:
            return self.one_env(folder, clock)
        members = [partial(self.one_env, folder, clock)] * 2
        return SyncVectorEnv(members, autoreset_mode=AutoresetMode[self.batch])

    def run(self, folder):
        holds = {"place": "observation[1:3]", "function": hold_with_wheel if self.wheel else hold}
        options = {"hold_action": holds.get(self.hold), "max_action_change": self.limit}
        options |= {
            "num_envs": 1 + (self.batch == "two"),
            "step_interval": 0.02,
            "clock": (clock := FakeClock()),
        }
        options |= {"base_policy": lambda _: np.zeros(2 + self.wheel)} if self.has_base else {}

        def act(module, observation):
            return module(observation["observation"] if self.has_base else observation)

        unroller = SyncUnroller(partial(self.env, folder, clock), Wild, act, **options)
        try:
            with unroller:
                unroller.update_parameter({})
                unroller.gather_transitions(self.at * unroller.num_envs)
                if self.ending in ("pause", "resume"):
                    unroller.pause()
                    self.assert_at_rest(folder, unroller.outcomes()[0].name)
                if self.ending == "resume":
                    unroller.resume()
                if self.ending in ("resume", "raise"):
                    unroller.gather_transitions(20)
                    unroller.gather_transitions(20)
        except UnrollerError as error:
            assert self.ending == "raise" and "The bus is down" in str(error), self
        return unroller.outcomes()[0].name

    def assert_at_rest(self, folder, outcome):
        if outcome == "STOP_IN_DOUBT":  # between two episodes, a parallel env takes no command for a wheel
            assert self.batch == "agents" and self.wheel and len(sent(folder, "command")) >= 10, self
            return
        assert outcome == "STOPPED", self
        for log in events(folder) if self.wrapper != "clock" else ():  # that simulator takes no further step
            moves = [each for each in log if each["event"] != "close"]
            assert abs(moves[-1].get("wheel", 0)) < 1e-5, self


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_no_command_is_a_jump_from_the_start_to_the_stop(tmp_path, first):
    for seed in range(first, first + 100):
        case, folder = Case.drawn(seed), tmp_path / str(seed)
        outcome = case.run(folder)
        if not len(sent(folder, "command")):
            continue  # a simulator on its own clock may fail before its first command
        # A stop gets its wheel's command past a delay, and with it the positions that were on their way.
        steps_at_once = 3 if case.wrapper == "delay" and case.wheel else 1
        assert largest_share(folder) <= steps_at_once * (
            case.limit / 180 + 1e-6 if case.limit else DEFAULT_SHARE
        ), case
        if case.ending != "raise":
            case.assert_at_rest(folder, outcome)


@pytest.mark.system
def test_env_workers_and_a_restart_start_from_the_pose_too(tmp_path):
    env = partial(HoldingArm, tmp_path, wheel=True, fails_at=9)
    options = {"num_envs": 2, "env_processes": True, "max_restarts": 1, "max_env_steps": 28}
    unroller, rows = drive(env, 32, AsyncUnroller, **options)
    assert len(events(tmp_path)) == 4 and DEFAULT_SHARE - 1e-5 < largest_share(tmp_path) <= DEFAULT_SHARE
    assert [log[-2]["wheel"] for log in events(tmp_path)] == [0] * 4
    assert unroller.outcomes()[0].name == "STOPPED"
    first = rows[rows["step_type"] == StepType.FIRST]
    assert np.array_equal(first["prev_action"][:, :2], first["observation"][:, 1:])


def test_a_stop_leaves_the_last_command_in_force_and_not_the_pose_that_has_sagged(tmp_path):
    _, rows = drive(partial(Arm, tmp_path, wheel=True), 5, hold_action=hold_with_wheel)
    *_, last, stop = sent(tmp_path, "command").tolist()
    assert stop == last == rows["prev_action"][-1, :2].tolist()
    assert sent(tmp_path, "wheel")[-2] != 0 == sent(tmp_path, "wheel")[-1]


@pytest.mark.parametrize("hold_action", [hold_with_wheel, None])
def test_a_joint_that_has_never_moved_is_a_position_too(tmp_path, hold_action):
    class Stuck(HoldingArm):
        def _observe(self):
            return np.float32([self._age, *HOMES[1]])

    def env():
        return gym.wrappers.TimeLimit(Stuck(tmp_path, episode=50, wheel=True), 50)

    drive(env, hold_action=hold_action, max_env_steps=20, steps=100)
    assert largest_share(tmp_path) <= DEFAULT_SHARE and sent(tmp_path, "wheel")[-1] == 0


def test_a_stop_sends_no_old_command_to_an_env_that_has_reset_itself(tmp_path):
    members = [partial(Arm, tmp_path, episode, wheel=True) for episode in (7, 50)]
    env = partial(SyncVectorEnv, members, autoreset_mode=AutoresetMode.SAME_STEP)
    unroller, _ = drive(env, 100, hold_action=hold_with_wheel, max_env_steps=14)
    assert largest_share(tmp_path) <= DEFAULT_SHARE
    assert events(tmp_path)[1][-2]["wheel"] == 0 and unroller.outcomes()[0].name == "STOP_IN_DOUBT"


def test_a_delay_that_cannot_be_told_of_the_hold_action_is_refused(tmp_path):
    env = partial(AsyncVectorEnv, [lambda: ActionDelay(Arm(tmp_path), 2)])
    with pytest.raises(ConfError, match="inside an AsyncVectorEnv"):
        drive(env, hold_action="observation[1:]")
    assert not len(sent(tmp_path, "command"))


def test_the_refusal_does_not_give_one_part_the_readings_of_another():
    class Still(gym.Env):
        observation_space = spaces.Dict(arm=box(-9, 9, 6), joint_speeds=ANYTHING)
        action_space = spaces.Dict(arm=SO_101, wheels=box(-1, 1, 2))

    with pytest.raises(ConfError, match="'arm': 'observation/arm', 'wheels': '<its place"):
        SyncUnroller(Still, torch.nn.Identity, max_action_change=0.1)


def test_a_stop_sends_an_arm_nothing_unless_there_is_a_safe_action(tmp_path):
    unroller, _ = drive(partial(Arm, tmp_path / "held"), 5, hold_action=hold)
    assert len(sent(tmp_path / "held", "command")) == 4 and "holding its last position" in unroller.stop_plan
    drive(partial(Arm, tmp_path / "parked"), 5, hold_action=hold, safe_action=[1, 2])
    assert sent(tmp_path / "parked", "command")[4:].tolist() == [[1, 2]]


@pytest.mark.parametrize(("interval", "share"), [(0.2, 0.04), (0.02, 0.02), (0.005, 0.01), (0, 0.02)])
def test_the_default_limit_follows_the_rate(tmp_path, interval, share):
    with SyncUnroller(
        partial(HoldingArm, tmp_path), Wild, step_interval=interval, clock=FakeClock()
    ) as unroller:
        unroller.update_parameter({})
        unroller.gather_transitions(5)
    assert largest_share(tmp_path) == pytest.approx(share, rel=1e-4)


@pytest.mark.parametrize("place", ["observation[1:]", " observation [ -2: ]", "observation[1, 2]"])
def test_a_place_may_be_written_in_several_ways(tmp_path, place):
    drive(partial(Arm, tmp_path), hold_action=place)
    assert largest_share(tmp_path) <= DEFAULT_SHARE


def test_each_part_of_a_dict_has_its_own_place_or_constant(tmp_path):
    def env():
        inner = Arm(tmp_path, wheel=True)
        parts = spaces.Dict(arm=spaces.Box(LOW, HIGH), wheel=spaces.Box(-5, 5, (1,)))
        inner = gym.wrappers.TransformAction(inner, lambda a: np.append(a["arm"], a["wheel"]), parts)
        seen = spaces.Dict(joints=spaces.Box(-999, 999, (2,)))
        return gym.wrappers.TransformObservation(inner, lambda o: {"joints": o[1:]}, seen)

    def act(module, observation):
        return {"arm": torch.zeros(1, 2), "wheel": torch.ones(1, 1)}

    places = {"arm": "observation/joints", "wheel": 0}
    with SyncUnroller(env, torch.nn.Identity, act, hold_action=places) as unroller:
        unroller.update_parameter({})
        unroller.gather_transitions(3)
    assert largest_share(tmp_path) <= DEFAULT_SHARE
    assert sent(tmp_path, "wheel") == pytest.approx([0.2, 0.4, 0.6, 0])


@pytest.mark.parametrize(
    ("env", "hold_action", "message"),
    [
        (Arm, "observation", r"does not give the 2 values.*'observation\[0:2\]'"),
        (Arm, "observation[7,8]", "does not give the 2 values"),
        (Arm, "pose[0:2]", r"has the entries \['observation'\]"),
        (Arm, [0, -50], "hold_action is outside its space"),
        (lambda folder: Smooths(HoldingArm(folder)), None, "Smooths stands between"),
        (lambda folder: gym.wrappers.ClipAction(HoldingArm(folder)), None, "has no bounds"),
    ],
)
def test_a_hold_action_that_cannot_work_is_refused_before_a_reset(tmp_path, env, hold_action, message):
    with pytest.raises(ConfError, match=message):
        drive(partial(env, tmp_path), hold_action=hold_action)
    assert [each["event"] for each in events(tmp_path)[0]] == ["close"]


@pytest.mark.parametrize(
    ("hold_action", "message"),
    [
        (lambda observation: observation[1:] * 57.3, "well outside the action space"),
        (lambda observation: observation, r"has shape \(3,\) instead of \(2,\)"),
        (lambda observation: [np.nan, 0], "not finite"),
    ],
)
def test_a_wrong_pose_ends_the_run_before_any_command(tmp_path, hold_action, message):
    with pytest.raises(UnrollerError, match=message):
        drive(partial(Arm, tmp_path), hold_action=hold_action)
    assert not len(sent(tmp_path, "command"))


def box(low, high, size=None):
    return spaces.Box(np.float32(np.full(size or len(low), low)), np.float32(np.full(size or len(low), high)))


ANYTHING = box(-np.inf, np.inf, 9)
SO_101 = box([-1.92, -1.75, -1.69, -1.66, -2.74, -0.17], [1.92, 1.75, 1.69, 1.66, 2.84, 1.75])


@pytest.mark.parametrize(
    ("seen", "acts", "line"),
    [
        (ANYTHING, SO_101, "'observation[0:6]'"),
        (ANYTHING, box([-100] * 5 + [0], [100] * 6), "'observation[0:6]'"),
        (ANYTHING, box(-np.pi, np.pi, 3), "'observation[0:3]'"),
        (box([-1, 0, 0], [1, 4095, 4095]), box(0, 4095, 2), "'observation[1:3]'"),
        (spaces.Dict(ee_pos=box(-9, 9, 7), joint_pos=box(-9, 9, 6)), SO_101, "'observation/joint_pos'"),
        (spaces.Dict(force=ANYTHING, qpos=box(-9, 9, 6)), SO_101, "'observation/qpos'"),
        (
            spaces.Dict({"j.pos": box(-1, 1, 1)}),
            spaces.Dict({"j.pos": box(-1, 1, 1)}),
            "{'j.pos': 'observation/j.pos'}",
        ),
        (ANYTHING, box([-1, -1, -0.8] * 4, [1, 1.1, 0.8] * 4), None),  # dm_control's quadruped
        (ANYTHING, box([-1, 0, 0], [1, 1, 1]), None),  # CarRacing
        (ANYTHING, box([-87, -87, -12], [87, 87, 12]), None),  # the torques of an arm
        (box([-1, -1, -8], [1, 1, 8]), box(-2, 2, 1), None),  # Pendulum
        (ANYTHING, box(-3, 3, 1), None),  # InvertedPendulum
        (box(-1, 1, 2), box(-1, 1, 2), None),
    ],
)
def test_a_limit_does_not_count_from_zero_where_the_spaces_look_like_joint_limits(seen, acts, line):
    class Still(gym.Env):
        observation_space, action_space = seen, acts

    def start(**options):
        SyncUnroller(Still, torch.nn.Identity, lambda _, __: acts.sample(), **options).close()

    start()  # the user's own policy, which is sent as it is
    start(max_action_change=0.1, safe_action=acts.sample())
    if line is None:
        return start(max_action_change=0.1)
    with pytest.raises(ConfError) as refusal:
        start(max_action_change=0.1)
    assert f"\n  create_environment.hold_action = {line}\n" in str(refusal.value)
    return start(hold_action=eval(line))


@pytest.mark.parametrize(
    ("actions", "line"),
    [
        (spaces.Box(-np.float32([2.97, 2.09, 3.05]), np.float32([2.97, 2.09, 3.05])), "'observation/joints"),
        (spaces.Box(0, 4095, (3,), np.int32), "'observation/joints"),
        (spaces.Box(500, 2500, (3,)), "'observation/joints"),
        (spaces.Dict(arm=SO_101, grip=spaces.Discrete(2)), "'grip': 'observation/grip'"),
        (spaces.Dict(arm=SO_101, claw=spaces.Discrete(2)), "'claw': '<its place, or the choice"),
    ],
)
def test_arms_and_servos_are_refused_and_no_choice_is_guessed(actions, line):
    class Still(gym.Env):
        observation_space = spaces.Dict(joints=box(-np.inf, np.inf, 12), grip=spaces.Discrete(2))
        action_space = actions

    with pytest.raises(ConfError, match=line):
        SyncUnroller(Still, torch.nn.Identity, max_action_change=1)


def test_a_delay_opens_an_episode_at_the_safe_action_and_not_at_zero(tmp_path):
    drive(lambda: ActionDelay(Arm(tmp_path), 2), 5, safe_action=[70, 20], max_action_change=2)
    assert np.abs(sent(tmp_path, "command")[:3] - [70, 20]).max() <= 2


def test_bounds_that_only_stand_for_none_are_not_taken_for_joint_limits():
    class Counter(gym.Env):
        observation_space = action_space = spaces.Box(0, 1e6, (1,))

    with SyncUnroller(Counter, torch.nn.Identity, max_action_change=1) as unroller:
        assert unroller.action_space == Counter.action_space
