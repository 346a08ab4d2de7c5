"""A game for the stored self-play run, whose calls reach a Plant and so its log."""

from fakes import Plant
from teams import Crew

from alf_async import configurable


@configurable
class Duel(Crew):
    def __init__(self, log, fault=""):
        super().__init__()
        self._motor = Plant(log, fault=fault)
        self.safe_stop, self.close = self._motor.safe_stop, self._motor.close

    def reset(self, seed=None, options=None):
        self._motor.reset()
        return super().reset(seed, options)

    def step(self, actions):
        self._motor.step(actions["red_0"])
        return super().step(actions)
