"""Shares the cores between the learner and the unrollers."""

from collections.abc import Sequence

import threadpoolctl
import torch

from alf_async.config.trainer_config import TrainerConfig
from alf_async.realtime.cores import confine_to, usable_cores

_MOST_THREADS = 8  # more only slow down the small batches of RL


class CoreSplit:
    """Leaves a core to each unroller, as far as there are any.

    Unless `unroll_cores` pins them, the scheduler finds the unrollers the free cores, so that several runs on
    one machine do not pile up on the same one.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        cores = usable_cores()
        self.unrollers: Sequence[int] | None = config.unroll.cores or cores
        reserved = config.unroll.cores or cores[-config.unroll.num_unrollers :]
        if config.unroll.ray_address:  # the unrollers are elsewhere, and Ray needs a core here
            self.unrollers, reserved = config.unroll.cores, cores[-1:]
        self.learner = [core for core in cores if core not in reserved] or cores[:1]

    def limit_threads(self) -> None:
        threadpoolctl.threadpool_limits(1, "blas")  # NumPy's threads would spin for work that never comes
        torch.set_num_threads(self._config.learner_threads or min(len(self.learner), _MOST_THREADS))

    def confine_learner(self, is_real_time: bool) -> None:
        """Once the unrollers have started, or they would do their imports on the learner's cores."""
        config = self._config
        if config.async_unroll and (is_real_time or config.unroll.cores):
            confine_to(self.learner)
