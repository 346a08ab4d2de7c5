"""Marks: the verdicts on episodes that stand in the column `mark` of their last rows."""

import enum

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.spaces import Array

_ENVS_VERDICT = "env_info/is_success"


class Mark(enum.IntEnum):
    FAILURE = -1
    NONE = 0
    SUCCESS = 1
    RECOGNISED = 2  # a success by the classifier's word; the others are a person's


MARK_OF_WORD = {"success": Mark.SUCCESS, "failure": Mark.FAILURE, "unmark": Mark.NONE}


def marks_of(rows: Rows) -> Array:
    """The files of earlier releases lack the column."""
    return rows["mark"] if "mark" in (rows.dtype.names or ()) else np.zeros(len(rows), np.int8)


def successes(ends: Rows) -> Array:
    """Returns 1 or 0 for each episode's last row, by its mark or else by its `info`, and otherwise NaN."""
    has_verdict = _ENVS_VERDICT in (ends.dtype.names or ()) and ends[_ENVS_VERDICT].ndim == 1
    by_env = np.sign(ends[_ENVS_VERDICT].clip(min=0)) if has_verdict else np.nan
    return np.where(marks := marks_of(ends), marks > 0, by_env)


def reward_by_marks(rows: Rows) -> None:
    """A success earns 1 and all else 0, and a mark terminates. It may be called again when a mark changes."""
    rows["reward"] = rows["episode_return"] = rows["mark"] > 0
    # A mark's discount is -0, which tells it from that of a termination by the env, so it can be taken back.
    is_terminal = (rows["discount"] == 0) & ~np.signbit(rows["discount"])
    rows["discount"] = np.where(is_terminal, 0.0, np.where(rows["mark"], -0.0, 1.0))


def with_mark(row: Rows, mark: Mark, is_reward: bool) -> Rows:
    row = row.copy()
    row["mark"] = mark
    if is_reward:
        reward_by_marks(row)
    return row


def rewarded_by_marks(stored: Rows) -> Rows:
    """Returns a copy of stored rows with those rewards, whatever their run had."""
    rows = stored.copy()
    if "mark" in (rows.dtype.names or ()):
        reward_by_marks(rows)
    else:
        rows["reward"] = 0
    return rows
