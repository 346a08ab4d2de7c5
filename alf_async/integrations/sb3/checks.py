"""The tables of what a Stable-Baselines3 model cannot do in real time. They hold before anything moves."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from alf_async.core.errors import ConfError, Rule, enforce
from alf_async.core.spaces import Space
from alf_async.integrations.sb3.envs import SpacesOnlyEnv
from alf_async.unroll.options import UnrollOptions

# A free-running env keeps its queue full, so exploration schedules reach the env this many steps late.
_FREE_RUNNING_QUEUE = 8


_ONE_ENV = "It trains on one env."


def _unsupported(setting: str, is_broken: object, what: str, advice: str) -> Rule:
    return Rule(setting, is_broken, f"learn_in_real_time does not support {what}. {advice}")


def check_options(keywords: dict[str, Any]) -> UnrollOptions:
    """Refuses unsupported options, and returns those of the unroller.

    They make it record `is_success` too, which Stable-Baselines3's logger reports.
    """
    options = UnrollOptions.from_keywords(keywords)
    enforce(_rules_of_options(options, keywords))
    if options.queue_size is None and not options.is_real_time and options.on_full_queue in (None, "wait"):
        options = dataclasses.replace(options, queue_size=_FREE_RUNNING_QUEUE)
    return dataclasses.replace(options, explores=True, info_keys={"is_success": (), **options.info_shapes})


def _rules_of_options(options: UnrollOptions, keywords: dict[str, Any]) -> Iterator[Rule]:
    for name, is_set, advice in [
        ("max_env_steps", "max_env_steps" in keywords, "total_timesteps sets it."),
        ("greedy", options.greedy, "It explores as model.learn does."),
        (
            "base_policy",
            options.base_policy is not None,
            "Add the controller's action in an env wrapper, or train from a conf.",
        ),
    ]:
        yield _unsupported(name, is_set, name, advice)
    for name in ("num_envs", "num_unrollers"):
        yield _unsupported(name, getattr(options, name) > 1, f"{name} above 1", _ONE_ENV)


def _supported_algorithms() -> tuple[type[Any], ...]:
    contrib = sys.modules.get("sb3_contrib")  # It is optional, and imported by now if the model is from it.
    return (SAC, TD3, DQN, *(getattr(contrib, name) for name in ("TQC", "CrossQ") if hasattr(contrib, name)))


def check_model(model: Any) -> None:
    enforce(_rules_of_the_model(model))


def _rules_of_the_model(model: Any) -> Iterator[Rule]:
    """Each rule is made only once those before it have held, and may count on them."""
    name = type(model).__name__
    yield Rule(
        "model",
        not isinstance(model, BaseAlgorithm),
        f"The function that builds the model returned {model!r:.200}. Return the model.",
    )
    base = next((base for base in _supported_algorithms() if isinstance(model, base)), None)
    yield _unsupported(
        "model", base is None, name, "Use SAC, TD3, DDPG or DQN, or sb3-contrib's TQC or CrossQ."
    )
    for method in ("predict", "_sample_action"):
        yield _unsupported(
            "model",
            getattr(type(model), method) is not getattr(base, method),
            f"{name}.{method}",
            "The unroller has only the policy, so choose actions there.",
        )
    yield _unsupported(
        "model",
        isinstance(model.replay_buffer, HerReplayBuffer),
        "HerReplayBuffer",
        "It calls the env, which is in another process.",
    )
    yield _unsupported(
        "model",
        model.optimize_memory_usage,
        "optimize_memory_usage=True",
        "It would join the steps on both sides of a gap.",
    )
    if model.get_vec_normalize_env() is not None:
        yield from _rules_of_vec_normalize(model.env)
    yield _unsupported(
        "model",
        model.n_envs != 1,
        f"n_envs={model.n_envs}",
        f"Load the model with {name}.load(path, n_envs=1).",
    )


def _rules_of_vec_normalize(env: Any) -> Iterator[Rule]:
    """The unroller only applies the statistics and transposes images, so no wrapper may do more."""
    if isinstance(env, VecTransposeImage):
        env = env.venv
    name = type(env).__name__
    yield _unsupported(
        "model",
        not isinstance(env, VecNormalize),
        f"{name} around VecNormalize",
        "Make VecNormalize the outermost, and put wrappers into the env factory.",
    )
    for method in ("normalize_obs", "_normalize_obs"):
        yield _unsupported(
            "model",
            getattr(type(env), method) is not getattr(VecNormalize, method),
            f"{name}.{method}",
            "The unroller has only the statistics, so change observations in the env factory.",
        )
    while isinstance(env := env.venv, VecEnvWrapper):
        yield _unsupported(
            "model",
            not isinstance(env, VecTransposeImage | VecMonitor | VecCheckNan),
            f"{type(env).__name__} inside VecNormalize",
            "Put wrappers into the env factory.",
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
    is_other = env is not None and env is not stand_in
    advice = "Build it on the env that your function is given, and put wrappers into the env factory."
    enforce([_unsupported("model", is_other, f"a model that is built on {type(env).__name__}", advice)])
    return model


def check_env(
    observation_space: Space, action_space: Space, num_envs: int, expected: tuple[Space, Space]
) -> None:
    """Refuses an env that does not fit `expected`, the model's spaces, whose images have channels first."""
    enforce([_unsupported("env_factory", num_envs > 1, f"a vector env of {num_envs} envs", _ONE_ENV)])
    env = BaseAlgorithm._wrap_env(SpacesOnlyEnv(observation_space, action_space))
    try:
        check_for_correct_spaces(env, *expected)
    except ValueError as error:
        raise ConfError(f"The model was made for another env. {error}") from None
