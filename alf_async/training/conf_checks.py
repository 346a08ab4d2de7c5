"""Finds the mistakes in a conf that no setting's type shows, before an env opens."""

from collections.abc import Sequence
from typing import Any

from alf_async.algorithms.algorithm import Algorithm
from alf_async.config.api import where
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core import validation
from alf_async.core.errors import ConfError, enforce
from alf_async.core.imports import require_extra
from alf_async.core.seeds import level_pool
from alf_async.training.algorithm_defaults import is_on_policy, with_defaults
from alf_async.training.learners.prior_data import open_recordings
from alf_async.training.requirements import rules_among_settings
from alf_async.transformers import DataTransformer
from alf_async.transformers.frozen import require_timm
from alf_async.unroll.options import CONF_NAMES
from alf_async.unroll.policy.devices import find_device
from alf_async.unroll.realtime.machine import usable_cores


def with_place(error: ConfError, fallback: str | None = None) -> str:
    """Returns the message, after the file and line where the conf sets the error's `setting`."""
    place = (error.setting and where(CONF_NAMES.get(error.setting, error.setting))) or fallback
    return f"{place}: {error}" if place else str(error)


def check_environment(environment: EnvironmentConfig) -> None:
    if (environment.env_name is None) == (environment.env_factory is None):
        raise ConfError(
            "Set either create_environment.env_factory or .env_name, as in "
            "create_environment.env_name = 'Pendulum-v1'",
            setting="create_environment.env_factory",
        )
    try:
        if environment.env_factory:
            validation.signature(environment.env_factory).bind_partial(**environment.env_kwargs or {})
    except TypeError as error:
        setting = "create_environment.env_kwargs"
        raise ConfError(f"{setting} do not fit the env_factory: {error}", setting=setting) from None
    except ValueError:  # Native code has no signature.
        pass


def check_trainer(trainer: TrainerConfig) -> None:
    transformers = trainer.data_transformer_ctor or ()
    _require_subclass("algorithm_ctor", trainer.algorithm_ctor, Algorithm, "XqcAlgorithm")
    for ctor in transformers if isinstance(transformers, Sequence) else [transformers]:
        _require_subclass("data_transformer_ctor", ctor, DataTransformer, "FrameStacker")
    if trainer.device != "auto":
        find_device(trainer.device, "TrainerConfig.device")
    config = with_defaults(trainer, trainer.algorithm_ctor)
    enforce(rules_among_settings(config, is_on_policy(config)))
    _check_placement(trainer)
    if trainer.eval_level_seeds is not None:
        level_pool(trainer.eval_level_seeds, "TrainerConfig.eval_level_seeds")
    if trainer.prior_data_share:
        open_recordings(trainer)
    if isinstance(trainer.frozen_encoder, str):
        require_timm()


def _check_placement(trainer: TrainerConfig) -> None:
    unroll = trainer.unroll
    if unroll.nodes:
        require_extra("ray", "ray")
    if unroll.ray_address:
        return  # The devices and cores are another machine's.
    if unroll.device != "auto":
        find_device(unroll.device, "TrainerConfig.unroll_device")
    if unroll.cores is not None and not {*unroll.cores} & {*usable_cores()}:
        raise _refusal("unroll_cores", f"names none of this machine's cores, {usable_cores()}")


def _require_subclass(setting: str, ctor: Any, base: type, example: str) -> None:
    """What a function builds is known only once it is called."""
    if ctor is None or (isinstance(ctor, type) and not issubclass(ctor, base)):
        given = "not set" if ctor is None else f"{ctor.__name__}, which is no {base.__name__}"
        raise _refusal(setting, f"is {given}. Write, for example, {setting} = @{example}")


def _refusal(name: str, complaint: str) -> ConfError:
    return ConfError(f"TrainerConfig.{name} {complaint}", setting=f"TrainerConfig.{name}")
