"""Makes a Policy of whatever a policy factory returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from alf_async.core import validation
from alf_async.core.agents import PolicyAgents
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Space
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy.joint import JointPolicy, by_policy
from alf_async.unroll.policy.policy import Policy


class PlainPolicy(Policy):
    """Acts through any module, with a function `act(module, observation) -> action`."""

    def __init__(self, module: nn.Module, act: Callable[..., Nest] | None) -> None:
        super().__init__()
        self.module = module
        self._act = act or _call_module
        self._takes_committed = validation.has_parameter(self._act, "committed")

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        is_told = self._takes_committed and "committed" in time_step.env_info
        extra = {"committed": time_step.env_info["committed"]} if is_told else {}
        answer = self._act(self.module, time_step.observation, **extra)
        return answer if isinstance(answer, AlgStep) else AlgStep(answer)


def _call_module(module: nn.Module, observation: Nest) -> Nest:
    """Floating-point observations get the module's dtype, since many envs give float64."""
    dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
    return module(map_nest(lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, observation))


def build_policy(
    factory: Callable[..., Any],
    act: Callable[..., Any] | None,
    spaces: tuple[Space, Space],
    num_envs: int,
    **offered: Any,
) -> tuple[Policy, nn.Module]:
    """Returns the policy, and the module in it whose weights the trainer sends."""
    made = _call_factory(factory, spaces, {"num_envs": num_envs, **offered})
    if isinstance(made, Policy) and act is None:
        return made, made
    if not isinstance(made, nn.Module):
        raise ConfError(
            f"The policy factory returned {made!r:.200}. Return a torch.nn.Module, and give any function "
            "that acts with it as `act=`."
        )
    return PlainPolicy(made, act), made


def build_for_each_policy(
    factory: Callable[..., Any],
    act: Callable[..., Any] | None,
    agents: Mapping[str, PolicyAgents],
    num_envs: int,
    has_hold: bool,
) -> tuple[Policy, nn.Module]:
    """Calls `build_policy` for each policy of several agents. The weights of a single one need no name."""
    policies, modules = {}, {}
    for name, own in agents.items():
        spaces, batch = (own.observation_space, own.action_space), num_envs * len(own.agents)
        policies[name], modules[name] = build_policy(
            factory, act, spaces, batch, policy=name, has_hold=has_hold
        )
    return JointPolicy(policies, agents, has_hold), by_policy(modules) if len(modules) > 1 else modules[name]


def _call_factory(factory: Callable[..., Any], spaces: tuple[Space, Space], offered: dict[str, Any]) -> Any:
    """Passes the two spaces unless it can do without, and what is `offered` to keyword-only parameters."""
    signature = validation.signature(factory)
    asked = [name for name, each in signature.parameters.items() if each.kind == each.KEYWORD_ONLY]
    keywords = {name: offered[name] for name in asked if name in offered}
    for arguments in ((), spaces):
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            continue
        return factory(*arguments, **keywords)
    raise ConfError(
        f"The policy factory takes {signature}. It must take (observation_space, action_space), or nothing."
    )
