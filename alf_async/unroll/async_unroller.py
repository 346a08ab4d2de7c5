"""The unroller that steps envs in spawned processes, on this machine or on Ray nodes."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from alf_async.core.errors import ConfError
from alf_async.realtime.descriptors import Waitable, wait_readable
from alf_async.unroll.options import UnrollJob, UnrollOptions
from alf_async.unroll.process_link import ProcessLink
from alf_async.unroll.remote.link import RemoteGroup
from alf_async.unroll.unroller import Unroller

_CHECK_SECONDS = 0.05  # how often a wait looks for a child's death or silence


class AsyncUnroller(Unroller):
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
        if not callable(env_factory) or isinstance(policy_factory, nn.Module) or not callable(policy_factory):
            raise ConfError(
                "AsyncUnroller takes two functions that build the env and the policy, not the objects "
                "themselves: AsyncUnroller(lambda: gym.make(...), lambda: MyPolicy(...))."
            )
        super().__init__(UnrollOptions.from_keywords(options))
        indices = range(self.options.num_unrollers)
        jobs = [UnrollJob(env_factory, policy_factory, act, self.options, index) for index in indices]
        with self._closed_on_error():
            for link in RemoteGroup(jobs).links if self.options.nodes else map(ProcessLink, jobs):
                self._links.append(link)  # one by one, so that a failure closes those before it
            self._finish_start()

    @classmethod
    def from_conf(cls, conf: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "AsyncUnroller":
        """Loads a conf, by file or name. The spawned process loads it again to build the env and policy."""
        from alf_async.training.from_conf import load_run_conf

        return cls(**load_run_conf(conf, overrides).unroller_arguments())

    def _wait(self, seconds: float, waitables: Sequence[Waitable] = ()) -> None:
        news = [waitable for link in self._links for waitable in link.waitables]
        wait_readable([*waitables, *news], min(seconds, _CHECK_SECONDS))
