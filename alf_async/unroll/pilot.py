"""The policy's side of an actor: which weights act, and how their answer gets into the rows."""

from functools import partial

import numpy as np
import torch

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import bounds, space_nest
from alf_async.envs.actions import ChangeLimiter, action_writers
from alf_async.envs.batch import EnvBatch
from alf_async.realtime.mailbox import SLOTS, Mailbox
from alf_async.realtime.memory import require_memory
from alf_async.unroll.inference import Inference, probe
from alf_async.unroll.options import UnrollJob
from alf_async.unroll.plain_policy import build_policy
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status
from alf_async.unroll.weights import WeightsLayout


class Pilot:
    """Builds the policy, and with it the layout of the rows, which depends on what the policy records."""

    def __init__(
        self, job: UnrollJob, envs: EnvBatch, status: Status, device: torch.device, seed: int
    ) -> None:
        options, spaces = job.options, (envs.observation_space, envs.action_space)
        options.require_one_env_if_needed(envs.size)
        bare = Layout(*spaces, options.info_specs)
        example = bare.time_step(_example_rows(bare, envs.size))
        with torch.random.fork_rng(devices=[]):  # in sync mode the generator is the learner's
            policy, weights_owner = build_policy(job.policy_factory, job.act, spaces, envs.size)
            self.layout = layout = Layout(*spaces, bare.env_info, *probe(policy, example, options.greedy))
        self.staging = staging = Staging(layout, _example_rows(layout, envs.size), job.index * envs.size)
        self._action_writers = action_writers(layout, staging.rows)
        self._limiter = None
        if options.max_action_change is not None:
            self._limiter = ChangeLimiter(
                layout, staging.rows, options.max_action_change, options.safe_action
            )

        self.weights = weights = WeightsLayout.of(weights_owner)
        require_memory(SLOTS * weights.nbytes, "The mailbox for weights", "Use a smaller policy.")
        self.mailbox = Mailbox(weights.nbytes)
        make = partial(Inference, policy, layout.time_step(staging.rows), weights, self.mailbox.slots)
        make = partial(make, device=device, seed=seed, weights_owner=weights_owner)
        self.inference = make(greedy=options.greedy)
        self._greedy_inference = make(greedy=True) if options.greedy_episodes else None

        self._status, self._swaps_between_episodes = status, options.swap_between_episodes
        self._acting = self.inference
        self._holds_weights = False

    def take_weights(self) -> None:
        status = self._status
        if status.posted_version == status.acting_version or self._holds_weights:
            return
        if post := self.mailbox.collect():
            version, slot = post
            self.inference.use_slot(slot)
            if self._greedy_inference:
                self._greedy_inference.use_slot(slot)
            status.acting_version = version

    def begin_episodes(self, indices: list[int]) -> None:
        status = self._status
        greedy = (
            self._greedy_inference if status.greedy_episodes_done < status.greedy_episodes_wanted else None
        )
        # All episodes of an evaluation are played by the weights that began it.
        self._holds_weights = greedy is not None and self._acting is greedy
        self.take_weights()
        self._acting = greedy or self.inference
        self._holds_weights = self._swaps_between_episodes or greedy is not None
        self.staging.rows["greedy"] = greedy is not None
        self._acting.reset_state(np.array(indices))

    def end_episodes(self) -> None:
        self._status.greedy_episodes_done += self._acting is self._greedy_inference

    def cut_episodes(self) -> None:
        self._holds_weights = False

    def act(self) -> None:
        actions, recorded = self._acting.step()
        for write, action in zip(self._action_writers, actions, strict=True):
            write(action)
        if self._limiter:
            self._limiter.limit(self.staging.started())
        # What a greedy step records need not fit the rows, and no learner reads it.
        self.staging.record_answer(
            recorded if self._acting is self.inference else None, self._status.acting_version
        )


def _example_rows(layout: Layout, count: int) -> Rows:
    """Rows whose observations and actions are in their spaces, to try the policy on before anything moves."""
    rows = layout.empty(count)
    for group, space in [("observation", layout.observation_space), ("prev_action", layout.action_space)]:
        for path, leaf in leaves_with_paths(space_nest(space)):
            rows[path_name(group, path)] = np.clip(0, *bounds(leaf))
    return rows
