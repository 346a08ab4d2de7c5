"""The tick, which sync and async unrollers share: wait, step the envs, ask the policy, send the rows."""

import time
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import bounds, space_nest
from alf_async.envs.actions import action_writers
from alf_async.envs.batch import EnvBatch, LocalEnvs
from alf_async.envs.vector import VectorEnvs
from alf_async.envs.workers import GRACE_SECONDS, WorkerEnvs
from alf_async.envs.writer import BadValue
from alf_async.realtime.descriptors import wait_readable
from alf_async.realtime.mailbox import SLOTS, Mailbox
from alf_async.realtime.memory import require_memory
from alf_async.realtime.pacer import POLL_SECONDS, Clock, Pacer
from alf_async.realtime.watchdog import Activity, ShutdownStep, Watchdog
from alf_async.unroll.devices import find_device
from alf_async.unroll.inference import Inference, probe
from alf_async.unroll.options import UnrollJob
from alf_async.unroll.outlet import Outlet
from alf_async.unroll.plain_policy import build_policy
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Handshake, Status
from alf_async.unroll.weights import WeightsLayout


class Actor:
    """Owns the envs and the acting copy of the policy. Call `open`, and then `advance` until `finished`."""

    def __init__(
        self, job: UnrollJob, status: Status, watchdog: Watchdog, wants_stop: Callable[[], bool], clock: Clock
    ) -> None:
        self._job, self._status, self._watchdog = job, status, watchdog
        self._wants_stop, self._clock = wants_stop, clock
        options = job.options
        self._activities = options.activities(GRACE_SECONDS if options.env_processes else 0)
        self._thinking = Activity(b"the policy's step", options.step_timeout, "step_timeout")
        self._waiting = self._thinking._replace(name=b"waiting for the next tick")
        self._pacer = Pacer(options.step_interval, clock)
        self._envs: EnvBatch = LocalEnvs(None)
        self._unsent = False  # the staging rows hold results that the outlet has not been given
        self._in_episode = False
        self._pausing = False  # latched, so that a pause that was seen is carried out
        self._give_up_at = float("inf")
        watchdog.shutdown_steps = self._shutdown_steps

    def open(self) -> Handshake:
        self._watchdog.set_last_resort(self._activities.longest + GRACE_SECONDS)
        self._watchdog.begin(self._activities.open)
        device = find_device(self._job.options.device, "The unroller's device")
        self._open_envs()
        job, envs = self._job, self._envs
        self._watchdog.begin(self._activities.open._replace(name=b"building the policy"))
        policy_seed, *env_seeds = job.seeds(1 + envs.size)
        self._unused_seeds = dict(enumerate(env_seeds))
        self._budget = job.step_budget(envs.size)

        spaces = (envs.observation_space, envs.action_space)
        bare = Layout(*spaces, job.options.info_specs)
        example = bare.time_step(_example_rows(bare, envs.size))
        with torch.random.fork_rng(devices=[]):  # in sync mode the generator is the learner's
            policy, weights_owner = build_policy(job.policy_factory, job.act, spaces, envs.size)
            layout = Layout(*spaces, bare.env_info, *probe(policy, example, job.options.greedy))
        self._staging = staging = Staging(layout, _example_rows(layout, envs.size), job.index * envs.size)
        envs.attach(layout, staging.block)
        self._action_writers = action_writers(layout, staging.rows)

        weights = WeightsLayout.of(weights_owner)
        require_memory(SLOTS * weights.nbytes, "The mailbox for weights", "Use a smaller policy.")
        self._mailbox = Mailbox(weights.nbytes)
        self._inference = Inference(
            policy,
            layout.time_step(staging.rows),
            weights,
            self._mailbox.slots,
            greedy=job.options.greedy,
            device=device,
            seed=policy_seed,
            weights_owner=weights_owner,
        )
        self._outlet = Outlet(job.options, layout.dtype.itemsize, envs.size, self._status, self.serve_jobs)
        self._unix_offset = time.time() - self._clock.now()
        return Handshake(layout, weights, envs.size, self._outlet.ring, self._mailbox)

    def _open_envs(self) -> None:
        factory, options = self._job.env_factory, self._job.options
        if options.env_processes:
            self._envs = workers = WorkerEnvs(self._watchdog.pulse)
            workers.open(factory, options.num_envs, options.safe_action, options.activities())
        elif isinstance(first := factory(), VectorEnv):
            self._envs = vector = VectorEnvs(first)
            vector.configure(options.num_envs, options.safe_action)
        else:
            self._envs = local = LocalEnvs(options.safe_action)
            local.add(first)
            while local.size < options.num_envs:
                self._watchdog.begin(self._activities.open)
                local.add(factory())

    @property
    def finished(self) -> bool:
        return self._status.env_steps >= self._budget or self._wants_stop()

    def advance(self, patience: float = float("inf")) -> None:
        """Does the next thing that is due, unless that means waiting for over `patience` seconds."""
        status = self._status
        self._give_up_at = self._clock.now() + patience
        try:
            if self._in_episode and not self._pausing:
                self._tick()
                if not self._pausing:
                    return
            self.serve_jobs()
            if self._pausing:
                self._pause()
                wait_readable([self._mailbox.posted], min(patience, POLL_SECONDS))
            elif not status.acting_version:
                wait_readable([self._mailbox.posted], min(patience, POLL_SECONDS))
            elif not self._outlet.ring.has_room(self._envs.size):
                status.paused = False
                wait_readable([self._outlet.ring.freed], min(patience, POLL_SECONDS))
            else:
                self._start()
        except BadValue as error:
            raise UnrollerError(f"At step {status.env_steps:,}, {error}") from None

    def serve_jobs(self) -> bool:
        """Every wait calls this: it takes new weights and shows a heartbeat. False on a stop or pause."""
        self._watchdog.begin(self._waiting)
        status = self._status
        if status.posted_version != status.acting_version and (post := self._mailbox.collect()):
            version, slot = post
            self._inference.use_slot(slot)
            status.acting_version = version
        self._pausing = self._pausing or status.pause_wanted
        return not (self._pausing or self._wants_stop())

    def _keep_waiting(self) -> bool:
        return self.serve_jobs() and self._clock.now() <= self._give_up_at

    def _pause(self) -> None:
        """The plant moves on while paused, so the episode is cut here and `_start` begins a new one."""
        if self._in_episode:
            self._in_episode = False
            for stop in self._envs.safe_stops():
                self._watchdog.begin(self._activities.safe_stop)
                stop()
        self._send_unsent()
        self._watchdog.set_last_resort(None)  # a sync trainer may now be frozen, by Ctrl-Z, for any time
        self._pausing, self._status.paused = False, True

    def _start(self) -> None:
        self._status.paused = False
        self._in_episode = True
        self._watchdog.set_last_resort(self._activities.longest + GRACE_SECONDS)
        self._reset(list(range(self._envs.size)))
        self._act_and_send()
        self._pacer.restart()

    def _tick(self) -> None:
        pacer, staging, status, envs = self._pacer, self._staging, self._status, self._envs
        # Counted before the call, since one that crashes was made all the same.
        steps = envs.size - len(staging.ended()) if envs.resets_on_step else envs.size
        began = pacer.wait(self._keep_waiting)
        if began is None:
            return
        self._watchdog.begin(self._activities.step)
        status.env_steps += steps
        envs.step()
        staging.record_step(
            began + self._unix_offset, self._clock.now() - began, pacer.lateness, pacer.missed
        )
        status.missed_ticks += pacer.missed
        self._unsent = True

        if envs.resets_on_step and (restarted := staging.started()):
            staging.begin_episodes(restarted)
            self._inference.reset_state(np.array(restarted))
        if self.finished:
            self._send_unsent()
        elif not envs.resets_on_step and (ended := staging.ended()):
            self._replace_ended(ended)
        else:
            self._act_and_send()

    def _replace_ended(self, ended: list[int]) -> None:
        """Sends the LAST rows first, so that a slow or failing reset cannot hold them up."""
        self._outlet.send(*self._staging.copy_unanswered(ended))
        self._staging.mark_sent(ended)
        if not self.serve_jobs():
            return
        reset_began = self._clock.now()
        self._reset(ended)
        self._act_and_send()
        self._pacer.excuse(reset_began)

    def _reset(self, indices: list[int]) -> None:
        self._watchdog.begin(self._activities.reset)
        began = self._clock.now()
        self._envs.reset({index: self._unused_seeds.pop(index, None) for index in indices})
        self._staging.record_reset(indices, began + self._unix_offset, self._clock.now() - began)
        self._unsent = True
        self._inference.reset_state(np.array(indices))

    def _act_and_send(self) -> None:
        self.serve_jobs()
        self._watchdog.begin(self._thinking)
        staging, began = self._staging, self._clock.now()
        actions, recorded = self._inference.step()
        for write, action in zip(self._action_writers, actions, strict=True):
            write(action)
        staging.record_answer(recorded, self._status.acting_version, self._clock.now() - began)
        self._outlet.send(staging.rows, staging.block.memory)
        self._unsent = False

    def _send_unsent(self) -> None:
        """Every stop sends the last observation, though the policy has not answered it."""
        if self._unsent:
            self._unsent = False
            if indices := self._staging.unsent():
                self._outlet.send(*self._staging.copy_unanswered(indices), last_call=True)

    def _shutdown_steps(self) -> list[ShutdownStep]:
        return [(self._waiting, self._send_unsent), *self._envs.shutdown_steps(self._activities)]


def _example_rows(layout: Layout, count: int) -> Rows:
    """Rows whose observations and actions are in their spaces, to try the policy on before anything moves."""
    rows = layout.empty(count)
    for group, space in [("observation", layout.observation_space), ("prev_action", layout.action_space)]:
        for path, leaf in leaves_with_paths(space_nest(space)):
            rows[path_name(group, path)] = np.clip(0, *bounds(leaf))
    return rows
