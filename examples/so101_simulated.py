"""An SO-101 follower and its leader as simulated Feetech servos, and a script that plays the person.

    python examples/so101_simulated.py --patience 0

LeRobot's own drivers open the ports that it makes in the folder so101. It runs until Ctrl-C.
"""

import argparse
import contextlib
import json
import os
import select
import threading
import time
import tty
from pathlib import Path

import numpy as np

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
HOME, GOAL = np.array([0.0, -60, 60, 30, 0, 0]), np.array([45.0, -10, 10, -10, 0, 0])  # degrees

_LOW, _MIDDLE, _HIGH, _TICKS_PER_DEGREE = 848, 2048, 3248, 4095 / 360
_PING, _READ, _WRITE, _SYNC_READ, _SYNC_WRITE = 1, 2, 3, 0x82, 0x83
_MODEL, _LIMITS, _TORQUE, _GOAL, _POSITION = 3, 9, 40, 42, 56  # addresses in an STS3215
_LAG_SECONDS, _TOP_SPEED = 0.05, 270.0  # degrees a second


class Bus:
    """Six servos behind a serial port. `commands` keeps each pose that they were sent, in degrees."""

    def __init__(self, port: Path, pose: np.ndarray = HOME) -> None:
        self.pose, self.commands, self.is_silent = pose.copy(), [], False
        self._memory, self._time = np.zeros((len(JOINTS), 128), np.uint8), time.monotonic()
        self._words(_MODEL)[:] = 777
        self._words(_LIMITS)[:], self._words(_LIMITS + 2)[:] = _LOW, _HIGH
        ranges = {"drive_mode": 0, "homing_offset": 0, "range_min": _LOW, "range_max": _HIGH}
        calibration = {name: {"id": index + 1, **ranges} for index, name in enumerate(JOINTS)}
        port.with_suffix(".json").write_text(json.dumps(calibration))
        self._wire, self._far_end = os.openpty()
        tty.setraw(self._far_end)
        port.unlink(missing_ok=True)
        port.symlink_to(os.ttyname(self._far_end))
        self._is_open, self._thread = True, threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def has_torque(self) -> bool:
        return bool(self._memory[:, _TORQUE].all())

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        os.close(self._wire)
        os.close(self._far_end)

    def _words(self, address: int) -> np.ndarray:
        return self._memory[:, address : address + 2].view("<u2")[:, 0]

    def _serve(self) -> None:
        data = (
            b""  # A packet is 255, 255, the servo, a length, the instruction, its arguments and a checksum.
        )
        while self._is_open:
            data += os.read(self._wire, 4096) if select.select([self._wire], [], [], 0.02)[0] else b""
            self._move()
            while len(data) > 3 and len(data) >= data[3] + 4:
                packet, data = data[: data[3] + 4], data[data[3] + 4 :]
                if not self.is_silent:
                    self._obey(packet[2], packet[4], packet[5:-1])

    def _move(self) -> None:
        seconds, self._time = time.monotonic() - self._time, time.monotonic()
        goal = (self._words(_GOAL).astype(float) - _MIDDLE) / _TICKS_PER_DEGREE
        if self.has_torque:
            step = (goal - self.pose) * -np.expm1(-seconds / _LAG_SECONDS)
            self.pose = self.pose + step.clip(-_TOP_SPEED * seconds, _TOP_SPEED * seconds)
        self._words(_POSITION)[:] = np.rint(_MIDDLE + self.pose * _TICKS_PER_DEGREE).clip(_LOW, _HIGH)
        if not self._memory[:, _TORQUE].any():
            self._words(_GOAL)[:] = self._words(_POSITION)

    def _obey(self, servo: int, instruction: int, arguments: bytes) -> None:
        if instruction == _SYNC_WRITE:
            address, size = arguments[:2]
            for entry in np.frombuffer(arguments[2:], np.uint8).reshape(-1, size + 1):
                self._memory[entry[0] - 1, address : address + size] = entry[1:]
            self.commands.append((self._words(_GOAL).astype(float) - _MIDDLE) / _TICKS_PER_DEGREE)
        elif instruction in (_READ, _SYNC_READ):
            address, size = arguments[:2]
            for each in arguments[2:] or [servo]:
                self._answer(each, self._memory[each - 1, address : address + size].tobytes())
        elif instruction in (_PING, _WRITE):
            if arguments:
                self._memory[servo - 1, arguments[0] :][: len(arguments) - 1] = list(arguments[1:])
            self._answer(servo, b"")

    def _answer(self, servo: int, data: bytes) -> None:
        body = bytes([servo, len(data) + 2, 0]) + data
        os.write(self._wire, b"\xff\xff" + body + bytes([~sum(body) & 255]))


def play_the_person(follower: Bus, leader: Bus, patience: float) -> None:
    """Guides the follower to the goal, with an unsteady hand, whenever it has not got there in time."""
    random, interval = np.random.default_rng(0), 0.01
    while True:
        while np.abs(follower.pose - HOME)[:4].max() > 3 or not follower.commands:
            leader.pose = HOME if np.abs(follower.pose - GOAL)[:4].max() > 25 else leader.pose
            time.sleep(interval)
        began, sway, nearest = time.monotonic(), random.normal(0, 6, len(JOINTS)), np.inf
        # The episode is over once the reset takes the follower away from the goal.
        while (distance := np.abs(gap := GOAL - follower.pose)[:4].max()) < 12 or nearest > 8.2:
            nearest = min(nearest, distance)
            if time.monotonic() - began > patience + 0.3:
                leader.pose = leader.pose + (25 * gap / np.abs(gap).max() + sway) * interval
            time.sleep(interval)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=0, help="seconds until the person takes over")
    patience = parser.parse_args().patience
    Path("so101").mkdir(exist_ok=True)
    buses = Bus(Path("so101/follower")), Bus(Path("so101/leader"))
    print("The arms are at so101/follower and so101/leader.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        play_the_person(*buses, patience)
