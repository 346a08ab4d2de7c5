"""From a conf to an unroller: the settings, and factories that load the conf again in a spawned process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import alf_async.algorithms
import alf_async.config.wrappers
import alf_async.transformers  # noqa: F401  (these register the built-in configurables)
from alf_async.config.conf import Conf, load_conf
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space
from alf_async.training.agent import Agent, build_agent, is_on_policy, with_defaults
from alf_async.training.conf_checks import check_environment, check_trainer, located
from alf_async.unroll.options import FREE_RUNNING_ROWS, UnrollOptions
from alf_async.unroll.policy import Policy

_ROWS_DURING_AN_UPDATE = 4096  # a tenth of a second of the fastest env


def load_run_conf(file_or_name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "RunConf":
    """Loads a conf, and refuses all that can be seen to be wrong before an env is opened."""
    run_conf = RunConf(load_conf(file_or_name, overrides))
    try:
        check_environment(run_conf.environment)
        check_trainer(run_conf.trainer)
        arguments = run_conf.unroller_arguments()
        del arguments["env_factory"], arguments["policy_factory"]
        UnrollOptions.from_keywords(arguments)
    except ConfError as error:
        raise ConfError(located(error, fallback=run_conf.conf.name)) from None
    return run_conf


def create_algorithm(observation_space: Space, action_space: Space) -> Agent:
    """Builds the loaded conf's algorithm and data transformers, as `AsyncUnroller.from_conf` does."""
    return build_agent(
        TrainerConfig(), observation_space, action_space, EnvironmentConfig().num_parallel_environments
    )


@dataclass
class RunConf:
    """The conf that is loaded in this process. Unpickling it loads it in another."""

    conf: Conf

    def __post_init__(self) -> None:
        self.trainer, self.environment = TrainerConfig(), EnvironmentConfig()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self.conf,)

    @property
    def is_real_time(self) -> bool:
        return self.environment.has_own_clock or self.trainer.unroll_step_interval > 0

    def open_env(self) -> Any:
        return self.environment.open()

    def build_policy(self, observation_space: Space, action_space: Space, *, num_envs: int) -> Policy:
        return build_agent(self.trainer, observation_space, action_space, num_envs).policy

    def unroller_arguments(self, steps_done: int = 0) -> dict[str, Any]:
        trainer, environment = self.trainer, self.environment
        return {
            "env_factory": self.open_env,
            "policy_factory": self.build_policy,
            "step_interval": trainer.unroll_step_interval,
            "max_env_steps": max(trainer.num_env_steps - steps_done, 0) if trainer.num_env_steps else None,
            "seed": trainer.random_seed,
            "device": trainer.unroll_device,
            "num_unrollers": trainer.num_unrollers,
            "num_envs": environment.num_parallel_environments,
            "env_processes": environment.env_processes,
            "info_keys": environment.info_keys,
            "queue_size": trainer.unroll_queue_size,
            "free_running_rows": self._rows_of_an_iteration(),
            "on_full_queue": trainer.unroll_on_full_queue,
            "safe_action": environment.safe_action,
            "step_timeout": trainer.unroll_step_timeout,
            "reset_timeout": trainer.unroll_reset_timeout,
            "start_timeout": trainer.unroll_start_timeout,
            "stop_timeout": trainer.unroll_stop_timeout,
            "max_restarts": trainer.unroll_max_restarts,
            "has_own_clock": environment.has_own_clock,
            "max_action_change": trainer.unroll_max_action_change,
            "swap_between_episodes": trainer.unroll_swap_between_episodes,
            "greedy_episodes": trainer.evaluate and trainer.eval_on_same_env,
            "cores": trainer.unroll_cores,
            "priority": trainer.unroll_priority,
            "lock_memory": trainer.unroll_lock_memory,
            "spin_time": trainer.unroll_spin_time,
            "nodes": trainer.unroll_nodes,
            "ray_address": trainer.unroll_ray_address,
            "link_timeout": trainer.unroll_link_timeout,
            "on_lost_node": trainer.unroll_on_lost_node,
        }

    def _rows_of_an_iteration(self) -> int:
        """Lets free-running envs collect the next iteration's steps during this one, and no more."""
        config = with_defaults(self.trainer, self.trainer.algorithm_ctor)
        rows = (config.unroll_length or 0) * self.environment.num_parallel_environments
        if is_on_policy(config):  # there this is the least size of a rollout
            rows = max(rows, (config.initial_collect_steps or 0) // config.num_unrollers)
        elif not (rows or config.max_unroll_length):  # each gather empties the queue, so it adds no lag
            rows = _ROWS_DURING_AN_UPDATE
        return max(rows, FREE_RUNNING_ROWS)


def _load_again(conf: Conf) -> RunConf:
    conf.apply()
    return RunConf(conf)
