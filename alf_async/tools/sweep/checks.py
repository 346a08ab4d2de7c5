"""Loads every trial's conf before any run starts, to refuse what is wrong and to learn what each needs."""

import importlib
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import gymnasium as gym

from alf_async.algorithms.algorithm import Algorithm
from alf_async.config.settings_text import SEED
from alf_async.config.store import look_up
from alf_async.core.errors import ConfError
from alf_async.core.validation import nearest
from alf_async.tools.sweep.plan import Trial, bindings
from alf_async.tools.sweep.shares import Share
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.observers.recording import EpisodeRecording
from alf_async.unroll.realtime.machine import usable_cores


@dataclass(frozen=True)
class Needs:
    """What a sweep must know of a trial's conf."""

    goals: dict[str, int]  # the run ends at the first of these figures of summary.json that it reaches
    plant: str | None  # what tells its env from others; None unless it runs in real time
    cores: int
    pins_cores: bool
    picks_gpu: bool
    unused: list[str]  # searched parameters of an algorithm that it does not train
    texts: dict[str, str]  # of the conf's files, by path
    info_keys: Sequence[str] = ()  # those of single numbers


def check_names(searched: Iterable[str], conf_params: Sequence[str]) -> None:
    """Refuses what would be overridden without a word."""
    fixed = {name for override in conf_params for name in bindings(override)}
    if any(name.endswith(SEED) for name in (*searched, *fixed)):
        raise ConfError(f"The sweep sets {SEED} itself. Choose the seeds with --seeds, as in --seeds [7,8].")
    for name in fixed.intersection(searched):
        raise ConfError(f"{name} is in both --search and --conf_param. Remove one.")


def check_trial(conf: str, conf_params: Sequence[str], trial: Trial) -> Needs:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of an env that each load registers again
            run_conf = load_run_conf(conf, trial.overrides(conf_params))
            if run_conf.trainer.record_interval:
                EpisodeRecording(run_conf.trainer)  # which needs an extra
            # A Ray node may have an env that this machine lacks.
            if run_conf.environment.env_name and not run_conf.trainer.unroll.ray_address:
                _require_registered(run_conf.environment.env_name)
        return _needs(run_conf, trial)
    except ConfError as error:
        where = f"With {trial.label}: " if trial.setting else ""
        raise ConfError(f"{where}{error}\nNo run was started.") from None


def check_effect(needs: Sequence[Needs]) -> list[str]:
    """Returns warnings, not errors: the conf's algorithm may build another inside itself."""
    counts = Counter(name for each in needs for name in each.unused)
    return [
        f"{name} is searched, but {count} of the {len(needs)} runs train another algorithm, on which it has "
        "no effect. See TrainerConfig.algorithm_ctor."
        for name, count in counts.items()
    ]


def check_sharing(needs: Sequence[Needs], shares: Sequence[Share]) -> list[str]:
    """Returns warnings about running these trials side by side."""
    is_divided = any(set(share.cores) != set(usable_cores()) for share in shares)
    if (is_divided or len(shares) > 1) and any(each.pins_cores for each in needs):
        raise ConfError(
            "TrainerConfig.unroll_cores would put parallel runs on the same cores. The sweep gives each its "
            "own, so add --conf_param TrainerConfig.unroll_cores=None, or use --max_parallel 1."
        )
    if len(shares) < 2:
        return []
    messages = []
    real_time = [each for each in needs if each.plant]
    if shared := [plant for plant, count in Counter(each.plant for each in real_time).items() if count > 1]:
        messages.append(
            f"Parallel real-time runs will each open {shared[0]}. If that is one plant and not a simulator, "
            "stop now and use --max_parallel 1."
        )
    cores = len({core for share in shares for core in share.cores})
    if (each_needs := max((each.cores for each in real_time), default=0)) * len(shares) > cores:
        messages.append(
            f"{len(shares)} real-time runs at a time need {each_needs * len(shares)} cores and get {cores}, "
            f"so they may miss ticks and learn less. Use --max_parallel {max(cores // each_needs, 1)}."
        )
    return messages


def _needs(run_conf: RunConf, trial: Trial) -> Needs:
    trainer, environment = run_conf.trainer, run_conf.environment
    goals = {"env_steps": trainer.num_env_steps, "iterations": trainer.num_iterations}
    if not any(goals.values()):
        raise ConfError("The run would never end. Set TrainerConfig.num_env_steps.")
    env = environment.env_name or getattr(environment.env_factory, "__name__", "the env")
    arguments = f" with {dict(sorted(environment.env_kwargs.items()))}" if environment.env_kwargs else ""
    nodes = f" on {trainer.unroll.nodes}" if trainer.unroll.nodes else ""
    unrolls_here = not trainer.unroll.ray_address
    devices = [trainer.device, trainer.unroll.device] if unrolls_here else [trainer.device]
    return Needs(
        goals={figure: goal for figure, goal in goals.items() if goal},
        plant=env + arguments + nodes if run_conf.is_real_time else None,
        cores=1 + trainer.async_unroll * (trainer.unroll.num_unrollers if unrolls_here else 1),  # 1 for Ray
        pins_cores=unrolls_here and trainer.unroll.cores is not None,
        picks_gpu=any(device.startswith("cuda:") for device in devices),
        unused=[name for name in trial.setting if _is_of_another_algorithm(name, trainer.algorithm_ctor)],
        texts=run_conf.conf.kept.texts,
        info_keys=[key for key, shape in run_conf.options().info_shapes.items() if not shape],
    )


def _is_of_another_algorithm(name: str, ctor: object) -> bool:
    if "." not in name or not isinstance(ctor, type):  # a macro, or a function that may build any
        return False
    owner = look_up(name)[1].target
    return isinstance(owner, type) and issubclass(owner, Algorithm) and not issubclass(ctor, owner)


def _require_registered(env_name: str) -> None:
    """A run finds this out by opening the env, which a check must not do."""
    module, _, env_id = env_name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
    except Exception as error:
        raise ConfError(f"The module of the env {env_name!r} cannot be imported: {error!r}") from None
    unversioned = {gym.envs.registration.get_env_id(s.namespace, s.name, None) for s in gym.registry.values()}
    if env_id not in gym.registry and env_id not in unversioned:
        fix = nearest(env_id, gym.registry) or f" If a module registers it, write 'module:{env_id}'."
        raise ConfError(f"There is no env {env_id!r}.{fix}")
