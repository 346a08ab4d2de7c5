"""Draws each episode's opponents for self-play, and adds versions of the policy to their pool."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import CURRENT, LEARNER, Sides, side_of_each
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array
from alf_async.training.observer import Observer
from alf_async.unroll.plant.joint_env import open_seated
from alf_async.unroll.policy.joint import NEWEST_IN_POOL
from alf_async.unroll.spec import UnrollSpec


class SelfPlay(Observer):
    def __init__(self, config: TrainerConfig) -> None:
        self._seating = partial(
            self_play_seating, config.agent_sides, config.self_play_pool, config.self_play_current_share
        )

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        return spec.with_env_opener(open_seated, self._seating)

    def on_start(self) -> None:
        self._intervals = self._intervals_done()

    def on_iteration(self) -> None:
        agent = self.run.agent
        assert agent.pool
        if (intervals := self._intervals_done()) > self._intervals:
            self._intervals = intervals
            agent.pool.add(agent.current)

    def _intervals_done(self) -> int:
        return self.run.counters.env_steps // self.run.config.self_play_interval


def self_play_seating(
    sides: Sides | None, pool_size: int, current_share: float, agents: Sequence[str]
) -> Callable[[np.random.Generator], Array]:
    """One side, at random, is the learner's. Each of the others draws an opponent."""
    side = side_of_each(agents, sides)
    if (count := side.max() + 1) < 2:
        raise ConfError(
            f"Self-play needs two sides or more, and the agents {agents!r:.200} are on one.",
            setting="TrainerConfig.self_play_pool",
        )

    def draw(random: np.random.Generator) -> Array:
        earlier = NEWEST_IN_POOL + random.integers(pool_size, size=count)
        players = np.where(random.random(count) < current_share, CURRENT, earlier)
        players[random.integers(count)] = LEARNER
        return players[side]

    return draw
