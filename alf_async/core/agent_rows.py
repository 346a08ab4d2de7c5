"""Takes the rows of an env of several agents apart, into rows in which each agent is a source."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from alf_async.core.joint import ABSENT, AGENTS, LEARNER, STEP_FIELDS, PolicyAgents, agent_column
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import ArraySpec
from alf_async.core.steps import StepType
from alf_async.core.transitions import TransitionPairer, Transitions

_JOINT_GROUPS = {"observation": f"observation/{AGENTS}", "action": "action", "prev_action": "prev_action"}


class AgentRows:
    """For one policy. Agent `j` of its `n`, in env `e`, is the source `e * n + j`."""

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
        """Without those of an agent that is absent, or that an opponent acts for."""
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
                table[name] = _column(joint, name, table[name].shape[2:], np.nan)[:, None]
            if group == "prev_action" and not self.layout.has_hold:
                table[name][table["step_type"] == StepType.FIRST] = 0
        table["source"] = table["source"] * len(agents) + np.arange(len(agents))
        is_learners = agent_column(joint, "player")[:, indices] == LEARNER
        return rows.compress(((table["step_type"] != ABSENT) & is_learners).ravel())


def _column(rows: Rows, name: str, shape: tuple[int, ...], blank: float) -> Rows:
    """Stored rows may lack what today's conf records."""
    is_there = name in (rows.dtype.names or ()) and rows.dtype[name].shape == shape
    return rows[name] if is_there else np.full((len(rows), *shape), blank)


def pairer_for(layout: Layout, policies: Mapping[str, PolicyAgents]) -> Any:
    return AgentPairer(layout, policies) if policies else TransitionPairer(layout)


class AgentPairer:
    """As TransitionPairer, with the transitions of each policy's agents apart. It counts env steps."""

    def __init__(self, joint: Layout, policies: Mapping[str, PolicyAgents]) -> None:
        self._joint = TransitionPairer(joint)
        self._splitters = {name: AgentRows(joint, name, own) for name, own in policies.items()}
        self._pairers = {name: TransitionPairer(each.layout) for name, each in self._splitters.items()}

    def counter(self) -> Callable[[Rows], int]:
        return self._joint.counter()

    def transitions(self, rows: Rows) -> dict[str, Transitions]:
        self._joint.pair(rows)
        return {name: self._pairers[name].transitions(split(rows)) for name, split in self._splitters.items()}
