"""One stored episode: its curves and events around a step, its frames, and any stretch of it as CSV."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.spaces import Array
from alf_async.tools.watch.history import History, events_in
from alf_async.tools.watch.steps import Entry, cameras, drivers, entries, jpeg, numbered, plain

_WINDOW = 1500  # steps that are plotted at a time
_MOST_PLOTS, _MOST_LINES, _MOST_EVENTS = 12, 24, 100  # lines in a plot, and events of each kind
_CSV_ROWS = 2000
_EVENT_NAMES = {
    "handovers": "handover",
    "violations": "violation",
    "takeovers": "takeover",
    "missed ticks": "missed tick",
}
_CSV_COLUMNS = (
    "episode_length",
    "time",
    "reward",
    "discount",
    "mark",
    "intervened",
    "unsafe",
    "fallback_steps",
    "violated",
    "missed_ticks",
    "lateness",
)


class Episode:
    """A place counts its stored rows from 0, and so is the step unless its beginning was dropped."""

    def __init__(self, history: History, number: int) -> None:
        self._facts, self._pieces = history.describe(number), list(history.pieces(number))
        layout, self._dtype = history.stored.layout(), self._pieces[0][0].dtype
        self._cameras, self._length = (
            cameras(layout.observation_space),
            sum(len(at) for _, at in self._pieces),
        )
        self._commands = list(entries("prev_action", layout.action_space))
        self._readings = list(entries("observation", layout.observation_space))
        self._infos = self._entries(
            [name for name in self._dtype.names or () if name.startswith("env_info/")]
        )

    def _entries(self, columns: list[str]) -> list[Entry]:
        sizes = {
            name: int(np.prod(self._dtype[name].shape))
            for name in columns
            if name in (self._dtype.names or ())
        }
        return [
            Entry(each, name, index)
            for name, size in sizes.items()
            for index, each in enumerate(numbered(name, size))
        ]

    def _places(self, start: int, stop: int) -> Iterator[tuple[Rows, Array]]:
        for rows, places in self._pieces:
            yield rows, places[max(start, 0) : max(stop, 0)]
            start, stop = start - len(places), stop - len(places)

    def _rows(self, start: int, stop: int) -> Rows:
        """Leaves out the pictures, and whatever the policy has recorded of them."""
        names = [name for name in self._dtype.names or () if name not in self._cameras]
        names = [name for name in names if not (name.startswith("policy_") and self._dtype[name].shape)]
        taken = np.zeros(len(range(self._length)[start:stop]), [(name, self._dtype[name]) for name in names])
        for name in names:
            taken[name] = np.concatenate([rows[name][places] for rows, places in self._places(start, stop)])
        return taken

    def events(self) -> list[tuple[int, str]]:
        """Of a run of steps with the same event, it gives the first."""
        found = [(events_in(rows[at[0] : at[-1] + 1]), at - at[0]) for rows, at in self._pieces if len(at)]
        events = []
        for key, name in _EVENT_NAMES.items():
            happened = np.concatenate([own[key][at] > 0 for own, at in found])
            events += [
                (place, name)
                for place in np.flatnonzero(np.diff(happened, prepend=False) & happened)[
                    :_MOST_EVENTS
                ].tolist()
            ]
        return sorted(events)

    def around(self, place: int | None, kind: str) -> dict[str, Any]:
        """Without a place, it goes to the first event of that kind, or else to the end."""
        events = self.events()
        if place is None:
            place = next((at for at, name in events if name == _EVENT_NAMES.get(kind)), self._length - 1)
        place = min(place, self._length - 1)
        start = max(min(place - _WINDOW // 2, self._length - _WINDOW), 0)
        rows = self._rows(start, start + _WINDOW)
        plots = [
            self._plot("Commands", self._commands, rows),
            self._plot("Reward", self._entries(["reward"]), rows),
        ]
        for column, own in itertools.groupby(self._readings + self._infos, lambda entry: entry.column):
            plots.append(self._plot(column, list(own), rows))
        return self._facts | {
            "length": self._length,
            "start": start,
            "place": place,
            "seconds": plain(rows["time"] - self._rows(0, 1)["time"]),
            "drivers": [None, *drivers(rows[:-1], rows[1:]).tolist()],
            "events": events,
            "plots": plots[:_MOST_PLOTS],
            "cameras": list(self._cameras),
        }

    def _plot(self, title: str, shown: list[Entry], rows: Rows) -> dict[str, Any]:
        lines = [{"name": entry.name, "values": plain(entry.of(rows))} for entry in shown[:_MOST_LINES]]
        if shown is not self._commands:
            return {"title": title, "lines": lines, "limits": []}
        for entry, line in zip(shown, lines, strict=False):
            if (base := entry.column.replace("prev_action", "base_action", 1)) in (rows.dtype.names or ()):
                line["base"] = [None, *plain(entry.of(rows, base))[:-1]]  # It answers the row before.
        limits = {bound for entry in shown for bound in (entry.low, entry.high) if np.isfinite(bound)}
        return {"title": title, "lines": lines, "limits": sorted(limits) if len(limits) <= 4 else []}

    def frame(self, place: int, camera: int) -> bytes:
        name, space = list(self._cameras.items())[camera]
        return jpeg(np.concatenate([rows[name][at] for rows, at in self._places(place, place + 1)])[0], space)

    def as_csv(self, start: int, stop: int) -> Iterator[str]:
        """A user's text stands only after a fixed prefix such as `observation/`, so no cell is a formula."""
        bases = [name for name in self._dtype.names or () if name.partition("/")[0] == "base_action"]
        columns = [
            *self._entries([*_CSV_COLUMNS]),
            *self._commands,
            *self._entries(bases),
            *self._readings,
            *self._infos,
        ]
        yield "\ufeff" + _csv_lines(
            [
                [
                    entry.name.replace("episode_length", "step", entry.column == "episode_length")
                    for entry in columns
                ]
            ]
        )
        for first in range(start, min(stop, self._length), _CSV_ROWS):
            rows = self._rows(first, min(first + _CSV_ROWS, stop))
            yield _csv_lines(zip(*((entry.of(rows) + 0).astype(str) for entry in columns), strict=True))


def _csv_lines(rows: Any) -> str:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()
