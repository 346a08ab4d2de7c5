"""Shares the cores between the learner and the unrollers."""

import threadpoolctl
import torch

from alf_async.config.trainer_config import TrainerConfig
from alf_async.realtime.cores import confine_to, usable_cores

_MOST_THREADS = 8  # more only slow down the small batches of RL


class CoreSplit:
    """Leaves a core to each unroller, as far as there are any.

    The unrollers are not pinned: the scheduler finds them the free cores, and several runs on one machine do
    not pile up on the same one.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self.all = usable_cores()
        self.learner = self.all[: max(len(self.all) - config.num_unrollers, 1)]

    def limit_learner(self) -> None:
        config = self._config
        threadpoolctl.threadpool_limits(1, "blas")  # NumPy's threads would spin for work that never comes
        torch.set_num_threads(config.learner_threads or min(len(self.learner), _MOST_THREADS))
        if config.async_unroll and config.unroll_step_interval:
            confine_to(self.learner)
