"""The tick, which sync and async unrollers share: wait, step the envs, ask the policy, send the rows."""

import logging
import time
from collections.abc import Callable

from gymnasium.vector import VectorEnv

from alf_async.core.errors import UnrollerError
from alf_async.core.seeds import seed_global_generators
from alf_async.envs.batch import EnvBatch, LocalEnvs
from alf_async.envs.vector import VectorEnvs
from alf_async.envs.workers import GRACE_SECONDS, WorkerEnvs
from alf_async.envs.writer import BadValue
from alf_async.realtime.descriptors import wait_readable
from alf_async.realtime.pacer import POLL_SECONDS, Clock, Pacer
from alf_async.realtime.watchdog import Activity, ShutdownStep, Watchdog
from alf_async.unroll.devices import find_device
from alf_async.unroll.options import UnrollJob
from alf_async.unroll.outlet import Outlet
from alf_async.unroll.pilot import Pilot
from alf_async.unroll.status import Handshake, Status


class Actor:
    """Owns the envs, the pilot and the clock. Call `open`, and then `advance` until `finished`."""

    def __init__(
        self, job: UnrollJob, status: Status, watchdog: Watchdog, wants_stop: Callable[[], bool], clock: Clock
    ) -> None:
        self._job, self._status, self._watchdog = job, status, watchdog
        self._wants_stop, self._clock = wants_stop, clock
        options = job.options
        self._activities = options.activities(GRACE_SECONDS if options.env_processes else 0)
        self._thinking = Activity(b"the policy's step", options.step_timeout, "step_timeout")
        self._waiting = self._thinking._replace(name=b"waiting for the next tick")
        self._pacer = Pacer(options.step_interval, options.spin_seconds, clock)
        self._envs: EnvBatch = LocalEnvs(None)
        self._unsent = False  # the staging rows hold results that the outlet has not been given
        self._in_episode = False
        self._pausing = False  # latched, so that a pause that was seen is carried out
        self._longest_harmless_reset = (
            max(options.step_interval, 0.05) if options.is_real_time else float("inf")
        )
        self._give_up_at = float("inf")
        watchdog.shutdown_steps = self._shutdown_steps

    def open(self) -> Handshake:
        self._watchdog.set_last_resort(self._activities.longest + GRACE_SECONDS)
        self._watchdog.begin(self._activities.open)
        device = find_device(self._job.options.device, "The unroller's device")
        if self._job.options.seed is not None:
            seed_global_generators(*self._job.seeds(1))
        self._open_envs()
        job, envs = self._job, self._envs
        self._watchdog.begin(self._activities.open._replace(name=b"building the policy"))
        policy_seed, *env_seeds = job.seeds(1 + envs.size)
        self._unused_seeds = dict(enumerate(env_seeds))
        self._budget = job.step_budget(envs.size)

        self._pilot = pilot = Pilot(job, envs, self._status, device, policy_seed)
        self._staging, layout = pilot.staging, pilot.layout
        envs.attach(layout, pilot.staging.block)
        self._outlet = Outlet(job.options, layout.dtype.itemsize, envs.size, self._status, self.serve_jobs)
        self._unix_offset = time.time() - self._clock.now()
        # An action that leaves as soon as it is known needs an interval to take effect before the next step.
        self._lead = job.options.step_interval if envs.acts_early else 0.0
        worker_pids = envs.pids if isinstance(envs, WorkerEnvs) else []
        backend = (pilot.inference.backend, pilot.inference.fallback_reason)
        return Handshake(
            layout, pilot.weights, envs.size, self._outlet.ring, pilot.mailbox, *backend, worker_pids
        )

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
        return self._status.env_steps >= self._budget + self._status.extra_steps or self._wants_stop()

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
                wait_readable([self._pilot.mailbox.posted], min(patience, POLL_SECONDS))
            elif not status.acting_version:
                wait_readable([self._pilot.mailbox.posted], min(patience, POLL_SECONDS))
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
        self._pilot.take_weights()
        self._pausing = self._pausing or self._status.pause_wanted
        return not (self._pausing or self._wants_stop())

    def _keep_waiting(self) -> bool:
        return self.serve_jobs() and self._clock.now() <= self._give_up_at

    def _pause(self) -> None:
        """The plant moves on while paused, so the episode is cut here and `_start` begins a new one."""
        if self._in_episode:
            self._in_episode = False
            self._pilot.cut_episodes()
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
        self._pacer.restart(self._lead)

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
            self._pilot.begin_episodes(restarted)
        if ended := staging.ended():
            self._pilot.end_episodes()
        if self.finished:
            self._send_unsent()
        elif ended and not envs.resets_on_step:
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
        if self._clock.now() - reset_began > self._longest_harmless_reset and len(ended) < self._envs.size:
            self._longest_harmless_reset = float("inf")
            logging.getLogger("alf_async").warning(
                "While one env resets, the others of its unroller wait on their last action. Give each plant "
                "an unroller of its own, with num_unrollers."
            )
        self._pacer.excuse(reset_began, self._lead)

    def _reset(self, indices: list[int]) -> None:
        self._watchdog.begin(self._activities.reset)
        began = self._clock.now()
        self._envs.reset({index: self._unused_seeds.pop(index, None) for index in indices})
        self._staging.record_reset(indices, began + self._unix_offset, self._clock.now() - began)
        self._unsent = True
        self._pilot.begin_episodes(indices)

    def _act_and_send(self) -> None:
        going_on = self.serve_jobs()
        self._watchdog.begin(self._thinking)
        staging, began = self._staging, self._clock.now()
        self._pilot.act()
        answered = self._clock.now()
        if self._envs.acts_early and going_on:
            self._watchdog.begin(self._activities.act_now)
            self._envs.act_now()
            staging.action_left_at = answered + self._unix_offset
        staging.record_policy_time(answered - began)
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
