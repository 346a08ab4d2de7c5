"""Stands in for a device's firmware: a motor swings a 16 cm rod, behind a pseudo-terminal.

It prints the terminal's path, and runs until its standard input closes. Each request is a line that starts
with a number, which the reply repeats:

    1 home 3.14    ->  1 ok               puts the rod at this angle from upright, and clears a trip
    2 torque -0.5  ->  2 ok               from -1 to 1; holds until the next command
    3 read         ->  3 ok 3.1 -0.4 0    angle (rad), speed (rad/s), whether the watchdog has tripped
    4 stop         ->  4 ok               turns the motor off

The watchdog is the part to copy into your firmware. Nothing on the host can stop a motor after a kill -9,
a frozen machine or a pulled cable.
"""

import math
import os
import select
import sys
import time
import tty

WATCHDOG_SECONDS = 0.25
_PHYSICS_SECONDS = 0.001
_GRAVITY, _MOTOR, _FRICTION = 94.0, 38.0, 0.5  # rad/s², rad/s² and 1/s; too weak to lift the rod directly


class Plant:
    def __init__(self, now: float) -> None:
        self.time = now
        self.angle, self.speed, self.torque = math.pi, 0.0, 0.0
        self.tripped = False
        self._trips_at = math.inf

    def advance(self, now: float) -> None:
        while self.time + _PHYSICS_SECONDS <= now:
            self.time += _PHYSICS_SECONDS
            if self.time >= self._trips_at:
                self._motor_off()
                self.tripped = True  # latched: a host that wakes up must not jerk the motor back on
            acceleration = _GRAVITY * math.sin(self.angle) + _MOTOR * self.torque - _FRICTION * self.speed
            self.speed += acceleration * _PHYSICS_SECONDS
            self.angle += self.speed * _PHYSICS_SECONDS

    def answer(self, request: str) -> str:
        number, *words = request.split() or ["0"]
        try:
            return f"{number} ok {self._obey(words)}"
        except ValueError as error:
            return f"{number} error {error}"

    def _obey(self, words: list[str]) -> str:
        match words:
            case ["read"]:
                return f"{self.angle:.5f} {self.speed:.5f} {self.tripped:d}"
            case ["torque", torque] if abs(float(torque)) <= 1:
                if not self.tripped:
                    self.torque, self._trips_at = float(torque), self.time + WATCHDOG_SECONDS
            case ["home", angle] if math.isfinite(float(angle)):
                self._motor_off()
                self.angle, self.speed, self.tripped = float(angle), 0.0, False
            case ["stop"]:
                self._motor_off()
            case _:
                raise ValueError("no such command, or a value out of range")
        return ""

    def _motor_off(self) -> None:
        self.torque, self._trips_at = 0.0, math.inf


def main() -> None:
    line, far_end = os.openpty()
    tty.setraw(far_end)
    print(os.ttyname(far_end), flush=True)
    plant, received = Plant(time.monotonic()), b""
    while True:
        ready, _, _ = select.select([line, sys.stdin], [], [], 0.01)
        plant.advance(time.monotonic())
        if sys.stdin in ready and not os.read(sys.stdin.fileno(), 4096):
            return
        if line in ready:
            *requests, received = (received + os.read(line, 4096)).split(b"\n")
            for request in requests:
                os.write(line, f"{plant.answer(request.decode(errors='replace'))}\n".encode())


if __name__ == "__main__":
    main()
