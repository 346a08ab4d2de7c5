"""An env of several agents, seen as one env: its joint spaces, its policies, and each agent's own rows.

One row holds one step of the whole env, so the clock, the queue and the disk know nothing of agents.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Array, ArraySpec, Space, describe_spaces, differences
from alf_async.core.steps import StepType
from alf_async.core.transitions import TransitionPairer, Transitions
from alf_async.core.validation import nearest

# The two entries of a joint observation.
AGENTS: Final = "agents"  # each agent's own observation, by name
STEPS: Final = "agent_steps"  # for each of STEP_FIELDS, an array with an element for each agent

# Each means for an agent what the column of that name means for an env.
STEP_FIELDS: Final[dict[str, Any]] = {
    "step_type": np.int16,
    "reward": np.float32,
    "discount": np.float32,
    "episode_return": np.float64,
    "episode_length": np.int32,
    "intervened": np.int8,
    "player": np.int32,  # who acts for the agent in this episode
}
ABSENT: Final = -1  # the step type of an agent that has left, or has yet to join
LEARNER: Final = 0  # the player whose steps are learned from
CURRENT: Final = 1  # in self-play, an opponent that has the learner's weights

# These groups of an agent's columns lie under the agent's name, at the given place in a joint row.
_JOINT_GROUPS = {"observation": f"observation/{AGENTS}", "action": "action", "prev_action": "prev_action"}

Sides = Sequence[Sequence[str]]


class SpacesByAgent(spaces.Dict):
    """A Dict space with one entry for each agent. Its type tells it from an env's own Dict of actions."""


class PolicyAgents(NamedTuple):
    """The agents that one policy acts for, and the spaces that each of them has."""

    agents: tuple[str, ...]
    indices: tuple[int, ...]  # among all agents
    observation_space: Space
    action_space: Space


def joint_observation_space(own: Mapping[str, Space]) -> Space:
    def box(dtype: Any) -> Space:
        limits = np.iinfo(dtype) if np.dtype(dtype).kind == "i" else None
        low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        return spaces.Box(low, high, (len(own),), dtype)

    steps = spaces.Dict([(name, box(dtype)) for name, dtype in STEP_FIELDS.items()])
    return spaces.Dict([(AGENTS, spaces.Dict(list(own.items()))), (STEPS, steps)])


def agent_names(observation_space: Any) -> list[str]:
    """Returns the agents' names in the env's order. The list is empty for an env of one agent."""
    is_joint = isinstance(observation_space, spaces.Dict) and list(observation_space) == [AGENTS, STEPS]
    return list(observation_space[AGENTS]) if is_joint else []


def agent_column(rows: Rows, field: str) -> Array:
    """Returns one of the STEP_FIELDS for all agents, as [rows, agents]."""
    return rows[f"observation/{STEPS}/{field}"]


def for_each_agent(setting: Nest, action_space: Space) -> Nest:
    """A setting that is shaped like an action holds for every agent, unless it is a dict by agent."""
    if not isinstance(action_space, SpacesByAgent):
        return setting
    is_by_agent = isinstance(setting, Mapping) and setting.keys() & action_space.keys()
    return setting if is_by_agent else dict.fromkeys(action_space, setting)


def own_spaces(observation_space: Any, action_space: Any) -> dict[str | None, tuple[Space, Space]]:
    """Returns each agent's observation space and action space. An env of one agent has the key None."""
    agents = agent_names(observation_space)
    own: dict[str | None, tuple[Space, Space]] = {
        agent: (observation_space[AGENTS][agent], action_space[agent]) for agent in agents
    }
    return own or {None: (observation_space, action_space)}


# Policies and sides


def agents_of(observation_space: Any, action_space: Any, agents: Sequence[str]) -> PolicyAgents:
    indices = tuple(map(agent_names(observation_space).index, agents))
    return PolicyAgents(tuple(agents), indices, observation_space[AGENTS][agents[0]], action_space[agents[0]])


def assign_policies(
    observation_space: Any, action_space: Any, agent_policies: Mapping[str, str] | None
) -> dict[str, PolicyAgents]:
    """Groups the agents by the name of their policy. The result is empty for an env of one agent."""
    described = {
        agent: describe_spaces(observation_space[AGENTS][agent], action_space[agent])
        for agent in agent_names(observation_space)
    }
    if agent_policies is not None:
        _require_each_once(list(agent_policies), list(described), "agent_policies")
    names = _default_policies(described) if agent_policies is None else agent_policies
    policies = {}
    for name in dict.fromkeys(names[agent] for agent in described):
        first, *others = agents = [agent for agent in described if names[agent] == name]
        for other in others:
            if lines := differences(described[first], described[other], first, other):
                raise ConfError(
                    "\n  ".join([f"agent_policies gives {name!r} to agents whose spaces differ:", *lines])
                    + "\nGive them different policies.",
                    setting="agent_policies",
                )
        policies[name] = agents_of(observation_space, action_space, agents)
    return policies


def stem_of(agent: str) -> str:
    """Returns an agent's name without its number, such as `red` for `red_0`."""
    return agent.rstrip("0123456789_- ")


def _default_policies(described: Mapping[str, dict[str, str]]) -> dict[str, str]:
    """Gives agents with equal spaces one policy.

    That of `red_0` and `red_1` is named `red`. Where the names have no common stem, it is `shared`.
    """
    names: dict[str, str] = {}
    for agent, own in described.items():
        if agent not in names:
            group = [each for each, other in described.items() if other == own]
            stem, *others = set(map(stem_of, group))
            name = re.sub(r"[^\w-]", "_", stem) if stem and not others else "shared"
            if name in names.values():
                name = f"{name}_{list(described).index(agent)}"
            names |= dict.fromkeys(group, name)
    return names


def side_of_each(agents: Sequence[str], sides: Sides | None) -> Array:
    """Returns the number of each agent's side. Without `sides`, each agent is a side of its own."""
    if sides is None:
        return np.arange(len(agents))
    _require_each_once([agent for side in sides for agent in side], agents, "TrainerConfig.agent_sides")
    numbers = {agent: number for number, side in enumerate(filter(None, sides)) for agent in side}
    return np.array([numbers[agent] for agent in agents])


def _require_each_once(named: Sequence[str], agents: Sequence[str], setting: str) -> None:
    if not agents:
        raise ConfError(
            f"{setting} is for a PettingZoo parallel env. Unset it for this env.", setting=setting
        )
    for name in named:
        if name not in agents:
            raise ConfError(
                f"{setting} names {name!r}, and the env's agents are {agents!r:.300}.{nearest(name, agents)}",
                setting=setting,
            )
    for agent in agents:
        if (count := named.count(agent)) != 1:
            raise ConfError(
                f"{setting} names {agent!r} {count} times. Name each agent once.", setting=setting
            )


# Each agent's own rows


class AgentRows:
    """Splits joint rows into rows for each agent of one policy.

    If the policy has `n` agents, its agent `j` in env `e` becomes the source `e * n + j`.
    """

    def __init__(self, joint: Layout, name: str, own: PolicyAgents) -> None:
        self._name, self._own = name, own

        def of_one_agent(recorded: Nest) -> Nest:
            stacked = recorded[name] if recorded else ()
            return map_nest(lambda spec: ArraySpec(spec.shape[1:], spec.dtype), stacked)

        self.layout = Layout(
            own.observation_space,
            own.action_space,
            joint.env_info,
            of_one_agent(joint.policy_state),
            of_one_agent(joint.policy_info),
            has_hold=joint.has_hold,
        )

    def __call__(self, joint: Rows) -> Rows:
        """Returns the agents' rows, leaving out agents that are absent or played by an opponent."""
        agents, indices = self._own.agents, list(self._own.indices)
        rows = self.layout.empty(len(joint) * len(agents))
        table = rows.reshape(len(joint), len(agents))
        for name in rows.dtype.names or ():
            group = name.partition("/")[0]
            path = name.removeprefix(group)
            if name in STEP_FIELDS:
                table[name] = agent_column(joint, name)[:, indices]
            elif group in _JOINT_GROUPS:
                for seat, agent in enumerate(agents):
                    table[name][:, seat] = joint[f"{_JOINT_GROUPS[group]}/{agent}{path}"]
            elif group in ("policy_state", "policy_info"):
                table[name] = _column(joint, f"{group}/{self._name}{path}", table[name].shape[1:], 0)
            else:
                table[name] = _column(joint, name, table[name].shape[2:], 0 if name == "mark" else np.nan)[
                    :, None
                ]
            if group == "prev_action" and not self.layout.has_hold:
                table[name][table["step_type"] == StepType.FIRST] = 0
        table["source"] = table["source"] * len(agents) + np.arange(len(agents))
        is_learners = agent_column(joint, "player")[:, indices] == LEARNER
        return rows.compress(((table["step_type"] != ABSENT) & is_learners).ravel())


def _column(rows: Rows, name: str, shape: tuple[int, ...], blank: float) -> Rows:
    """Returns a column, or one filled with `blank`, since stored rows may lack what today's conf records."""
    is_there = name in (rows.dtype.names or ()) and rows.dtype[name].shape == shape
    return rows[name] if is_there else np.full((len(rows), *shape), blank)


def pairer_for(layout: Layout, policies: Mapping[str, PolicyAgents]) -> Any:
    return AgentPairer(layout, policies) if policies else TransitionPairer(layout)


class AgentPairer:
    """Pairs joint rows into transitions for each policy's agents. Its counter counts steps of the env."""

    def __init__(self, joint: Layout, policies: Mapping[str, PolicyAgents]) -> None:
        self._joint = TransitionPairer(joint)
        self._splitters = {name: AgentRows(joint, name, own) for name, own in policies.items()}
        self._pairers = {name: TransitionPairer(each.layout) for name, each in self._splitters.items()}

    def counter(self) -> Callable[[Rows], int]:
        return self._joint.counter()

    def transitions(self, rows: Rows) -> dict[str, Transitions]:
        self._joint.pair(rows)
        return {name: self._pairers[name].transitions(split(rows)) for name, split in self._splitters.items()}
