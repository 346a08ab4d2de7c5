"""Asks something of a run, a player or a sweep through its folder, and waits for the answer."""

import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.marks import MARK_OF_WORD, Mark
from alf_async.core.shell import shell_line
from alf_async.runs.checkpoints import Checkpoints
from alf_async.runs.dead_runs import CAUSE, LIVE_STATES, mark_if_dead
from alf_async.runs.files import writing
from alf_async.runs.folder import ENV_LOCK, PLAYER_LOCK, is_locked, read_summary, sweep_of
from alf_async.runs.live import is_last_word, read_live
from alf_async.runs.marks import End, StoredMarks, news_of
from alf_async.runs.requests import Request, command_for, requesting
from alf_async.unroll.plant.outcome import describe, from_summary_names

_POLL_SECONDS = 0.02
STATUS_SECONDS = 5
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_NO_RECORD = "What became of the plant is not on record."


def ask(
    root_dir: Path, word: str, timeout: float, to: str | None = None, end: Mapping[str, float] | None = None
) -> str:
    """Returns the answer once the request is carried out, and raises an AlfError if it is not.

    For a mark, `end` has the env's `source` and, for an episode that has ended, the `time` of its last row.
    """
    if os.path.isdir(root_dir) and not os.access(root_dir, os.R_OK | os.W_OK | os.X_OK):
        raise ConfError(f"You may not write to {root_dir}, and so not control its run. Ask its owner.")
    require_a_run(root_dir)
    end = end or {}
    if word in MARK_OF_WORD and (word == "unmark" or "time" in end) and not is_locked(root_dir):
        return _mark_stored_episode(root_dir, MARK_OF_WORD[word], end)
    seconds = min(timeout, STATUS_SECONDS) if word == "status" else timeout
    was_live, argument = (
        is_locked(root_dir),
        json.dumps(end) if to is None else _rollback_target(root_dir, to),
    )
    # `check` keeps its folder while a request is open.
    with writing(root_dir), requesting(root_dir, word, argument) as request:
        return _await_answer(root_dir, request, seconds) or _how_it_ended(root_dir, word, was_live)


def _rollback_target(root_dir: Path, to: str) -> str:
    """Returns the request's text: a checkpoint's whole path, or else an age in seconds."""
    if age := re.fullmatch(rf"(\d+\.?\d*|\.\d+) *({'|'.join(_SECONDS)})", to.strip().lower()):
        return json.dumps([None, float(age[1]) * _SECONDS[age[2]]])
    checkpoints, given = Checkpoints(root_dir), Path(to).expanduser()
    try:
        files = (path for path in (given, root_dir / given, checkpoints.folder / given) if path.is_file())
        return json.dumps([str((next(files, None) or checkpoints.chosen(to)).absolute()), None])
    except ConfError as error:
        raise ConfError(f"{error} Or give a checkpoint's file, or an age such as 90s or 5m.") from None


def _mark_stored_episode(root_dir: Path, mark: Mark, given: Mapping[str, float]) -> str:
    if (
        "time" not in given
        and (live := read_live(root_dir))
        and live.facts["played"] is not None
        and is_last_word(root_dir)
    ):
        raise AlfError(
            "A player came last, and its marks have ended with it. Change a stored one on the live page."
        )
    stored = StoredMarks(root_dir)
    end = (
        End(int(given["source"]), given["time"])
        if "time" in given
        else next(map(End.of, stored.ends()), None)
    )
    row = end and stored.change(end, mark, bool(read_summary(root_dir).get("reward_from")))
    if row is None:
        raise AlfError(
            "That episode is not among the stored ones." if end else "There is no mark to take back."
        )
    return news_of(row[0])


def require_a_run(root_dir: Path) -> None:
    if _is_a_sweep(root_dir) and not is_locked(root_dir):
        raise ConfError(f"{root_dir} holds a sweep that is not running. Name the folder of one of its runs.")
    has_traces = os.path.exists(root_dir / "summary.json") or any(root_dir.glob("conf_[0-9]*"))
    if not (os.path.isdir(root_dir) and (has_traces or is_locked(root_dir))):
        raise ConfError(f"There is no run in {root_dir}. One that was only just started needs a few seconds.")


def _is_a_sweep(root_dir: Path) -> bool:
    return os.path.exists(root_dir / "sweep.json")


def _await_answer(root_dir: Path, request: Request, seconds: float) -> str | None:
    """Gives None once no trainer has the folder. That answers a stop, and summary.json has the rest."""
    give_up_at, must_answer = time.monotonic() + seconds, _is_a_sweep(root_dir)
    while is_locked(root_dir) and not request.read_answer():
        must_answer = must_answer or is_locked(root_dir / PLAYER_LOCK)
        if time.monotonic() > give_up_at:
            raise AlfError(
                f"No answer to {request.word} within {seconds:g} s. The run is starting, busy or frozen. If "
                "it has heard the request, it will still do it, and its log says so. "
                f"`{shell_line('fuser', root_dir)}` names the process, and SIGTERM stops it."
            )
        time.sleep(_POLL_SECONDS)
    if not (answer := request.read_answer()):
        if must_answer:
            raise AlfError(f"What ran in {root_dir} has ended without an answer. {_NO_RECORD}")
        return None
    if not answer.is_done:
        raise AlfError(answer.text)
    return answer.text


def _how_it_ended(root_dir: Path, word: str, was_live: bool) -> str:
    mark_if_dead(root_dir)
    summary = read_summary(root_dir)
    status, cause = summary.get("status", "unknown"), summary.get("cause", "Its summary.json is unreadable.")
    status, cause = ("dead", CAUSE) if status in LIVE_STATES else (status, cause)
    lines = [f"The run is over, with the status {status}.", *([f"Cause: {cause}"] if cause else [])]
    lines.append(f"Steps: {summary.get('env_steps', 'unknown')}")
    outcomes = [] if status == "dead" else from_summary_names(summary.get("plants"))
    lines.append(describe(outcomes) if outcomes else _NO_RECORD)
    if is_locked(root_dir / ENV_LOCK):
        lines.append("An unroller still has the env open.")
    if word not in ("status", "stop"):
        raise AlfError("\n".join([*lines, f"There can be no {word}. The train command resumes it."]))
    is_orderly = status in ("done", "stopped") and not any(each.may_be_moving for each in outcomes)
    sweep = sweep_of(root_dir)
    if word == "stop" and sweep and is_locked(sweep) and (status == "done" or not was_live):
        raise AlfError("\n".join([*lines, f"Its sweep goes on. To stop that: {command_for(sweep, 'stop')}"]))
    if word == "stop" and not is_orderly:
        raise AlfError("\n".join(lines))
    return "\n".join(lines)
