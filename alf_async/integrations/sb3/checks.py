"""Refuses what a Stable-Baselines3 model cannot do in real time, before anything moves."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space
from alf_async.integrations.sb3.envs import SpacesOnlyEnv
from alf_async.unroll.options import UnrollOptions

# A free-running env keeps its queue full, so exploration schedules reach the env this many steps late.
_FREE_RUNNING_QUEUE = 8


def _unsupported(what: str, advice: str) -> ConfError:
    return ConfError(f"learn_in_real_time does not support {what}. {advice}")


def check_options(keywords: dict[str, Any]) -> UnrollOptions:
    """Refuses unsupported options, and returns those of the unroller.

    They make it record `is_success` too, which Stable-Baselines3's logger reports.
    """
    options = UnrollOptions.from_keywords(keywords)
    if "max_env_steps" in keywords:
        raise _unsupported("max_env_steps", "total_timesteps sets it.")
    if options.greedy:
        raise _unsupported("greedy", "It explores as model.learn does.")
    if options.base_policy is not None:
        raise _unsupported(
            "base_policy", "Add the controller's action in an env wrapper, or train from a conf."
        )
    for name in ("num_envs", "num_unrollers"):
        if getattr(options, name) > 1:
            raise _unsupported(f"{name} above 1", "It trains on one env.")
    if options.queue_size is None and not options.is_real_time and options.on_full_queue in (None, "wait"):
        options = dataclasses.replace(options, queue_size=_FREE_RUNNING_QUEUE)
    return dataclasses.replace(options, explores=True, info_keys={"is_success": (), **options.info_shapes})


def _supported_algorithms() -> tuple[type[Any], ...]:
    contrib = sys.modules.get("sb3_contrib")  # It is optional, and imported by now if the model is from it.
    return (SAC, TD3, DQN, *(getattr(contrib, name) for name in ("TQC", "CrossQ") if hasattr(contrib, name)))


def check_model(model: Any) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise ConfError(f"The function that builds the model returned {model!r:.200}. Return the model.")
    name = type(model).__name__
    base = next((base for base in _supported_algorithms() if isinstance(model, base)), None)
    if base is None or not isinstance(model, OffPolicyAlgorithm):
        raise _unsupported(name, "Use SAC, TD3, DDPG or DQN, or sb3-contrib's TQC or CrossQ.")
    for method in ("predict", "_sample_action"):
        if getattr(type(model), method) is not getattr(base, method):
            raise _unsupported(
                f"{name}.{method}", "The unroller has only the policy, so choose actions there."
            )
    if isinstance(model.replay_buffer, HerReplayBuffer):
        raise _unsupported("HerReplayBuffer", "It calls the env, which is in another process.")
    if model.optimize_memory_usage:
        raise _unsupported("optimize_memory_usage=True", "It would join the steps on both sides of a gap.")
    if model.get_vec_normalize_env() is not None:
        _check_vec_normalize(model.env)
    if model.n_envs != 1:
        raise _unsupported(f"n_envs={model.n_envs}", f"Load the model with {name}.load(path, n_envs=1).")


def _check_vec_normalize(env: Any) -> None:
    """Refuses wrappers that change observations in ways that the unroller cannot repeat.

    The unroller only applies the statistics and transposes images.
    """
    if isinstance(env, VecTransposeImage):
        env = env.venv
    name = type(env).__name__
    if not isinstance(env, VecNormalize):
        raise _unsupported(
            f"{name} around VecNormalize",
            "Make VecNormalize the outermost, and put wrappers into the env factory.",
        )
    for method in ("normalize_obs", "_normalize_obs"):
        if getattr(type(env), method) is not getattr(VecNormalize, method):
            raise _unsupported(
                f"{name}.{method}",
                "The unroller has only the statistics, so change observations in the env factory.",
            )
    while isinstance(env := env.venv, VecEnvWrapper):
        if not isinstance(env, VecTransposeImage | VecMonitor | VecCheckNan):
            raise _unsupported(
                f"{type(env).__name__} inside VecNormalize", "Put wrappers into the env factory."
            )


def built_model(make_model: Callable[..., Any], observation_space: Space, action_space: Space) -> Any:
    """Calls the user's function on a stand-in for the env, and checks the model that it returns.

    Of the wrappers that it may put around the stand-in, only VecNormalize gets to see the steps.
    """
    # The space is copied, since VecNormalize changes a Dict space with images in place.
    stand_in = SpacesOnlyEnv(copy.deepcopy(observation_space), action_space)
    model = make_model(stand_in)
    check_model(model)
    env = model.env
    while isinstance(env, VecTransposeImage | VecNormalize):
        env = env.venv
    if isinstance(env, DummyVecEnv):
        [env] = env.envs
    if isinstance(env, Monitor) and env.results_writer is None:
        env = env.env
    if env is not None and env is not stand_in:
        raise _unsupported(
            f"a model that is built on {type(env).__name__}",
            "Build it on the env that your function is given, and put wrappers into the env factory.",
        )
    return model


def check_env(
    observation_space: Space, action_space: Space, num_envs: int, expected: tuple[Space, Space]
) -> None:
    """Refuses an env that does not fit `expected`, the model's spaces, whose images have channels first."""
    if num_envs > 1:
        raise _unsupported(f"a vector env of {num_envs} envs", "It trains on one env.")
    env = BaseAlgorithm._wrap_env(SpacesOnlyEnv(observation_space, action_space))
    try:
        check_for_correct_spaces(env, *expected)
    except ValueError as error:
        raise ConfError(f"The model was made for another env. {error}") from None
