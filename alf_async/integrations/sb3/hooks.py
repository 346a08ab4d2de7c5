"""Makes `model.learn` follow an unroller.

Stable-Baselines3's own loop runs, so its schedules, logging and callbacks need no copy here. It is told which
action was taken instead of choosing one, and its updates give way to steps that are waiting.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit

from alf_async.core.spaces import Array
from alf_async.integrations.sb3.acting import Sb3Policy
from alf_async.integrations.sb3.envs import PlaybackEnv
from alf_async.integrations.sb3.normalizer import VecNormalizeCopy, VecNormalizeFeed
from alf_async.unroll.group import UnrollerGroup

_MOST_OWED = 1000  # At most this many postponed calls of `train` are kept, to be made up later.
_LOGGED = ("rate", "longest_gap", "lateness_p99", "missed_ticks", "dropped_steps", "policy_lag")


class _OutOfSteps(Exception):
    """The unroller finished in the middle of a rollout."""


class LearnHooks:
    """Replaces some methods of one model while it learns. `_own` holds the methods that it had before."""

    def __init__(self, model: OffPolicyAlgorithm, unroller: UnrollerGroup) -> None:
        self._model, self._unroller = model, unroller
        self._env = PlaybackEnv(unroller)
        vec_normalize = model.get_vec_normalize_env()
        self._feed = VecNormalizeFeed(model.env, vec_normalize) if model.env and vec_normalize else None
        self._acting = Sb3Policy(model.policy, VecNormalizeCopy(vec_normalize))
        self._acting.has_weights.fill_(True)
        self._sent_share: float | None = None
        self._has_new_statistics = False
        self._owed: deque[dict[str, int]] = deque(maxlen=_MOST_OWED)
        self._hooks: dict[str, Any] = {
            "collect_rollouts": self._collect_rollouts,
            "_sample_action": self._recorded_action,
            "train": self._train,
            "dump_logs": self._dump_logs,
            "_excluded_save_params": self._excluded_save_params,
        }
        if self._feed:
            self._hooks |= {"_init_callback": self._init_callback, "_store_transition": self._store_raw}
        self._own = {name: getattr(model, name) for name in self._hooks}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        model, own_env, feed = self._model, self._model.env, self._feed
        model.set_env(feed.env if feed else self._env)
        if feed:
            feed.mark()  # `learn` begins with a reset, when there is no real observation yet.
        vars(model).update(self._hooks)
        try:
            with feed.reading(self._env) if feed else contextlib.nullcontext():
                yield
            self._record_timing()
        finally:
            for name in self._hooks:
                delattr(model, name)
            model.env, model._last_obs = own_env, None

    def _excluded_save_params(self) -> list[str]:
        return [*self._own["_excluded_save_params"](), *self._hooks]

    def _init_callback(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the reset that `learn` begins with out of the statistics, before any user's code runs."""
        assert self._feed
        self._feed.roll_back()
        return self._own["_init_callback"](*args, **kwargs)

    def _collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        try:
            rollout = self._own["collect_rollouts"](*args, **kwargs)
        except _OutOfSteps:
            rollout = RolloutReturn(0, 0, continue_training=False)
        if not rollout.continue_training:
            self._unroller.stop()  # The plant stops now, since the callbacks may take long to end.
        return rollout

    def _recorded_action(self, *_: Any, **__: Any) -> tuple[Array, Array]:
        """Waits for the next step, and returns its action as the env had it and as replay keeps it."""
        model = self._model
        if not self._env.waiting and self._is_acting_outdated():
            self._send_weights()
        action = self._env.advance()
        if action is None:
            raise _OutOfSteps
        if not self._env.follows_on:
            self._begin_trajectory()
        if self._feed:
            self._has_new_statistics |= (
                self._feed.vec_normalize.training and self._feed.vec_normalize.norm_obs
            )
            if self._env.ends_episode:
                # Under plain `learn`, the next episode's first observation counts in place of the final one.
                self._feed.mark()
        is_box = isinstance(model.action_space, spaces.Box)
        return action, model.policy.scale_action(action) if is_box else action

    def _begin_trajectory(self) -> None:
        """Tells the model where a step began that does not follow the last: after a reset or a gap."""
        model = self._model
        assert model.env is not None
        if self._feed:
            self._feed.roll_back()
        # The reset takes the step's first observation through the model's wrappers.
        model._last_obs = model.env.reset()  # type: ignore[assignment]
        if self._feed:
            model._last_original_obs = self._feed.raw_observation()
        self._cut_trajectory()

    def _cut_trajectory(self) -> None:
        """Ends n-step returns at the newest stored step, as a time limit would."""
        buffer = self._model.replay_buffer
        if isinstance(buffer, NStepReplayBuffer) and buffer.size() and not buffer.dones[buffer.pos - 1, 0]:
            buffer.timeouts[buffer.pos - 1] = True

    def _store_raw(
        self,
        buffer: Any,
        action: Array,
        new_obs: Any,
        reward: Array,
        dones: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        assert self._feed
        # new_obs is the final observation already. The one in the info has been clipped and rounded.
        infos = [{key: value for key, value in infos[0].items() if key != "terminal_observation"}]
        with self._feed.storing():
            self._own["_store_transition"](buffer, action, new_obs, reward, dones, infos)

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        """Makes the updates that are owed, but gives way as soon as a whole rollout is waiting."""
        self._owed.append({"gradient_steps": gradient_steps, "batch_size": batch_size})
        while self._owed and not self._rollout_is_waiting():
            self._own["train"](**self._owed.popleft())
            self._send_weights()
            if self._unroller.options.is_real_time:  # A free-running env waits for the learner instead.
                self._env.fetch()
            if self._unroller.finished:
                return

    def _rollout_is_waiting(self) -> bool:
        train_freq, waiting = self._model.train_freq, self._env.waiting
        assert isinstance(train_freq, TrainFreq)
        if train_freq.unit == TrainFrequencyUnit.STEP:
            return len(waiting) >= train_freq.frequency
        return sum(step.ends_episode for step in waiting) >= train_freq.frequency

    def _is_acting_outdated(self) -> bool:
        share = self._random_share()
        return share != self._sent_share or (self._has_new_statistics and share < 1)

    def _random_share(self) -> float:
        model = self._model
        if model.num_timesteps < model.learning_starts and not (model.use_sde and model.use_sde_at_warmup):
            return 1.0
        if not isinstance(model, DQN):
            return 0.0
        if self._sent_share is None:  # `exploration_rate` is out of date until the run's first step.
            return model.exploration_schedule(1 - model.num_timesteps / model._total_timesteps)
        return model.exploration_rate

    def _send_weights(self) -> None:
        self._sent_share = self._random_share()
        self._acting.random_share.fill_(self._sent_share)
        if self._feed:
            self._acting.normalizer.copy_statistics(self._feed.vec_normalize)
            self._has_new_statistics = False
        self._unroller.update_parameter(self._acting)

    def _dump_logs(self) -> None:
        self._record_timing()
        self._own["dump_logs"]()

    def _record_timing(self) -> None:
        stats = self._unroller.stats()
        for name in _LOGGED:
            if np.isfinite(value := getattr(stats, name)):
                self._model.logger.record(f"real_time/{name}", value)
