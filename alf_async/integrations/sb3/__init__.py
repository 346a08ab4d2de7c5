"""Trains a Stable-Baselines3 model on an env that keeps its own clock."""

from alf_async.core.imports import require_extra

require_extra("sb3", "stable_baselines3")

# ruff: noqa: E402
import contextlib
import io
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from alf_async.async_unroller import require_factories
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space
from alf_async.core.validation import NonNegativeInt, checked
from alf_async.integrations.sb3.acting import Sb3Policy, acting_policy_factory
from alf_async.integrations.sb3.checks import built_model, check_model, check_options
from alf_async.integrations.sb3.hooks import LearnHooks
from alf_async.unroll.realtime.machine import core_budget
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.start import start_async

__all__ = ["learn_in_real_time"]

Model = TypeVar("Model", bound=OffPolicyAlgorithm)


def learn_in_real_time(
    env_factory: Callable[[], Any],
    model: Model | Callable[[gym.Env[Any, Any]], Model],
    total_timesteps: int,
    *,
    step_interval: float,
    callback: MaybeCallback = None,
    log_interval: int = 4,
    tb_log_name: str | None = None,
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
    **options: Any,
) -> Model:
    """Runs `model.learn` while an unroller steps the env every `step_interval` seconds. Returns the model.

    Args:
        env_factory: `() -> env`. It is called only in the unroller's process.
        model: a SAC, TD3, DDPG, DQN, TQC or CrossQ model, or a function `env -> model`. The function gets
            a stand-in that has the env's spaces and nothing else, and may wrap it in a `VecNormalize`. The
            unroller calls the function too, to learn the policy's form.
        total_timesteps: the env is stepped exactly this often, unless a callback stops it sooner.
        options: the options of `AsyncUnroller`. The arguments before them are those of `model.learn`.
    """
    total_timesteps = checked("total_timesteps", total_timesteps, NonNegativeInt)
    unroll_options = check_options({**options, "step_interval": step_interval})
    if isinstance(model, BaseAlgorithm):
        check_model(model)
        policy_factory = acting_policy_factory(model)
    elif callable(model) and not isinstance(model, type | torch.nn.Module):
        policy_factory = partial(_build_acting_policy, model)
    else:
        raise ConfError(
            f"{model!r:.200} is neither a model nor a function that builds one, such as "
            'lambda env: SAC("MlpPolicy", env).'
        )

    require_factories(env_factory, policy_factory)
    spec = UnrollSpec(env_factory, policy_factory, options=unroll_options)
    with start_async(spec.with_options(max_env_steps=total_timesteps)).wait_until_open() as unroller:
        if unroller.policies:
            raise ConfError("Stable-Baselines3 has one agent. Train a PettingZoo env with alf_async.train.")
        if not isinstance(model, BaseAlgorithm):
            model = built_model(model, unroller.observation_space, unroller.action_space)
        with _leaving_a_core(), LearnHooks(model, unroller).installed():
            return model.learn(
                total_timesteps,
                callback=callback,
                log_interval=log_interval,
                tb_log_name=tb_log_name or type(model).__name__,
                reset_num_timesteps=reset_num_timesteps,
                progress_bar=progress_bar,
            )


def _build_acting_policy(
    make_model: Callable[..., OffPolicyAlgorithm],
    observation_space: Space,
    action_space: Space,
    *,
    num_envs: int,
) -> Sb3Policy:
    # A verbose model would greet the user twice.
    with contextlib.redirect_stdout(io.StringIO()), _keeping_generators():
        model = built_model(make_model, observation_space, action_space)
    return acting_policy_factory(model)(observation_space, action_space, num_envs=num_envs)


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """Restores the global random generators, from which the env and exploration draw.

    Building a model that has a seed reseeds them.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _leaving_a_core() -> Iterator[None]:
    """Limits torch's threads, so that the learner leaves one core to the unroller."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, max(core_budget() - 1, 1)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
