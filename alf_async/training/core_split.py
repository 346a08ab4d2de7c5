"""Shares the cores between the learner and the unrollers."""

import logging
from collections.abc import Sequence

import threadpoolctl
import torch

from alf_async.config.trainer_config import TrainerConfig
from alf_async.unroll.realtime.machine import confine_to, cpu_quota, usable_cores

_MOST_THREADS = 8  # More only slow down the small batches of RL.


class CoreSplit:
    """Leaves a core to each unroller and to each process of a policy, as far as there are any.

    Unless `unroll_cores` pins them, the scheduler finds the unrollers the free cores, so that several runs on
    one machine do not pile up on the same one.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        cores = usable_cores()
        self.unrollers: Sequence[int] | None = config.unroll.cores or cores
        unroll, has_server = config.unroll, config.unroll.inference == "server" and config.async_unroll
        self._policy_processes = unroll.num_unrollers if unroll.is_in_background else int(has_server)
        reserved = config.unroll.cores or cores[-unroll.num_unrollers - self._policy_processes :]
        if config.unroll.ray_address:  # The unrollers are elsewhere, and Ray needs a core here.
            self.unrollers, reserved = config.unroll.cores, cores[-1:]
        self.learner = [core for core in cores if core not in reserved] or cores[:1]

    def limit_threads(self, is_real_time: bool) -> None:
        threadpoolctl.threadpool_limits(1, "blas")  # NumPy's threads would spin for work that never comes.
        config, quota = self._config, cpu_quota()
        unrollers = (
            0
            if config.unroll.ray_address
            else config.unroll.num_unrollers * config.async_unroll + self._policy_processes
        )
        threads = config.learner_threads or max(
            int(min(len(self.learner), _MOST_THREADS, quota - unrollers)), 1
        )
        torch.set_num_threads(threads)
        # A quota of all the cores that there are cannot be spent.
        if is_real_time and quota < min(threads + unrollers, len(usable_cores())):
            logging.getLogger("alf_async").warning(
                "This run keeps %d cores busy, under a CPU quota of %g. Whenever that is spent, all its "
                "processes stall, for up to 100 ms, and so does the clock. Raise the quota, or give it whole "
                "cores instead, as with `docker run --cpuset-cpus` or systemd's AllowedCPUs.",
                *(threads + unrollers, quota),
            )

    def confine_learner(self, is_real_time: bool) -> None:
        """Call it after the unrollers have started, or they would do their imports on these cores."""
        config = self._config
        if config.async_unroll and (is_real_time or config.unroll.cores):
            confine_to(self.learner)
