"""Lets a trained policy act in a plant that lists its entries, or its agents, in another order."""

from alf_async.core.agents import AGENTS, STEPS, agent_names
from alf_async.core.description import PlantDescription
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import space_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy.policy import Policy, PolicyWrapper


class InTrainedOrder(PolicyWrapper):
    """A policy that acts beside another needs this, since the rows cannot have the order of both."""

    def __init__(self, inner: Policy, trained_on: PlantDescription) -> None:
        super().__init__(inner)
        self._observation, self._action = (
            map_nest(lambda _: None, space_nest(space))
            for space in (trained_on.observation_space, trained_on.action_space)
        )
        self._agents = agent_names(trained_on.observation_space)

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        observation = _like(self._observation, time_step.observation)
        if self._agents and (listed := list(time_step.observation[AGENTS])) != self._agents:
            places = [listed.index(agent) for agent in self._agents]
            observation[STEPS] = map_nest(lambda field: field[:, places], observation[STEPS])
        prev_action = _like(self._action, time_step.prev_action)
        step = super().step(
            method, time_step._replace(observation=observation, prev_action=prev_action), state
        )
        return step._replace(output=_like(time_step.prev_action, step.output))


def _like(order: Nest, nest: Nest) -> Nest:
    return map_nest(lambda _, leaf: leaf, order, nest)
