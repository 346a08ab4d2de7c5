"""The env's settings, which confs know as `create_environment`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from alf_async.config.decorator import configurable, option_values, with_unroll_settings
from alf_async.core.errors import ConfError
from alf_async.core.spaces import FROM_GYM, refuse_old_gym
from alf_async.core.validation import check_fields, has_parameter
from alf_async.unroll.options import Envs
from alf_async.unroll.plant.hooks import stop_and_close

_ENV_NAME = "create_environment.env_name"


@configurable("create_environment")
@dataclass(frozen=True)
@with_unroll_settings("create_environment")
class EnvironmentConfig:
    env_name: str | None = None
    """A gymnasium id. `module:Env-v0` imports the module first."""
    env_factory: Callable[..., Any] | None = None
    """A function or class that makes an env, or a `VectorEnv` of any kind. Give it in place of `env_name`."""
    env_kwargs: Mapping[str, Any] | None = None
    """Keyword arguments for `gymnasium.make` or the `env_factory`."""
    wrappers: Sequence[Callable[..., Any]] = ()
    """Functions from env to env, innermost first."""

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def unroll(self) -> Envs:
        """The settings that are options of the unroller."""
        return Envs(**option_values(self, Envs))

    def open(self, **more_arguments: Any) -> Any:
        """Makes one env, with its wrappers."""
        arguments = {**(self.env_kwargs or {}), **more_arguments}
        env = self.env_factory(**arguments) if self.env_factory else _make(str(self.env_name), arguments)
        try:
            # A wrapper would refuse such an env too, but with a message that does not name the cause.
            refuse_old_gym(getattr(env, "observation_space", None))
            for wrapper in self.wrappers:
                env = wrapper(env)
        except BaseException:
            stop_and_close(env)
            raise
        return env

    def open_unconnected(self) -> Any:
        """Makes an env that leaves its plant alone. It returns None if the factory has no `connect`."""
        return (
            self.open(connect=False)
            if self.env_factory and has_parameter(self.env_factory, "connect")
            else None
        )


def _make(name: str, arguments: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """Calls `gymnasium.make`, and turns the failures that the conf has caused into ConfErrors."""
    module, _, plain_name = name.rpartition(":")
    if ":" in module or module.endswith(".py") or not gym.envs.registration.ENV_ID_RE.fullmatch(plain_name):
        raise ConfError(
            f"env_name {name!r} is not an env id. Write 'Env-v0', or 'package.module:Env-v0' to import it.",
            setting=_ENV_NAME,
        )
    try:
        # Every result is checked anyway, and gymnasium's checker warns of habits that do no harm here.
        return gym.make(name, **{"disable_env_checker": True, **arguments})
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        if plain_name in repr(getattr(sys.modules.get("gym.envs"), "registry", "")):
            message = f"{plain_name!r} is registered with the old `gym` package. {FROM_GYM}"
            raise ConfError(message, setting=_ENV_NAME) from None
        raise ConfError(
            f"{error}\nCheck env_name. If a module registers {plain_name!r}, write 'module:{plain_name}'.",
            setting=_ENV_NAME,
        ) from None
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        hint = f" That is the old `gym` package. {FROM_GYM}" * ("named 'gym'" in str(error))
        raise ConfError(f"The env {name!r} needs something that is not installed: {error}{hint}") from None
    except TypeError as error:
        if "<class 'gym." in str(error):
            raise ConfError(f"{name!r} is made with the old `gym` package. {FROM_GYM}") from None
        # The conf is at fault only if the call itself was refused. A deeper traceback is a bug in the env.
        call = (error.__context__ or error).__traceback__
        if call is None or call.tb_next:
            raise
        raise ConfError(
            f"create_environment.env_kwargs do not fit {name!r}: {error}",
            setting="create_environment.env_kwargs",
        ) from None
