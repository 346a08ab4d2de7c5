"""Policies and algorithms whose output tells which weights made it."""

import os
import signal
import time

import gymnasium as gym
import torch
from fakes import misbehave
from torch import nn

from alf_async import AlgStep, Policy, configurable
from alf_async.algorithms import OffPolicyAlgorithm, Update


class Constant(nn.Module):
    """Its action is its weight."""

    def __init__(self, value=0.0):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([float(value)]))

    def forward(self, observation):
        return self.value.expand(len(observation), 1)


class Noisy(Policy):
    """Random and stateful, and records something."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def initial_state(self, batch_size):
        return {"count": torch.zeros(batch_size)}

    def rollout_step(self, time_step, state):
        mean = self.layer(time_step.observation)
        return AlgStep(mean + torch.randn_like(mean), {"count": state["count"] + 1}, {"mean": mean})


class Spread(nn.Module):
    """Its action is how far its many weights are apart."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(50_000) for _ in range(4))

    def forward(self, observation):
        weights = torch.cat(list(self.parts))
        return (weights.max() - weights.min()).reshape(1, 1)


class CountingPolicy(Policy):
    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(1))

    def rollout_step(self, time_step, state):
        return AlgStep(self.count.expand(len(time_step.reward), 1))


@configurable
class CountingAlgorithm(OffPolicyAlgorithm):
    """Its action is the number of updates so far. At update number `at`, it does what `fault` says."""

    def __init__(self, task, fault: str = "", at: int = 20, size: int = 1):
        super().__init__()
        self.policy = CountingPolicy()
        self.register_buffer("ballast", torch.zeros(size))
        self._fault, self._at = fault, at

    def make_optimizers(self):
        return {}

    def update(self, batch):
        time.sleep(0.002)
        self.policy.count.data += 1
        if self.policy.count == self._at:
            if self._fault == "raise":
                raise ZeroDivisionError("a bug in the loss")
            if self._fault == "nan":
                self.policy.count.data *= torch.nan
            if self._fault == "deaf":  # as in native code, which runs no signal handler
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            if self._fault in ("hang", "deaf"):
                print("hanging", flush=True)
                time.sleep(600)
        return Update({"count": self.policy.count.detach()[0]})


@configurable
def cut_power(path: str, fault: str = ""):
    with open(path, "a") as log:
        log.write(f"cut {os.getpid()} {time.monotonic()} 0\n")
    misbehave(fault)


@configurable
class Camera(gym.Wrapper):
    """Waits 30 ms for each frame."""

    def __init__(self, env):
        super().__init__(env)

    def step(self, action):
        time.sleep(0.03)
        return self.env.step(action)


@configurable
def without_safe_stop(env):
    env.unwrapped.safe_stop = None
    return env
