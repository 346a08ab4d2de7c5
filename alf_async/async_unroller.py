"""The unroller that steps envs in spawned processes, on this machine or on Ray nodes."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.options import Internal, UnrollOptions
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.start import spawn_links


def require_factories(env_factory: object, policy_factory: object) -> None:
    if not callable(env_factory) or isinstance(policy_factory, nn.Module) or not callable(policy_factory):
        raise ConfError(
            "AsyncUnroller takes two functions that build the env and the policy, not the objects "
            "themselves: AsyncUnroller(lambda: gym.make(...), lambda: MyPolicy(...))."
        )


class AsyncUnroller(UnrollerGroup):
    """Steps envs on a steady clock in processes of their own, while this one learns.

    Returns once the envs are open, with `observation_space` and `action_space` set. Nothing moves before
    the first `update_parameter`.

    Args:
        env_factory: `() -> env`. It is called only in the spawned process.
        policy_factory: `(observation_space, action_space) -> module`, or without arguments.
        act: `(module, observation) -> action`, on tensors with a batch dimension. By default the module
            is called. A `Policy` needs none.
        options: the fields of `UnrollOptions`, above all `step_interval`, in seconds.
    """

    def __init__(
        self,
        env_factory: Callable[[], Any],
        policy_factory: Callable[..., Any],
        act: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        require_factories(env_factory, policy_factory)
        internal = options.pop("_internal", {})  # Only `from_conf` gives these.
        spec = UnrollSpec(env_factory, policy_factory, act, UnrollOptions.from_keywords(options))
        spec = spec.with_options(**internal)
        runs = []
        if isinstance(spec.options.base_policy, str) or isinstance(spec.options.fallback_policy, str):
            # These are imported here, as only a trained run needs gin.
            from alf_async.runs.trust import Trust
            from alf_async.training.agent.saved_policy import read_trained_runs, with_trained_runs

            runs = list(read_trained_runs(spec.options, {}, Trust(spec.options.trusted_runs)).values())
            spec = dataclasses.replace(spec, options=with_trained_runs(spec.options, runs))
        super().__init__(spec.options, spawn_links(spec))
        self.wait_until_open()
        for run in runs:  # The unroller has refused any that does not fit.
            run.require_fit(PlantDescription.of(self.layout, spec.options.step_interval))

    @classmethod
    def from_conf(cls, conf: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "AsyncUnroller":
        """Loads a conf, by file or name. The spawned process loads it again to build the env and policy."""
        from alf_async.training.from_conf import load_run_conf  # here, as nothing else needs gin

        spec = load_run_conf(conf, overrides).spec()
        options: dict[str, Any] = vars(spec.options) | {"explores": spec.options.base_policy is None}
        internal = {field.name: options.pop(field.name) for field in dataclasses.fields(Internal)}
        return cls(spec.env_factory, spec.policy_factory, _internal=internal, **options)
