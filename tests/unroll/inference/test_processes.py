"""Policies in processes of their own, and what reaches the motors when those fail."""

import os
import re
import signal
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from commands import report_page
from fake_policies import Constant, Noisy
from fakes import Plant, is_running, misbehave, wait_until
from folders import ROOT
from torch import nn

from alf_async import AlgStep, AsyncUnroller, ConfError, Policy, StepType, UnrollerError

pytestmark = pytest.mark.system
KINDS = {"background": {"chunk_length": 8}, "server": {"inference": "server", "num_unrollers": 2}}


def counts_on(module, observation, length):
    return observation[:, None, :1] + torch.arange(length)[:, None] if length else observation[:, :1]


def test_a_policy_that_holds_the_interpreter_holds_up_no_tick(log):
    def plan(module, observation, committed):
        until = time.monotonic() + 0.1
        while time.monotonic() < until:
            pass
        in_hand = committed.actions[0, : committed.count[0], 0]
        assert (in_hand == observation[0, 0] + torch.arange(len(in_hand))).all()
        return counts_on(module, observation, 200)

    env = partial(Plant, log.path, episode=60)
    with AsyncUnroller(
        env, Constant, plan, step_interval=0.01, chunk_length=200, max_env_steps=120
    ) as unroller:
        unroller.update_parameter(Constant())
        assert unroller.backend == "background"
        (_, (policy_pid, _)), rows = unroller.processes(), unroller.gather_unroll_results(1000).rows
    assert log.actions().tolist() == list(range(120))
    assert np.median(np.diff(log.times())) < 0.02 < 0.1 < np.median(rows["observation_age"])
    assert not is_running(policy_pid)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("background", "raise", "the gripper is too hot"),
        ("background", "segfault", "killed by SIGSEGV during the policy's step"),
        ("background", "lock", "no action that can be used"),
        ("server", "raise", "Policy server failed.*the gripper is too hot"),
        ("server", "segfault", "Policy server failed. It was killed by SIGSEGV"),
        (
            "server",
            "lock",
            "has not answered for over 1 s|stuck in the policy.s step",
        ),  # by who sees it first
    ],
)
def test_every_plant_is_stopped_when_the_policy_fails(kind, fault, message, log):
    length = KINDS[kind].get("chunk_length")

    def act(module, observation):
        misbehave(fault if observation[:, 0].max() > 20 else "")
        return counts_on(module, observation, length)

    limits = {"step_timeout": 1, "max_restarts": 1} if kind == "server" and fault != "lock" else {}
    options = {"step_interval": 0.01, "step_timeout": 1, "action_timeout": 0.5} | KINDS[kind] | limits
    env = partial(Plant, log.path, episode=1000)
    with pytest.raises(UnrollerError, match=f"(?s){message}"):  # noqa: SIM117
        with AsyncUnroller(env, Constant, act, **options) as unroller:
            unroller.update_parameter(Constant())
            policy_pid = unroller.processes()[-1][0]
            while True:
                unroller.gather_transitions(10)
    log.assert_stopped_safely()
    assert len(log.times("open")) == options.get("num_unrollers", 1)
    assert log.times("safe_stop").max() - log.times().max() < 2
    assert not is_running(policy_pid)


def test_a_server_that_dies_during_a_pause_ends_the_run(log):
    with AsyncUnroller(partial(Plant, log.path), Constant, step_interval=0.01, **KINDS["server"]) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(4)
        unroller.pause()
        unroller.gather_transitions()
        os.kill(unroller.processes()[-1][0], signal.SIGKILL)
        with pytest.raises(UnrollerError, match=r"Policy server failed\. It was killed by SIGKILL"):
            unroller.gather_transitions(1, timeout=30)
    assert log.events().count("close") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_an_unroller_that_is_killed_comes_back_with_the_newest_weights(kind, log):
    act = lambda module, observation: module(observation)[:, None].expand(-1, 8, -1)  # noqa: E731
    options = {"step_interval": 0.01, "max_restarts": 1, **KINDS[kind]}
    with AsyncUnroller(
        partial(Plant, log.path), Constant, act if kind == "background" else None, **options
    ) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(4)
        before = [pid for pid, _ in unroller.processes()]
        os.kill(before[0], signal.SIGKILL)
        for value in range(2, 6):  # more posts than the mailbox has slots
            unroller.update_parameter(Constant(value))
        sent = lambda: {value for _, pid, _, value in log.entries("step") if pid not in before}  # noqa: E731
        wait_until(lambda: unroller.gather_transitions(timeout=0.1) and sent(), "a restart")
        assert sent() == {5}
        for value in range(6, 10):
            unroller.update_parameter(Constant(value), wait=True)
        wait_until(lambda: unroller.gather_transitions(timeout=0.1) and 9 in sent(), "new weights")
    wait_until(lambda: not any(map(is_running, before)), "the processes end")


class Sums(Noisy):
    """Records the size of the batch, and the sum of what each env has seen in its episode."""

    def rollout_step(self, time_step, state):
        time.sleep(0.002)
        normal = torch.distributions.Normal(self.layer(time_step.observation), 1.0)
        action, size = normal.sample(), torch.full_like(state["count"], len(state["count"]))
        info = {"log_prob": normal.log_prob(action), "size": size}
        return AlgStep(action, {"count": state["count"] + time_step.observation[:, 2]}, info)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_server_keeps_each_envs_state_and_probabilities_through_batches_and_swaps(device):
    env = lambda: Plant(episode=3 + os.getpid() % 4)  # noqa: E731
    options = {"inference": "server", "num_unrollers": 3, "num_envs": 2, "queue_size": 8, "device": device}
    sent, parts = {}, []
    with AsyncUnroller(env, Sums, **options) as unroller:
        for _ in range(15):
            policy = Sums()
            sent[unroller.update_parameter(policy)] = policy
            parts.append(unroller.gather_unroll_results(40).rows)
        assert unroller.backend == "server" and len(unroller.processes()) == 4
        assert (unroller.processes()[-1][1] > 0) == (device == "cuda")
    rows, sums = np.concatenate(parts), {}
    assert set(rows["source"]) == set(range(6)) and rows["policy_info/size"].max() > 2
    assert len(set(rows["policy_version"])) > 5
    for row in rows[rows["step_type"] != StepType.LAST]:
        before = 0 if row["step_type"] == StepType.FIRST else sums[row["source"]]
        assert row["policy_state/count"] == pytest.approx(before, abs=1e-5)
        sums[row["source"]] = before + row["observation"][2]
        normal = torch.distributions.Normal(
            sent[row["policy_version"]].layer(torch.tensor(row["observation"])), 1.0
        )
        assert normal.log_prob(torch.tensor(row["action"])).item() == pytest.approx(
            row["policy_info/log_prob"][0], abs=1e-3
        )


class SaysWhere(Policy):
    """Its action is its weight, if that and its inputs are on a device other than the CPU."""

    def __init__(self, value=0.0):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([value]))

    def rollout_step(self, time_step, state):
        is_away = not (self.value.is_cpu or time_step.observation.is_cpu)
        return AlgStep(time_step.observation[:, :1] * 0 + self.value * is_away)


class WithLazyDevice:
    """Unpickling it gives a process torch's lazy device, which stands in for a GPU."""

    def __reduce__(self):
        return _says_where_with_lazy_device, ()

    def __call__(self):
        return SaysWhere()


def _says_where_with_lazy_device():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return WithLazyDevice()


@pytest.mark.parametrize("inference", ["background", "server"])
def test_the_policys_process_acts_on_the_device_that_is_set(inference):
    with AsyncUnroller(Plant, WithLazyDevice(), inference=inference, device="lazy") as unroller:
        unroller.update_parameter(SaysWhere(3.0))
        assert (unroller.gather_transitions(5).action == 3).all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("options", "action"),
    [
        ({"inference": "server"}, 3),
        ({"inference": "server", "device": "cpu"}, 0),
        ({"inference": "background", "device": "cuda"}, 3),
    ],
)
def test_a_server_takes_the_gpu_unless_it_is_told_otherwise(options, action):
    with AsyncUnroller(Plant, SaysWhere, **options) as unroller:
        unroller.update_parameter(SaysWhere(3.0))
        assert (unroller.gather_transitions(5).action == action).all()


@pytest.mark.parametrize(
    ("factory", "options", "error", "message"),
    [
        (Constant, {"chunk_length": 4}, UnrollerError, r"\(1, 1\) instead of \(1, 4, 1\).*chunk_length"),
        (lambda: "text", {"inference": "server"}, ConfError, "Return a torch.nn.Module"),
    ],
)
def test_a_policy_that_cannot_work_is_refused_before_anything_moves(factory, options, error, message, log):
    with pytest.raises(error, match=message):
        AsyncUnroller(partial(Plant, log.path), factory, **options)
    assert log.events() == ["open", "safe_stop", "close"]


class SlowBase:
    """Plans the number of each step in its episode, and stalls after 60."""

    def __call__(self, observation, committed):
        time.sleep(600 if observation[0] > 60 else 0.03)
        return observation[1] + np.arange(len(committed.actions))[:, None]


def test_a_correction_reacts_at_every_tick_over_a_slow_base_but_not_over_the_safe_action(log):
    def correct(module, observation):
        return observation["observation"][:, 1:2] % 2 / 2  # half of the largest, at every other step

    options = {"step_interval": 0.01, "chunk_length": 40, "safe_action": -7, "action_timeout": 0.3}
    env, parts = partial(Plant, log.path, episode=1000), []
    with pytest.raises(UnrollerError, match="no action that can be used"):  # noqa: SIM117
        with AsyncUnroller(
            env, Constant, correct, base_policy=SlowBase, residual_scale=1e-6, **options
        ) as unroller:
            unroller.update_parameter(Constant())
            while True:
                parts.append(unroller.gather_unroll_results(1).rows)
    sent, rows = log.actions(), np.concatenate(parts)
    planned = np.arange(np.argmax(sent == -7))
    assert len(planned) > 60 and np.allclose(sent[planned], planned + planned % 2 / 2)
    assert (rows["base_action"][planned, 0] == planned).all()
    assert (sent[len(planned) :] == -7).all() and unroller.stats().steps_without_action > 3


def test_a_persons_last_action_is_held_without_a_correction(log):
    class TakenOver(Plant):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {"intervene_action": [-3]} if self._steps == 5 else info

    options = {"step_interval": 0.01, "chunk_length": 200, "residual_scale": 1e-6, "max_env_steps": 6}
    env, correct = partial(TakenOver, log.path), lambda module, observation: torch.ones(1, 1)
    with AsyncUnroller(env, Constant, correct, base_policy=SlowBase, **options) as unroller:
        unroller.update_parameter(Constant())
        unroller.gather_transitions(6)
    assert np.allclose(log.actions(), [1, 2, 3, 4, 5, -3])


def test_a_conf_trains_through_the_server_and_a_signal_for_all_is_no_failure(runs):
    run = runs.train(unroll_inference="server", num_unrollers=2).wait_for_steps(200)
    for process in [*psutil.Process(run.process.pid).children(), run.process]:  # as systemd does
        process.send_signal(signal.SIGTERM)
    run.finish(128 + signal.SIGTERM).log.assert_stopped_safely()
    assert run.log.actions().max() > 0 and "fail" not in run.output


def test_a_conf_trains_in_the_background_and_says_so(runs):

    run = runs.train(unroll_inference="background", num_env_steps=200, evaluate=True, num_eval_episodes=1)
    assert "in the background, 0 steps without an action" in run.finish().output
    assert run.summary["steps_without_action"] == 0 and run.summary["eval_return"] > 0
    assert "The policy acted in the background, from observations" in report_page(run.root_dir, runs.folder)


def test_the_guides_code_runs(runs):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/slow_policy.md").read_text(), re.DOTALL)
    assert "of 100 Hz" in runs.script(code).finish().output


def test_the_slow_planner_is_collected_corrected_on_that_data_and_resumed(runs):
    common = [f"--conf={ROOT}/examples/slow_planner.gin", "--conf_param=slow_planner.seconds=(0.02, 0.03)"]
    shown, steps = runs.folder / "shown", "--conf_param=TrainerConfig.num_env_steps="
    runs.start(
        [sys.executable, "-m", "alf_async.collect", *common, f"--root_dir={shown}", f"{steps}100"]
    ).finish()
    common += [f"--root_dir={runs.root_dir}", f"--conf_param=TrainerConfig.prior_data='{shown}'"]
    common += [
        "--conf_param=TrainerConfig.initial_collect_steps=20",
        "--conf_param=TrainerConfig.compile_updates=False",
    ]
    assert runs.command(*common, f"{steps}150").finish().summary["updates"] > 0
    assert "no longer" not in runs.command(*common, f"{steps}200").finish().output
