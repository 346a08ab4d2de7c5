"""Ends episodes with the marks that a person or a classifier gives, and corrects those marks later."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import AlfError, ConfError
from alf_async.core.layout import Rows
from alf_async.core.marks import MARK_OF_WORD, Mark, reward_by_marks, with_mark
from alf_async.core.steps import StepType
from alf_async.runs.counters import Counters
from alf_async.runs.marks import STILL_RUNNING, End, StoredMarks, news_of
from alf_async.runs.requests import Asking
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.training.success import SuccessClassifier, classifier_for
from alf_async.unroll.group import UnrollerGroup

_FIELDS = [
    *End._fields,
    "sequence",
    "step_type",
    "episode_length",
    "episode_return",
    "reward",
    "discount",
    "mark",
]
_LATE_SECONDS = 1.0  # A mark that comes this early in an episode was meant for the one before.
_OWN_CLASSIFIER = "success_classifier.pt"

_logger = logging.getLogger("alf_async")


class _Wish(NamedTuple):
    """A mark that waits for the end of the episode to which the row of that `sequence` belongs."""

    mark: Mark
    sequence: int
    requests: tuple[Asking, ...]


class MarkDesk:
    """The tick is only asked to end an episode. The mark is put on its last row when that arrives here."""

    def __init__(
        self,
        unroller: UnrollerGroup,
        config: TrainerConfig,
        counters: Counters,
        classifier: SuccessClassifier | None,
        root_dir: Path | None = None,
        on_change: Callable[[Rows], None] = lambda row: None,
    ) -> None:
        """The rows are stored in `root_dir`, if anywhere. `on_change` gets each whose mark changes later."""
        self._unroller, self._counters, self._root_dir = unroller, counters, root_dir
        self._is_reward, self._classifier, self._on_change = bool(config.reward_from), classifier, on_change
        if self._is_reward and unroller.policies:
            raise ConfError(
                "TrainerConfig.reward_from is for an env of one agent.", setting="TrainerConfig.reward_from"
            )
        dtype = [(name, unroller.layout.dtype[name]) for name in _FIELDS]
        self._newest = np.zeros(unroller.num_envs, dtype)  # by source; its time is 0 before the first
        self._ended, self._began_at = self._newest.copy(), np.zeros(unroller.num_envs)  # likewise
        self._last_marked: Rows | None = None
        self._wishes: dict[int, _Wish] = {}
        self._placed: list[
            tuple[Rows, _Wish]
        ] = []  # These have their row, and are answered once it is stored.
        self.requests: list[Asking] = []  # Any thread may append.

    def adapt(self, rows: Rows) -> None:
        """Puts the marks, and any rewards for them, into rows that nobody else has seen."""
        if self._classifier:
            for source, sequence in self._classifier.first_successes(rows):
                self._wishes.setdefault(source, _Wish(Mark.RECOGNISED, sequence, ()))
        for source in [*self._wishes]:
            self._stamp(rows, source)
        if self._is_reward:
            reward_by_marks(rows)
        self._newest[rows["source"]] = rows[_FIELDS]
        if len(edges := rows[_FIELDS][rows["step_type"] != StepType.MID]):
            is_last = edges["step_type"] == StepType.LAST
            self._ended[edges["source"][is_last]] = edges[is_last]
            self._began_at[edges["source"][~is_last]] = time.monotonic()
        if self._wishes or self._placed:
            self._ask_for_ends()

    def _stamp(self, rows: Rows, source: int) -> None:
        wish, own = self._wishes[source], np.flatnonzero(rows["source"] == source)
        if not wish.requests:  # The classifier's row is among these, unless it came earlier.
            own = own[np.argmax(rows["sequence"][own] == wish.sequence) :] if len(own) else own
        for place in np.flatnonzero(rows["step_type"][own] != StepType.MID)[:1].tolist():
            del self._wishes[source]
            place -= rows["step_type"][own[place]] == StepType.FIRST  # A pause or a restart has cut it.
            if place < 0:
                self._placed.append((self._newest[[source]], wish))
            else:
                rows["mark"][own[place]] = wish.mark
                self._placed.append((rows[_FIELDS][own[[place]]].astype(self._newest.dtype), wish))

    def _ask_for_ends(self) -> None:
        """An unroller takes one such request at a time."""
        statuses = self._unroller.statuses
        size, wanted = self._unroller.num_envs // len(statuses), [0] * len(statuses)
        for source, wish in self._wishes.items():
            wanted[source // size] = 1 + wish.sequence * size + source % size
        for status, code in zip(statuses, wanted, strict=True):
            status.end_wanted = code

    def hear(self) -> None:
        """Has the episodes ended for which there are new requests."""
        for request in [each for each in self.requests if self._is_for_now(each)]:
            self.requests.remove(request)
            source = json.loads(request.argument).get("source", 0)
            if refusal := self._refusal(source):
                request.answer(False, refusal)
                continue
            wish = _Wish(MARK_OF_WORD[request.word], int(self._newest["sequence"][source]), (request,))
            if self._has_just_ended(source, request.time):
                self._placed.append((self._ended[[source]], wish))
            else:
                earlier = self._wishes[source].requests if source in self._wishes else ()
                self._wishes[source] = wish._replace(requests=(*earlier, request))
                self._ask_for_ends()

    def _refusal(self, source: int) -> str | None:
        if self._unroller.policies:
            return "A mark is for an env of one agent, and this one has several."
        if source not in range(len(self._newest)):
            return f"There is no env {source}. They count from 0 to {len(self._newest) - 1}."
        return None if self._newest["time"][source] else "No episode has begun yet."

    def _has_just_ended(self, source: int, pressed_at: float) -> bool:
        newest, ended = self._newest[source], self._ended[source]
        follows = ended["time"] and ended["sequence"] + 1 + newest["episode_length"] == newest["sequence"]
        is_early = follows and pressed_at < self._began_at[source] + _LATE_SECONDS
        return bool(is_early or newest["step_type"] == StepType.LAST)

    def _is_for_now(self, request: Asking) -> bool:
        return request.word != "unmark" and "time" not in json.loads(request.argument)

    def settle(self, has_ended: bool = False) -> None:
        """Call it while all rows so far are on the disk. It answers the requests that are carried out."""
        self.hear()
        if self._wishes and (has_ended or (self._unroller.is_paused and not self._unroller.get_queue_size())):
            self._placed += [(self._newest[[source]], wish) for source, wish in self._wishes.items()]
            self._wishes.clear()
            self._ask_for_ends()
        while self._placed:
            row, wish = self._placed.pop(0)
            self._answer(wish.requests, End.of(row[0]), wish.mark, row)
        for request in [each for each in self.requests if not self._is_for_now(each)]:
            self.requests.remove(request)
            if "time" in (given := json.loads(request.argument)):
                self._answer(
                    (request,), End(given["source"], given["time"]), MARK_OF_WORD[request.word], None
                )
            elif (latest := self._latest_mark()) is not None:
                self._answer((request,), End.of(latest[0]), Mark.NONE, latest)
            else:
                request.answer(False, "There is no mark to take back.")

    def _latest_mark(self) -> Rows | None:
        if self._last_marked is not None or not self._root_dir:
            return self._last_marked
        return next((np.array([row]) for row in StoredMarks(self._root_dir).ends()), None)

    def _answer(self, requests: tuple[Asking, ...], end: End, mark: Mark, known: Rows | None) -> None:
        """Gives the mark to that end everywhere. `known` is its row, for the case that this is not stored."""
        try:
            if known is not None and known["step_type"][0] == StepType.FIRST:
                raise ConfError("The episode has no step yet.")
            if known is None and not self._root_dir:
                raise ConfError("A player has the folder. Change the marks of stored episodes after it.")
            unended = map(End.of, self._newest[self._newest["step_type"] != StepType.LAST])
            if known is None and end in unended and not self._unroller.is_paused:
                raise ConfError(STILL_RUNNING)
            if (row := self._change(end, mark, known)) is None:
                raise ConfError("That episode is not among the stored ones.")
        except AlfError as error:
            for request in requests:
                request.answer(False, str(error))
            return
        self._last_marked = row if mark else None
        for request in requests:
            request.answer(True, news_of(row[0]))
        if self._classifier and self._root_dir and requests:
            self._correct_classifier(self._classifier, self._root_dir, end)

    def _change(self, end: End, mark: Mark, known: Rows | None) -> Rows | None:
        row = StoredMarks(self._root_dir).change(end, mark, self._is_reward) if self._root_dir else None
        if row is None and known is not None:
            row = with_mark(known, mark, self._is_reward)
        if row is not None:
            self._counters.change_mark(row)
            self._on_change(row)
        return row

    def _correct_classifier(self, classifier: SuccessClassifier, root_dir: Path, end: End) -> None:
        """It learns from the person's mark, and then judges its own earlier marks anew."""
        stored = StoredMarks(root_dir)
        if not classifier.learn_from(stored, end):
            return
        classifier.save(root_dir / _OWN_CLASSIFIER)
        doubted = classifier.no_longer_recognised(stored)
        for each in doubted:
            self._change(each, Mark.NONE, None)
        _logger.info("The classifier has learned from that mark, and takes back %d of its own.", len(doubted))


def own_classifier(
    config: TrainerConfig, unroller: UnrollerGroup, root_dir: Path
) -> SuccessClassifier | None:
    return classifier_for(config.reward_from, unroller.layout, root_dir / _OWN_CLASSIFIER)


class Marking(Observer):
    """It must come after whatever stores the rows."""

    def __init__(self, listeners: Sequence[Observer]) -> None:
        self._listeners = listeners

    def _tell(self, row: Rows) -> None:
        self.run.learner.amend(row)
        for listener in self._listeners:
            listener.on_mark(row)

    def on_start(self) -> None:
        run, root_dir = self.run, self.run.folder.path
        classifier = own_classifier(run.config, run.unroller, root_dir)
        self.desk = MarkDesk(run.unroller, run.config, run.counters, classifier, root_dir, self._tell)

    def adapt_rows(self, rows: Rows) -> None:
        self.desk.adapt(rows)

    def on_iteration(self) -> None:
        if self.desk.requests:
            self.desk.hear()

    def on_status(self, figures: Figures) -> None:
        self.desk.settle()

    def on_end(self, ending: Ending) -> None:
        self.desk.settle(has_ended=True)
