"""A template for an env that drives a device over a serial line. Copy it, and change the protocol.

    python -m alf_async.train --conf examples/device_env.gin

Without a `port` it starts device_plant.py, which stands in for the device and describes the protocol.
"""

import math
import os
import select
import subprocess
import sys
import termios
import time
import tty
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class SerialLine:
    """Requests and replies, one line each. No call waits for longer than `timeout` seconds."""

    def __init__(self, port: str, timeout: float) -> None:
        self._port, self._timeout = port, timeout
        self._number, self._received = 0, b""
        self._descriptor = os.open(port, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        tty.setraw(self._descriptor)  # also discards what an earlier run left unread
        settings = termios.tcgetattr(self._descriptor)
        settings[tty.ISPEED] = settings[tty.OSPEED] = termios.B115200
        termios.tcsetattr(self._descriptor, termios.TCSANOW, settings)

    def ask(self, request: str) -> list[str]:
        self._number += 1
        os.write(self._descriptor, f"{self._number} {request}\n".encode())
        deadline = time.monotonic() + self._timeout
        # The number tells this reply from a late one to a request that timed out or was interrupted.
        while (reply := self._read_line(request, deadline).split())[:1] != [str(self._number)]:
            pass
        if reply[1:2] != ["ok"]:
            raise OSError(f"{self._port} refused {request!r}: {' '.join(reply[1:])}")
        return reply[2:]

    def _read_line(self, request: str, deadline: float) -> str:
        while b"\n" not in self._received:
            patience = deadline - time.monotonic()
            if patience <= 0 or not select.select([self._descriptor], [], [], patience)[0]:
                raise TimeoutError(
                    f"{self._port} did not answer {request!r} in {self._timeout} s. Check power and cable."
                )
            if not (chunk := os.read(self._descriptor, 4096)):
                raise ConnectionError(f"{self._port} was disconnected.")
            self._received += chunk
        line, _, self._received = self._received.partition(b"\n")
        return line.decode(errors="replace")

    def close(self) -> None:
        os.close(self._descriptor)


class DeviceEnv(gym.Env[Any, Any]):
    """Swings the rod up. It has no clock and never sleeps: the unroller decides when a step happens."""

    def __init__(self, port: str | None = None, timeout: float = 0.5) -> None:
        """Opens the device, but moves nothing. Only the unroller's process builds the env."""
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)  # the unroller clips to these bounds
        with ExitStack() as opened:
            if port is None:
                self.stand_in = opened.enter_context(_start_stand_in())
                assert self.stand_in.stdout
                port = self.stand_in.stdout.readline().strip()
            self._line = SerialLine(port, timeout)
            opened.callback(self._line.close)
            self._line.ask("stop")  # so that a device that is absent fails here
            self._opened = opened.pop_all()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Runs off the clock, so it may take its time to home the device or to wait for a person."""
        super().reset(seed=seed)
        self.safe_stop()  # or the episode's last command would stay in force meanwhile
        self._line.ask(f"home {self.np_random.uniform(-math.pi, math.pi):.5f}")
        angle, speed, _ = self._read()
        return _observation(angle, speed), {}

    def act_now(self, action: Any) -> None:
        """The unroller calls this as soon as the policy has answered."""
        self._line.ask(f"torque {action[0]:.5f}")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        angle, speed, tripped = self._read()
        # After `act_now` this changes nothing. It is for callers that know only `step`.
        self.act_now(action)
        cost = angle**2 + 0.016 * speed**2 + 0.004 * float(action[0]) ** 2
        # A trip is no fault of the policy's, so it truncates the episode and does not terminate it.
        return _observation(angle, speed), -cost, False, tripped, {"tripped": tripped}

    def safe_stop(self) -> None:
        """Called before a pause and before `close`, also after an error, and perhaps before any `reset`."""
        self._line.ask("stop")

    def close(self) -> None:
        self._opened.close()

    def _read(self) -> tuple[float, float, bool]:
        angle, speed, tripped = map(float, self._line.ask("read"))
        return math.remainder(angle, math.tau), speed, bool(tripped)


def _observation(angle: float, speed: float) -> Any:
    return np.array([math.cos(angle), math.sin(angle), speed / 10], np.float32)


def _start_stand_in() -> "subprocess.Popen[str]":
    """In a session of its own, since Ctrl-C does not reach a real device either."""
    command = [sys.executable, str(Path(__file__).with_name("device_plant.py"))]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


gym.register("Device-v0", f"{__name__}:DeviceEnv", max_episode_steps=200)
