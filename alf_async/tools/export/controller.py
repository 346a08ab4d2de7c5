"""A trained policy with the action's bounds and limits, as the one function that an export records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.algorithms.actions import exact_dtype
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest, map_with_path, path_name, pick
from alf_async.core.nest import Path as NestPath
from alf_async.core.spaces import Array, Space, bounds, space_nest
from alf_async.core.steps import StepType, TimeStep
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.plant.change_limit import Limits, leash_of, leashed
from alf_async.unroll.plant.pose_places import PosePlace
from alf_async.unroll.policy.policy import Policy

State = tuple[torch.Tensor, ...]
Arguments = dict[str, Nest]


class GateRules(NamedTuple):
    limits: Limits
    safe_action: Nest
    hold_places: dict[NestPath, PosePlace | Array] | None
    has_leash: bool
    constants: dict[NestPath, Array]  # the elements that were no positions in the run


class Controller(nn.Module):
    """All that the unroller does between one env's observation and its greedy action, as one function.

    The state is flat: whether the episode has begun, the leaves of the last action, the policy's own, that
    of a `base`, and the episode's first pose if the pose is an argument. What is the user's code is no part
    of it, so its result is a further argument: a base's action, and then a hold_action's.
    """

    def __init__(self, policy: Policy, layout: Layout, rules: GateRules, base: Policy | None = None) -> None:
        super().__init__()
        self.base, self.base_gate = base, _Gate(layout.action_space) if layout.has_base else None
        self.policy, self.observations = policy, space_nest(layout.observation_space)
        self.actions, self._has_hold = space_nest(layout.action_space), layout.has_hold
        self._places = rules.hold_places
        self.given = ["base_action"] * (layout.has_base and not base)
        self.given += ["hold_action"] * (layout.has_hold and rules.hold_places is None)
        rest = rest_action(rules.safe_action, layout.action_space)

        def gate(path: NestPath, space: Space) -> _Gate:
            place = (self._places or {}).get(path)
            is_constant = isinstance(place, np.ndarray)
            at_rest, has_leash = (place, False) if is_constant else (pick(rest, path), rules.has_leash)
            return _Gate(space, rules.limits.get(path), at_rest, has_leash, rules.constants[path])

        self._gates = map_with_path(gate, self.actions)
        self.gates = nn.ModuleList(leaves(self._gates))
        self._structure = map_nest(lambda _: None, self._first_state())

    def _first_state(self) -> tuple[Nest, ...]:
        no_action = map_nest(lambda gate: gate.no_action, self._gates)
        base_state = self.base.initial_state(1) if self.base else ()
        return (
            no_action,
            self.policy.initial_state(1),
            base_state,
            no_action if "hold_action" in self.given else (),
        )

    def initial_state(self) -> State:
        # Cloned, since torch.export takes one tensor in two places for one input.
        return torch.zeros(1, dtype=torch.bool), *(leaf.clone() for leaf in leaves(self._first_state()))

    def arguments(self, fill: Callable[[Space], Nest]) -> Arguments:
        """Returns those of `forward` at an episode's start. `fill` gives a leaf space its value."""

        def filled(leaf_spaces: Nest) -> Nest:
            return map_nest(lambda space: _tensor(fill(space), space), leaf_spaces)

        arguments = {"observation": filled(self.observations), "state": self.initial_state()}
        return arguments | {name: filled(self.actions) for name in self.given}

    def forward(self, observation: Nest, state: State, *given: Nest) -> tuple[Nest, State]:
        return self.act(observation, state, 0.0, **dict(zip(self.given, given, strict=True)))

    def act(
        self,
        observation: Nest,
        state: State,
        reward: float,
        base_action: Nest = None,
        hold_action: Nest = None,
    ) -> tuple[Nest, State]:
        has_begun, remaining = state[0], iter(state[1:])
        # Cloned, since a policy may change its inputs in place, and the first state serves every episode.
        prev_action, policy_state, base_state, first_pose = map_nest(
            lambda _: next(remaining).clone(), self._structure
        )

        def kept(before: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
            return torch.where(has_begun.reshape(()), before, first)

        pose = map_with_path(lambda path, gate: self._pose(path, gate, observation, hold_action), self._gates)
        start, first_pose = map_nest(kept, prev_action, pose), map_nest(kept, first_pose, pose)
        time_step = TimeStep(
            step_type=torch.where(has_begun, StepType.MID, StepType.FIRST).to(torch.int16),
            reward=torch.full((1,), reward),
            discount=torch.ones(1),
            observation=map_nest(lambda _, leaf: leaf.unsqueeze(0).clone(), self.observations, observation),
            prev_action=map_nest(torch.clone, start if self._has_hold else prev_action),
            env_id=torch.zeros(1, dtype=torch.int32),
            env_info={},
        )
        if self.base:
            base_action, base_state, _ = self.base.predict_step(time_step, base_state)
        if self.base_gate:
            seen = {"observation": time_step.observation, "base_action": self.base_gate.bounded(base_action)}
            time_step = time_step._replace(observation=seen)
        step = self.policy.predict_step(time_step, policy_state)
        stood = [first_pose] * (hold_action is not None)
        action = map_nest(lambda gate, *parts: gate(*parts), self._gates, step.output, start, pose, *stood)
        carried = leaves(
            map_nest(lambda _, leaf: leaf, self._structure, (action, step.state, base_state, first_pose))
        )
        return map_nest(lambda leaf: leaf[0].clone(), action), (torch.ones_like(has_begun), *carried)

    def _pose(self, path: NestPath, gate: "_Gate", observation: Nest, hold_action: Nest) -> torch.Tensor:
        """Without a hold_action it is the action at rest."""
        if hold_action is not None:
            return gate.bounded(pick(hold_action, path))
        place = (self._places or {}).get(path)
        return gate.bounded(place.take(observation)) if isinstance(place, PosePlace) else gate.rest


class _Gate(nn.Module):
    """Keeps one leaf of the action within its bounds and `limit`, as the unroller's ChangeLimiter does."""

    no_action: torch.Tensor
    rest: torch.Tensor
    constant: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor
    limit: torch.Tensor | None
    leash: torch.Tensor | None

    def __init__(
        self, space: Any, limit: Nest = None, rest: Nest = 0, has_leash: bool = False, constant: Nest = False
    ) -> None:
        super().__init__()
        self._is_box = isinstance(space, spaces.Box)
        self.no_action = _tensor(np.zeros(space.shape or ()), space).unsqueeze(0)
        self._shape, self._dtype = self.no_action.shape, self.no_action.dtype
        self.register_buffer("rest", _tensor(np.full(self._shape, rest), space))
        self.register_buffer("constant", torch.tensor(np.full(self._shape, constant)))
        self._exact = exact = exact_dtype(self._dtype, *bounds(space)) if self._is_box else torch.float32
        leash = leash_of(space, limit) if has_leash and limit is not None else None
        for name, value in zip(
            ("low", "high", "limit", "leash"), (*bounds(space), limit, leash), strict=True
        ):
            values = None if value is None else torch.tensor(np.array(value, np.float64), dtype=exact)
            self.register_buffer(name, values)

    def bounded(self, action: torch.Tensor) -> torch.Tensor:
        action = action.reshape(self._shape)
        if self._is_box:
            action = action.to(self._exact)
            action = (action if self._dtype.is_floating_point else action.round()).clamp(self.low, self.high)
        return action.to(self._dtype)

    def forward(
        self,
        action: torch.Tensor,
        start: torch.Tensor,
        pose: torch.Tensor,
        first_pose: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """With a `first_pose`, an element that was constant in the run has no leash until it leaves that."""
        if self.limit is None:
            return self.bounded(action)
        start, pose = start.to(self._exact), pose.to(self._exact)
        low, high = start - self.limit, start + self.limit
        if self.leash is not None:
            slacks = list(self.leash)
            if first_pose is not None:
                is_free = self.constant & (pose == first_pose.to(self._exact))
                slacks = [torch.where(is_free, torch.inf, each) for each in slacks]
            lowest, highest = leashed(start, pose, *slacks)
            low, high = lowest.clamp(low, high), highest.clamp(low, high)
        return self.bounded(action.reshape(self._shape).to(self._exact).clamp(low, high))


def named_leaves(**nests: Nest) -> dict[str, Nest]:
    """Returns the leaves by name, as in {"observation/arm/0": leaf}."""
    return {
        path_name(name, path): leaf for name, nest in nests.items() for path, leaf in leaves_with_paths(nest)
    }


def _tensor(value: Nest, space: Space) -> torch.Tensor:
    return torch.from_numpy(np.array(value, np.dtype(space.dtype).newbyteorder("=")))
