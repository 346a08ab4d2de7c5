"""From a conf to an unroller: the settings, and factories that load the conf again in a spawned process."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from absl import flags

import alf_async.algorithms
import alf_async.config.wrappers
import alf_async.transformers  # noqa: F401  (these register the built-in configurables)
from alf_async.config.conf import Conf, load_conf
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.folders import StartFolder
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.runs.trained_limits import KeptLimits
from alf_async.training.agent.agent import Agent, build_agent
from alf_async.training.agent.saved_policy import TRAINED_RUNS, TrainedBase, with_trained_runs
from alf_async.training.algorithm_defaults import is_on_policy, with_defaults
from alf_async.training.conf_checks import check_environment, check_trainer, with_place
from alf_async.unroll.options import FREE_RUNNING_ROWS, UnrollOptions
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.plant.base_actions import Base, CallableBase
from alf_async.unroll.plant.change_limit import default_share
from alf_async.unroll.plant.fallback import default_handback_steps
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.process.exits import CLAIMS
from alf_async.unroll.spec import UnrollSpec

_ROWS_DURING_AN_UPDATE = 4096  # a tenth of a second of the fastest env


def load_run_conf(
    file_or_name: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    adapt: Callable[[TrainerConfig], TrainerConfig] | None = None,
) -> "RunConf":
    """Loads a conf, and refuses all that can be seen to be wrong before an env is opened."""
    run_conf = RunConf(load_conf(file_or_name, overrides))
    CLAIMS.reclaim(at_once=True)
    try:
        run_conf.trainer = adapt(run_conf.trainer) if adapt else run_conf.trainer
        check_environment(run_conf.environment)
        check_trainer(run_conf.trainer)
        run_conf.spec()
    except ConfError as error:
        raise ConfError(with_place(error, fallback=run_conf.conf.name)) from None
    return run_conf


def create_algorithm(observation_space: Space, action_space: Space) -> Agent:
    """Builds the loaded conf's algorithm and data transformers, as `AsyncUnroller.from_conf` does."""
    config, envs = TrainerConfig(), EnvironmentConfig().unroll
    agent = build_agent(config, _own_part(config, observation_space), action_space, envs.num_envs)
    agent.start_around(rest_action(envs.safe_action, action_space))
    return agent


def _own_part(config: TrainerConfig, seen: Any) -> Space:
    """Takes the env's part from an unroller's observation space, which has any base's action in it."""
    return seen if config.unroll.base_policy is None else seen["observation"]


@dataclass
class RunConf:
    """Stands for the conf that is loaded in this process. Unpickling it loads it in another."""

    conf: Conf

    def __post_init__(self) -> None:
        self.trainer, self.environment = TrainerConfig(), EnvironmentConfig()
        # What other runs and checkpoints add to the conf. Only the process that reads them knows it.
        self.trained_runs: dict[str, TrainedBase] = {}  # by the setting that names each
        self.kept_limits: list[KeptLimits] = []  # of the runs that the policy comes from
        self.needs_code = True  # the action_filter or is_unsafe that any of these runs was trained under
        self.stored_plant: PlantDescription | None = None  # of the policy, if that was trained before
        self.takes_steps = False  # if the plant has a hold_action

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self.conf, StartFolder.path is not None)

    @property
    def trained_base(self) -> TrainedBase | None:
        return self.trained_runs.get("base_policy")

    @property
    def is_real_time(self) -> bool:
        return self.options().is_real_time

    def open_env(self) -> Any:
        return self.environment.open()

    def build_agent(self, layout: Layout, envs_per_unroller: int) -> Agent:
        options = self.options()
        config = replace(self.trainer, residual_scale=options.residual_scale)  # type: ignore[call-arg]
        takes_steps = self.takes_steps and layout.has_hold
        steps = options.change_limits(layout.action_space, True) if takes_steps else {}
        return build_agent(config, layout.observation_space, layout.action_space, envs_per_unroller, steps)

    def _build_policy(
        self,
        limited: UnrollOptions | None,
        seen: Space,
        action_space: Space,
        *,
        num_envs: int,
        has_hold: bool,
    ) -> Policy:
        """It runs in an unroller. `limited` has the limit on change, if the policy is to take steps."""
        steps = limited.change_limits(action_space, True) if limited and has_hold else {}
        return build_agent(self.trainer, _own_part(self.trainer, seen), action_space, num_envs, steps).policy

    def options(self) -> UnrollOptions:
        options = vars(self.trainer.unroll) | vars(self.environment.unroll)
        # A conf's functions cannot be pickled, so another process gets them by loading the conf again.
        methods: dict[str, Any] = {
            "action_filter": self._filter_action,
            "emergency_stop": self._stop_in_emergency,
            "hold_action": self._hold,
            "is_unsafe": self._is_unsafe,
            **{setting: _ConfBase(self, setting) for setting in TRAINED_RUNS},
        }
        options.update({name: call for name, call in methods.items() if callable(options[name])})
        # Evaluation and `play` may step at another rate, and must keep the limits that the policy knows.
        options["default_change_share"] = default_share(options["step_interval"])
        if options["is_unsafe"] and not options["handback_steps"]:
            options["handback_steps"] = default_handback_steps(options["step_interval"])
        options["stored_plant"] = self.stored_plant
        result = UnrollOptions(**options, takes_steps=self.takes_steps, builds_joint_policy=True)
        return with_trained_runs(result, self.trained_runs.values(), self.kept_limits, self.needs_code)

    def _is_unsafe(self, observation: Any) -> Any:
        return self.trainer.is_unsafe(observation)  # type: ignore[attr-defined]

    def _filter_action(self, observation: Any, action: Any) -> Any:
        return self.trainer.action_filter(observation, action)  # type: ignore[attr-defined]

    def _hold(self, observation: Any) -> Any:
        return self.environment.hold_action(observation)  # type: ignore[attr-defined]

    def _stop_in_emergency(self) -> None:
        self.environment.emergency_stop()  # type: ignore[attr-defined]

    def spec(self, steps_done: int = 0) -> UnrollSpec:
        """Adds to the conf's options those that follow from the trainer's other settings."""
        trainer, options = self.trainer, self.options()
        limit = {name: getattr(options, name) for name in ("max_action_change", "default_change_share")}
        build_policy = partial(self._build_policy, UnrollOptions(**limit) if self.takes_steps else None)
        return UnrollSpec(self.open_env, build_policy, options=options).with_options(
            max_env_steps=max(trainer.num_env_steps - steps_done, 0) if trainer.num_env_steps else None,
            seed=trainer.random_seed,
            greedy_episodes=trainer.evaluate and trainer.eval_on_same_env,
            free_running_rows=self._rows_of_an_iteration(),
        )

    def _rows_of_an_iteration(self) -> int:
        """Lets free-running envs collect the next iteration's steps during this one, and no more."""
        config = with_defaults(self.trainer, self.trainer.algorithm_ctor)
        rows = (config.unroll_length or 0) * self.environment.unroll.num_envs
        if is_on_policy(config):  # there this is the least size of a rollout
            rows = max(rows, (config.initial_collect_steps or 0) // config.unroll.num_unrollers)
        elif not (rows or config.max_unroll_length):  # each gather empties the queue, so it adds no lag
            rows = _ROWS_DURING_AN_UPDATE
        return max(rows, FREE_RUNNING_ROWS)


@dataclass
class _ConfBase(Base):
    run_conf: RunConf
    setting: str

    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        return CallableBase(getattr(self.run_conf.trainer, self.setting))(layout, row)


def _load_again(conf: Conf, is_of_a_command: bool) -> RunConf:
    if is_of_a_command:  # as in the command's own process; a script may have given its flags other values
        flags.FLAGS.mark_as_parsed()
        StartFolder.path = StartFolder.path or os.getcwd()
    conf.apply()
    return RunConf(conf)
