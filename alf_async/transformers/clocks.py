"""Finds the readings that only ever rise or only fall, and so never come back to what was learned of them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from alf_async.core.steps import StepType

_CLOCK_CHANGES = 20  # So many changes, all in one direction, make a reading a clock.


class Origins(NamedTuple):
    """Says where the steps of a batch came from. A stream is one env's steps in one launch or dataset."""

    streams: NDArray[np.int64]  # It has a number for each step.
    # Each recorded episode has been a stream of its own, so a clock looks like an episode's progress.
    is_ambiguous: bool = False


class Streams:
    """Numbers the streams of a learner's steps. A row's `sequence` starts anew with each of them."""

    COLUMNS = ("source", "sequence", "step_type")

    def __init__(self) -> None:
        self._newest: dict[tuple[bool, int], tuple[int, float]] = {}  # It has each env's stream and sequence.
        self._count = self._prior_episodes = 0
        self._spans_a_reset = False

    def origins(self, columns: list[list[int]], endings: int, is_prior: bool) -> Origins:
        """Takes the COLUMNS of the rows at which the steps began, and how many episodes they ended."""
        streams = []
        for source, sequence, step_type in zip(*columns, strict=True):
            stream, before = self._newest.get((is_prior, source), (0, math.inf))
            if sequence <= before:
                stream = self._count = self._count + 1
            elif step_type == StepType.FIRST:
                self._spans_a_reset = True
            self._newest[is_prior, source] = stream, sequence
            streams.append(stream)
        self._prior_episodes += endings if is_prior else 0
        return Origins(np.array(streams), self._prior_episodes > 1 and not self._spans_a_reset)


class ClockFinder(nn.Module):
    """Compares each value only with the one before it in its stream, since a clock may restart with each."""

    _changes: torch.Tensor  # [2, ...]: how often each reading has fallen and risen
    _was_clock: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("_changes", torch.zeros(2, *shape, dtype=torch.int64), persistent=False)
        self.register_buffer("_was_clock", torch.zeros(shape, dtype=torch.bool), persistent=False)
        self.origins: Origins | None = None  # The learner sets those of the next batch.
        self._is_ambiguous = False
        self._latest: list[torch.Tensor] = []  # Its one tensor has the newest values of each of `_streams`.
        self._streams = np.zeros(0, np.int64)

    def start_from(self, was_clock: torch.Tensor) -> None:
        """Forgets all steps. The readings that were clocks before stay so until they turn."""
        self._changes.zero_()
        self._was_clock.copy_(was_clock)
        self._latest, self._streams = [], self._streams[:0]

    def add(self, values: torch.Tensor) -> None:
        origins, self.origins = self.origins, None
        if origins is None or len(origins.streams) != len(values):  # A subclass may pass on only some steps.
            origins = Origins(np.zeros(len(values), np.int64))
        streams, self._is_ambiguous = np.append(self._streams, origins.streams), origins.is_ambiguous
        order = streams.argsort(kind="stable")
        streams, values = streams[order], torch.cat([*self._latest, values])[order]
        is_newest = np.append(streams[:-1] != streams[1:], True)
        steps = values.diff(dim=0)[np.flatnonzero(~is_newest)]
        self._changes += torch.stack([steps < 0, steps > 0]).sum(1)
        self._latest, self._streams = [values[np.flatnonzero(is_newest)]], streams[is_newest]

    @property
    def is_clock(self) -> torch.Tensor:
        is_shown = (self._changes.amax(0) >= _CLOCK_CHANGES) & (not self._is_ambiguous)
        return (self._changes.amin(0) == 0) & (is_shown | self._was_clock)
