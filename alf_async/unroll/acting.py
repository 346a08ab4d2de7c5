"""The policy as the tick sees it: which weights and which runner act, and how answers get into the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from alf_async.core.errors import UnrollerError
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.gate import ActionGate
from alf_async.unroll.realtime.pacer import POLL_SECONDS, Clock
from alf_async.unroll.realtime.watchdog import Watchdog
from alf_async.unroll.spec import HostedPolicy
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status
from alf_async.unroll.time_limits import activity, interruptible


@dataclass
class ActingPolicy:
    """Hands new weights to the runners, asks them for actions, and passes their answers through the gate."""

    options: UnrollOptions
    hosted: HostedPolicy
    gate: ActionGate
    staging: Staging
    status: Status
    watchdog: Watchdog
    clock: Clock
    lookouts: Sequence[Callable[[], None]] = ()  # they judge each row before any policy sees it

    def __post_init__(self) -> None:
        self.runner, self.greedy_runner, self._update_base, self.mailbox_reader = self.hosted[:4]
        self.thinking = interruptible(self.options, b"the policy's step", "step_timeout")
        self._loading = activity(self.options, b"taking new weights", "step_timeout")
        self._versions = self.staging.rows["policy_version"]
        self._acting = self.runner  # the one that plays this episode
        self._holds_weights = False  # if so, new weights wait until the episode ends

    def take_weights(self) -> None:
        if not self._holds_weights and (post := self.mailbox_reader.collect()):
            self.watchdog.begin(self._loading)
            version, slot = post
            for runner in filter(None, [self.runner, self.greedy_runner]):
                runner.use_weights(slot)
            self.status.acting_version = version

    def ask(self) -> None:
        """Asks the runner for the actions that answer the rows as they are now."""
        if self.staging.started:
            self._begin_episodes()
        self._asked_at = self.clock.now()
        self._versions.fill(self.status.acting_version)  # a runner that answers with others corrects it
        self.show_rows()
        self._acting.submit()

    def show_rows(self) -> None:
        """Shows the rows to the lookouts and the base policy. The learner needs that of LAST rows too."""
        for look in self.lookouts:
            look()
        self.watchdog.begin(self.thinking)
        self._update_base()

    def take_answer(self) -> bool:
        """Puts the answer into the rows, or returns False if it has yet to come."""
        if (answer := self._acting.poll(POLL_SECONDS)) is None:
            if self.clock.now() - self._asked_at > (thinking := self.thinking).limit:
                raise UnrollerError(
                    f"The policy has not answered for over {thinking.limit:g} s. If it needs longer, raise "
                    f"{thinking.setting}."
                )
            return False
        self.gate.admit(answer.actions)
        # What a greedy step records need not fit the rows, and no learner reads it.
        recorded = answer.recorded if self._acting is self.runner else None
        self.staging.record_answer(recorded, self.clock.now() - self._asked_at)
        return True

    def count_episode(self) -> None:
        self.status.greedy_episodes_done += self._acting is self.greedy_runner

    def cut_episodes(self) -> None:
        self._holds_weights = False

    def _begin_episodes(self) -> None:
        status = self.status
        greedy = self.greedy_runner if status.greedy_episodes_done < status.greedy_episodes_wanted else None
        # All episodes of an evaluation are played by the weights that began it.
        self._holds_weights = greedy is not None and self._acting is greedy
        self.take_weights()
        self._acting = greedy or self.runner
        self._holds_weights = self.options.swap_between_episodes or greedy is not None
        self.staging.mark_greedy(greedy is not None)
        self.watchdog.begin(self.thinking)
        self._acting.reset_state(np.array(self.staging.started))
