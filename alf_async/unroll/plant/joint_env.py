"""A PettingZoo parallel env as one gymnasium env, whose observation and action hold those of all agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_async.core.agents import (
    ABSENT,
    AGENTS,
    LEARNER,
    STEP_FIELDS,
    STEPS,
    SpacesByAgent,
    joint_observation_space,
)
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Array, bounds, keys_in_order, space_nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import Takeover, persons_action
from alf_async.unroll.plant.hooks import own_hook, stop_and_close
from alf_async.unroll.plant.writer import RESET_RESULT, STEP_RESULT, BadValue, as_flag, as_reward, unpack

# It takes the agents' names, and returns a function that draws the player of each agent for an episode.
Seating = Callable[[Sequence[str]], Callable[[np.random.Generator], Array]]

_SEATING_STREAM = 0x5EA7
_TURN_BASED = (
    "The env is one of PettingZoo's turn-based (AEC) envs, and a clock needs all agents to act at once. Use "
    "its parallel_env() if it has one. Otherwise let the factory return "
    "pettingzoo.utils.conversions.turn_based_aec_to_parallel(env), in which each turn is one step."
)


def as_one_env(env: Any, seating: Seating | None = None) -> Any:
    """Wraps a PettingZoo parallel env in a JointEnv. Any other env is returned as it is, or refused."""
    try:
        if hasattr(type(env), "agent_iter"):
            raise ConfError(_TURN_BASED)
        if callable(getattr(env, "action_space", None)):
            return JointEnv(env, seating)
        if seating:
            raise ConfError(
                "Self-play and matches need a PettingZoo parallel env, and this one has one agent."
            )
    except BaseException:
        stop_and_close(env)
        raise
    return env


def open_seated(seating: Seating, env_factory: Callable[[], Any]) -> Any:
    return as_one_env(env_factory(), seating)


class JointEnv(gym.Env[Any, Any]):
    """All agents as one env. An episode lasts while any is left, and the reward is the learners' mean."""

    ends_route = True  # the layers within have PettingZoo's API, so a Route does not look at them

    def __init__(self, env: Any, seating: Seating | None) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        self._names = {agent: str(agent) for agent in getattr(env, "possible_agents", ())}
        if not self._names:
            raise ConfError(
                "The parallel env lists no possible_agents. Give it that list, with every agent that may "
                "ever join, since each has a fixed place in a row."
            )
        self._seating = seating
        self._lay_out()
        self._present: list[Any] = []
        self._random = np.random.default_rng()
        self.last_commands: dict[Any, Nest] = {}  # the last command of each agent that has ever had one
        self._commanded: set[str] = set()  # the agents that the last step took a command for
        if own_hook(env, "act_now"):
            self.act_now = lambda actions: env.act_now(
                self._commands(actions, self._present or env.possible_agents)
            )

    def list_agents_like(self, names: Sequence[str]) -> None:
        """Gives each agent the place in a row that it has among `names`. Call it before the first reset."""
        agents = {name: agent for agent, name in self._names.items()}
        self._names = {agents[name]: name for name in keys_in_order(names, agents)}
        self._lay_out()

    def _lay_out(self) -> None:
        env, seating = self.env, self._seating
        seen = {name: env.observation_space(agent) for agent, name in self._names.items()}
        self.observation_space = joint_observation_space(seen)
        self.action_space = SpacesByAgent([(name, env.action_space(at)) for at, name in self._names.items()])
        self._blanks = {
            name: map_nest(
                lambda leaf: np.clip(0, *bounds(leaf)), space_nest(space, f"observation of {name}")
            )
            for name, space in seen.items()
        }
        self._draw_players = seating(list(seen)) if seating else lambda _: LEARNER

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        if seed is not None:  # not the seed's own stream, or the opponent would go with the env's level
            self._random = np.random.default_rng([seed, _SEATING_STREAM])
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        observations, infos = _by_agent(result, "env.reset", RESET_RESULT)
        self._seen, self._commanded = dict(self._blanks), set()
        self._steps = {name: np.zeros(len(self._names), dtype) for name, dtype in STEP_FIELDS.items()}
        self._steps["step_type"][:], self._steps["player"][:] = ABSENT, self._draw_players(self._random)
        self._present = self._agents_now()
        if not self._present:
            raise BadValue("env.agents is empty after env.reset")
        return self._observe(observations, {}, {}, {}), self._info(infos)

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        if not self._present:  # such an env would ignore the actions, and a safe action must arrive
            raise gym.error.ResetNeeded("No agent is left.")
        self._commanded = {self._names[agent] for agent in self._present}
        result = self.env.step(self._commands(action, self._present))
        observations, rewards, terminations, truncations, infos = _by_agent(result, "env.step", STEP_RESULT)
        taken_over = self._takeovers(infos)
        info = self._info(infos)
        if taken_over:
            info[Takeover.KEY] = {**action, **{self._names[agent]: own for agent, own in taken_over.items()}}
        self._present = self._agents_now()
        observation = self._observe(observations, rewards, terminations, truncations)
        steps = observation[STEPS]
        steps["intervened"][:] = [agent in taken_over for agent in self._names]
        is_last = steps["step_type"] == StepType.LAST
        if is_over := bool((is_last | (steps["step_type"] == ABSENT)).all()):
            self._present = []
        terminated = is_over and not steps["discount"][is_last].any()
        learners = steps["reward"][steps["player"] == LEARNER].tolist()
        return (
            observation,
            sum(learners) / max(len(learners), 1),
            terminated,
            is_over and not terminated,
            info,
        )

    def _takeovers(self, infos: Mapping[Any, Any]) -> dict[Any, Nest]:
        if persons_action(infos) is not None:
            raise BadValue("env.step tells of a takeover outside the agents' infos. Put it in infos[agent]")
        return {
            agent: own for agent in self._present if (own := persons_action(infos.get(agent))) is not None
        }

    def was_commanded(self, name: str) -> bool:
        return name in self._commanded

    def _commands(self, action: Nest, agents: Any) -> dict[Any, Nest]:
        commands = {agent: action[self._names[agent]] for agent in agents}
        self.last_commands |= commands
        return commands

    def _agents_now(self) -> list[Any]:
        agents = list(self.env.agents)
        for stranger in (agent for agent in agents if agent not in self._names):
            raise BadValue(f"env.agents has {stranger!r}, which is not among its possible_agents")
        return agents

    def _observe(self, observations: Any, rewards: Any, terminations: Any, truncations: Any) -> Nest:
        steps = self._steps
        for index, (agent, name) in enumerate(self._names.items()):
            reward, terminated, is_present = 0.0, False, agent in self._present
            if steps["step_type"][index] in (StepType.FIRST, StepType.MID):
                if is_present and agent not in rewards:
                    raise BadValue(f"env.step gave no reward for {name!r}")
                reward = as_reward(f"reward of {name}", rewards.get(agent, 0.0))
                terminated = as_flag(f"terminated of {name}", terminations.get(agent, False))
                truncated = as_flag(f"truncated of {name}", truncations.get(agent, False))
                step_type = StepType.LAST if terminated or truncated or not is_present else StepType.MID
                steps["episode_return"][index] += reward
                steps["episode_length"][index] += 1
            else:
                has_ended = terminations.get(agent) or truncations.get(agent)  # some envs keep it listed
                step_type = StepType.FIRST if is_present and not has_ended else ABSENT
                steps["episode_return"][index] = steps["episode_length"][index] = 0
            if step_type != ABSENT and agent in observations:
                self._seen[name] = observations[agent]
            elif step_type in (StepType.FIRST, StepType.MID):
                raise BadValue(f"the env gave no observation for {name!r}, which is in env.agents")
            steps["step_type"][index], steps["reward"][index] = step_type, reward
            steps["discount"][index] = not terminated
        return {AGENTS: dict(self._seen), STEPS: {name: each.copy() for name, each in steps.items()}}

    def _info(self, infos: Mapping[Any, Any]) -> dict[str, Any]:
        is_learners = dict(zip(self._names, self._steps["player"] == LEARNER, strict=True))
        return _InfoOfAgents(infos, is_learners)

    @property
    def render_mode(self) -> Any:
        return getattr(getattr(self.env, "unwrapped", self.env), "render_mode", None)

    @render_mode.setter
    def render_mode(self, mode: Any) -> None:
        getattr(self.env, "unwrapped", self.env).render_mode = mode

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


class _InfoOfAgents(dict[str, Any]):
    """Finds an entry of `info_keys` when it is asked for, since most of an `info` never is."""

    def __init__(self, infos: Mapping[Any, Any], is_learners: Mapping[Any, bool]) -> None:
        self._infos, self._is_learners = infos, is_learners

    def get(self, key: str, default: Any = None) -> Any:
        """Returns one agent's value for `agent/key`, or for a plain key the mean of the learner's agents."""
        values = [
            value
            for agent, is_learners in self._is_learners.items()
            if isinstance(own := self._infos.get(agent), Mapping)
            and (is_learners or key.startswith(f"{agent}/"))
            and (value := own.get(key.removeprefix(f"{agent}/"))) is not None
        ]
        try:
            return np.mean(values, axis=0) if values else self._infos.get(key, default)
        except (TypeError, ValueError):
            raise BadValue(f"info[{key!r}] is not numbers of one shape: {values!r:.200}") from None


def _by_agent(result: Any, call: str, fields: tuple[str, ...]) -> Any:
    for field, value in zip(fields, unpack(result, call, fields), strict=True):
        if not isinstance(value, Mapping):
            raise BadValue(f"{call} gave {value!r:.200} as its {field}, instead of a dict by agent")
    return result
