"""Envs, policies and a clock that tests share. Spawned processes import them from here."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces


class FakeClock:
    """Moves only when told to. Each sleep overshoots by `oversleep`."""

    def __init__(self, oversleep=0.0):
        self.time, self.oversleep = 1000.0, oversleep

    def now(self):
        return self.time

    def sleep(self, seconds):
        assert seconds > 0
        self.time += seconds + self.oversleep

    def spin_until(self, deadline):
        self.time = max(self.time, deadline)
        return self.time


class Plant(gym.Env):
    """Observes [steps so far, steps in this episode, noise], and is rewarded with its action.

    With a `log` file it notes each call there. `fault` is "what@where", where being a method's name or a
    step's number.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-1e6, 1e6, (1,), np.float32)

    def __init__(self, log=None, episode=10, fault="", terminates=False, helper=False):
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if log else None
        self._episode, self._terminates = episode, terminates
        self._faults = {where: what for what, _, where in (each.partition("@") for each in fault.split())}
        self._steps = self._age = 0
        if helper:
            sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            self._note("helper", sleeper.pid)
        self._call("open")

    def _note(self, event, value=0):
        if self._log is not None:
            os.write(self._log, f"{event} {os.getpid()} {time.monotonic()} {value}\n".encode())

    def _call(self, event, value=0):
        self._note(event, value)
        fault = self._faults.get(str(self._steps) if event == "step" else event)
        if fault:
            self._note("fault")
            misbehave(fault)
        return fault

    def _observe(self):
        return np.array([self._steps, self._age, self.np_random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age = 0
        self._call("reset")
        return self._observe(), {}

    def step(self, action):
        self._steps, self._age = self._steps + 1, self._age + 1
        fault = self._call("step", action[0])
        observation = self._observe() * (np.nan if fault == "nan" else 1)
        ended = self._age >= self._episode
        info = {"age": self._age, "object": self}
        return observation, float(action[0]), ended and self._terminates, ended and not self._terminates, info

    def safe_stop(self):
        self._call("safe_stop")

    def close(self):
        self._call("close")


def misbehave(fault):
    if fault == "raise":
        raise OSError("the gripper is too hot")
    if fault == "cancel":
        raise asyncio.CancelledError
    if fault == "slow":
        time.sleep(8)
    if fault == "exit":
        sys.exit(0)
    if fault == "exit0":  # as a vendor's C library may
        ctypes.CDLL(None).exit(0)
    if fault == "print":
        print("the motor is humming")
    if fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "hang":
        time.sleep(600)
    if fault == "lock":  # native code that keeps the interpreter lock
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])
        while True:
            ctypes.PyDLL(None).sleep(600)
    if fault == "deaf":  # native code that no signal interrupts
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])
        time.sleep(600)


class PlantLog:
    """Reads what Plants noted."""

    def __init__(self, path):
        self.path = str(path)

    def entries(self, event=None):
        """(event, pid, time, value) of each."""
        lines = Path(self.path).read_text().split("\n")[:-1] if os.path.exists(self.path) else []
        entries = [
            (name, int(pid), float(at), float(value)) for name, pid, at, value in map(str.split, lines)
        ]
        return [entry for entry in entries if event in (None, entry[0])]

    def events(self):
        return [entry[0] for entry in self.entries()]

    def times(self, event="step"):
        return np.array([entry[2] for entry in self.entries(event)])

    def actions(self):
        return np.array([entry[3] for entry in self.entries("step")])

    def pids(self):
        return {entry[1] for entry in self.entries()} | {int(entry[3]) for entry in self.entries("helper")}

    def assert_stopped_safely(self):
        for pid in {entry[1] for entry in self.entries("open")}:
            calls = [event for event, caller, *_ in self.entries() if caller == pid and event != "fault"]
            envs = calls.count("close")
            assert envs > 0
            assert calls[-2 * envs :] == ["safe_stop"] * envs + ["close"] * envs
        self.assert_no_process_left()

    def assert_no_process_left(self):
        wait_until(lambda: not any(map(is_running, self.pids() - {os.getpid()})), "the processes end")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(0.01)


gym.register("Plant-v0", Plant)
