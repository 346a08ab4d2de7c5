"""Says what the plant is doing now. Where that is not known, it says so."""

import base64
import contextlib
import itertools
import time
from pathlib import Path
from typing import Any

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.spaces import Space, decode_space
from alf_async.core.steps import StepType
from alf_async.runs.dead_runs import CAUSE, LIVE_STATES
from alf_async.runs.folder import ENV_LOCK, is_locked, read_summary
from alf_async.runs.live import Live, is_last_word, read_live
from alf_async.tools.watch.steps import cameras, drivers, entries, jpeg, plain
from alf_async.training.wording import status_line
from alf_async.unroll.plant.outcome import Outcome, describe, from_summary_names, is_worth_telling
from alf_async.unroll.realtime.machine import confine_to

_SILENT_SECONDS = 1.5
_MOST_COMMANDS = 32
_MOVING, _IN_DOUBT, _OUT_OF_TOUCH = "moving", "may still be moving", "out of touch"
_UNDER_WAY = {
    "running": "",
    "pausing": "It pauses as soon as the env's call returns.",
    "ending": "It is stopping.",
}


class Present:
    def __init__(self, root_dir: Path) -> None:
        self._root_dir = root_dir
        self._spaces: tuple[Any, list[Space]] = None, []  # as they are encoded, and decoded
        self._cores: list[int] | None = None

    def look(self) -> dict[str, Any]:
        root_dir, live = self._root_dir, read_live(self._root_dir)
        is_fresh = live and time.time() - live.facts["time"] < _SILENT_SECONDS / 3
        # Looking at the lock holds it for a moment, so a fresh file saves whoever wants it that wait.
        is_driven = bool(live and is_fresh and live.facts["phase"] != "ended") or is_locked(root_dir)
        if live and (
            time.time() - live.facts["time"] < _SILENT_SECONDS if is_driven else is_last_word(root_dir)
        ):
            state, detail = _state_of(live.facts, is_driven)
            self._join(live.facts.get("cores") if is_driven else None)
            shown = {
                key: live.facts.get(key) for key in ("progress", "warnings", "played", "age")
            } | self._envs(live)
            if live.facts["phase"] == "ended" and live.facts["played"] is None:  # for its last figures
                shown |= _of_the_summary(read_summary(root_dir))[2]
        elif is_driven:
            state, detail, shown = (
                _OUT_OF_TOUCH,
                "The run is starting, busy or frozen. The plant may be moving.",
                {},
            )
        else:
            state, detail, shown = _of_the_summary(read_summary(root_dir))
        if not is_driven and is_locked(root_dir / ENV_LOCK):
            state, detail = _IN_DOUBT, "An unroller still has the env open."
        return {
            "name": root_dir.resolve().name,
            "state": state,
            "detail": detail,
            "is_driven": is_driven,
            **shown,
        }

    def _join(self, cores: list[int] | None) -> None:
        """Moves this process to the trainer's cores. On that of the tick, even a nice one gets turns."""
        if cores and cores != self._cores:
            self._cores = cores
            with contextlib.suppress(ConfError):  # The run may be in another container.
                confine_to(cores)

    def _envs(self, live: Live) -> dict[str, Any]:
        encoded = [live.facts[name] for name in ("observation_space", "action_space")]
        if encoded != self._spaces[0]:
            self._spaces = encoded, list(map(decode_space, encoded))
        return {
            "envs": [
                _env(live.rows[at : at + 1], live.facts, *self._spaces[1]) for at in range(len(live.rows))
            ]
        }


def _state_of(facts: dict[str, Any], is_driven: bool) -> tuple[str, str]:
    phase, outcomes = facts["phase"], from_summary_names(facts["plants"])
    if phase != "ended" and not is_driven:
        return _IN_DOUBT, CAUSE
    if phase in _UNDER_WAY:
        return _MOVING, _UNDER_WAY[phase]
    if phase == "starting":
        return "about to move", "It moves as soon as the policy is ready."
    state = _at_rest(outcomes, facts["is_real_time"], "paused" if phase == "paused" else "stopped")
    return state, describe(outcomes) + _cause(facts)


def _cause(record: dict[str, Any]) -> str:
    """A traceback stands among the warnings."""
    return f" Cause: {str(record['cause']).splitlines()[0]}" if record.get("cause") else ""


def _at_rest(outcomes: list[Outcome], is_real_time: bool, word: str) -> str:
    is_in_doubt = not outcomes or (
        is_worth_telling(outcomes, is_real_time) and max(outcomes) > Outcome.EMERGENCY_STOPPED
    )
    return _IN_DOUBT if is_in_doubt else word


def _of_the_summary(summary: dict[str, Any]) -> tuple[str, str, dict[str, Any]]:
    shown = {}
    with contextlib.suppress(LookupError, TypeError):  # A run that never moved has only some of the figures.
        shown["progress"] = status_line(summary, is_paused=False)
    if summary.get("status") in ("dead", *LIVE_STATES):
        return _IN_DOUBT, CAUSE, shown
    outcomes = from_summary_names(summary.get("plants"))
    fate = describe(outcomes) if outcomes else "What became of the plant is not on record."
    is_real_time = bool(summary.get("rate_asked") or summary.get("has_own_clock"))
    return _at_rest(outcomes, is_real_time, "stopped"), f"The run is over. {fate}{_cause(summary)}", shown


def _env(row: Rows, facts: dict[str, Any], observation_space: Space, action_space: Space) -> dict[str, Any]:
    commands = []
    for entry in itertools.islice(
        entries("prev_action", action_space, facts["action_names"]), _MOST_COMMANDS
    ):
        base = entry.column.replace("prev_action", "base_action", 1)
        has_base = facts["has_controller"] and base in (row.dtype.names or ())
        values = [
            entry.of(row)[0],
            entry.low,
            entry.high,
            entry.of(row, base)[0] if has_base else float("nan"),
        ]
        commands.append([entry.name.removeprefix("action/"), *plain(values)])
    is_stepping = facts["phase"] in _UNDER_WAY and row["step_type"][0] != StepType.LAST
    return {
        "source": row["source"].item(),
        "time": row["time"].item(),
        "step": row["episode_length"].item(),
        "driver": drivers(row, row, facts["has_controller"]).item() if is_stepping else None,
        "commands": commands,
        "pictures": {
            name: base64.b64encode(jpeg(row[name][0], leaf)).decode()
            for name, leaf in cameras(observation_space).items()
        },
    }
