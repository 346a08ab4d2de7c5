"""Counts the handovers to the fallback and the violations of the stated limits, and tells of the first."""

import logging

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.safeguards import is_handover, violations
from alf_async.runs.counters import Counters
from alf_async.training.observer import Observer
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.spec import UnrollSpec

_STUCK_SECONDS, _FEWEST_STUCK_STEPS = 10.0, 500

_logger = logging.getLogger("alf_async")


class SafeguardTally:
    """Adds to the counters of a run, or to a player's."""

    def __init__(self, layout: Layout, options: UnrollOptions, counters: Counters) -> None:
        self._layout, self._counters, self._told = layout, counters, set[str]()
        counters.violations = dict.fromkeys(layout.info_limits, 0) | counters.violations
        self._stuck_steps = max(round(_STUCK_SECONDS / (options.step_interval or 1)), _FEWEST_STUCK_STEPS)

    def add(self, rows: Rows) -> None:
        if not self._layout.has_safeguards:
            return
        self._counters.note_safeguards(rows, limits := self._layout.info_limits)
        if is_handover(rows).any():
            self._tell("The plant is unsafe, so the fallback takes over. Later handovers are only counted.")
        if (rows["fallback_steps"] >= self._stuck_steps).any():
            self._tell(
                f"The fallback has driven for {self._stuck_steps:,} steps in a row, and the plant is still "
                "not safe. The policy gets no turn until it is, or until the episode ends."
            )
        for key, is_broken in violations(rows, limits).items():
            values = rows[f"env_info/{key}"][is_broken]
            if np.isnan(values).any():
                self._tell(
                    f"A step's info[{key!r}] is missing or NaN. Each such step is a violation. "
                    "If the key is misspelt, stop now and correct TrainerConfig.info_limits."
                )
            elif len(values):
                first = np.array2string(values[0], precision=6)
                self._tell(
                    f"info[{key!r}] has left its limits of {limits[key].text}",
                    f", at {first:.100}. Later violations are only counted.",
                )

    def _tell(self, news: str, detail: str = "") -> None:
        if news not in self._told:
            self._told.add(news)
            _logger.warning("%s%s", news, detail)


class SafeguardWatch(Observer):
    """The unrollers stop at `max_violations` by themselves, and are told here of earlier launches' count."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        count = sum(self._counters.violations.get(key, 0) for key in spec.options.info_limits or ())
        spec = spec.with_options(violations_before=count)
        if spec.options.has_too_many(0):
            raise ConfError(
                f"This run has had {count:,} violations of its info_limits. To go on, raise "
                "TrainerConfig.max_violations above that.",
                setting="TrainerConfig.max_violations",
            )
        return spec

    def on_start(self) -> None:
        self._tally = SafeguardTally(self.run.unroller.layout, self.run.unroller.options, self._counters)

    def on_rows(self, rows: Rows) -> None:
        self._tally.add(rows)
