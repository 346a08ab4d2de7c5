"""Trains a classifier of success on a person's marks, and tests it on episodes that it was not shown."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from alf_async.core.errors import ConfError
from alf_async.core.marks import Mark
from alf_async.core.shell import conf_param
from alf_async.core.spaces import Space
from alf_async.core.validation import nearest
from alf_async.runs.episodes import RecordedRun
from alf_async.runs.files import require_writable, writing
from alf_async.runs.marks import End, StoredMarks
from alf_async.training.success import SETTING, SuccessClassifier, is_surely_no_success, observation_columns

_FEWEST_SUCCESSES = 5
_FOLDS = 4  # Each episode is held out once, since marked ones are few.


def learn_reward(
    folders: Sequence[Path], out: Path, keys: Sequence[str], frozen_encoder: str | None, updates: int
) -> None:
    require_writable(out)
    if out.exists():
        raise ConfError(f"{out} exists, and a run may depend on it. Choose another --out.")
    columns = _columns(folders, keys)
    marked = {
        End.of(row): (stored, row["mark"] > 0)
        for stored in map(StoredMarks, folders)
        for row in stored.ends()
        if row["mark"] != Mark.RECOGNISED
    }
    ends = sorted(
        marked, key=lambda end: (marked[end][1], end.time)
    )  # so that each fold gets its share of both
    if (wins := sum(is_success for _, is_success in marked.values())) < _FEWEST_SUCCESSES:
        raise ConfError(
            f"Only {wins} episodes are marked as a success. Mark {_FEWEST_SUCCESSES}, or better 20."
        )
    print(
        f"Learning from {wins} successes and {len(ends) - wins} failures, by {', '.join(columns)}.",
        flush=True,
    )
    torch.manual_seed(0)
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # A run may be going on beside it.
    classifier = SuccessClassifier(columns, frozen_encoder)
    for end in ends:
        classifier.learn_from(marked[end][0], end, updates=0)
    untrained = copy.deepcopy(classifier.state_dict())

    def fit(shown: Sequence[End]) -> None:
        classifier.load_state_dict(untrained)
        for end in shown:
            classifier.encoder.observe(classifier.examples[end].inputs)
        classifier.fit([classifier.examples[end] for end in shown], updates)

    tallies = []  # Each episode has its false positives, its steps without success, and whether it is found.
    for fold in range(_FOLDS):
        fit([end for end in ends if end not in ends[fold::_FOLDS]])
        for end in ends[fold::_FOLDS]:
            stored, is_success = marked[end]
            found, is_no = classifier.is_success(rows := stored.episode(end)), is_surely_no_success(rows)
            tallies.append([(found & is_no).sum(), is_no.sum(), is_success and (found & ~is_no).any()])
    fit(ends)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    classifier.save(out)
    print(_verdict(np.array(tallies), wins))
    print(f"Wrote {out}. To make it the reward: {conf_param(SETTING, str(out))}")


def _columns(folders: Sequence[Path], keys: Sequence[str]) -> dict[str, Space]:
    first, *others = (observation_columns(RecordedRun(folder).layout.observation_space) for folder in folders)
    chosen: dict[str, Space] = {}
    for key in keys or [""]:
        prefix = f"observation/{key.removeprefix('observation').strip('/')}".rstrip("/")
        if not (found := {name: leaf for name, leaf in first.items() if f"{name}/".startswith(f"{prefix}/")}):
            raise ConfError(
                f"The observation has no {key!r}, but {', '.join(first)}.{nearest(prefix, first)}"
            )
        chosen |= found
    for folder, own in zip(folders[1:], others, strict=True):
        for name in (
            name for name, leaf in chosen.items() if name not in own or own[name].shape != leaf.shape
        ):
            raise ConfError(
                f"{folder} lacks {name} as {folders[0]} has it. Choose entries of both with --input."
            )
    return chosen


def _verdict(tallies: np.ndarray, successes: int) -> str:
    (false, steps, found), fooled = tallies.sum(0), np.count_nonzero(tallies[:, 0])
    lines = [
        "On episodes that it was not shown:",
        f"  False positives  {false:,} of {steps:,} steps, in {fooled} of {len(tallies)} episodes",
        f"  Recognised       {found} of {successes} successes",
    ]
    if fooled > len(tallies) / 10:
        lines.append("A policy would learn to fool it. Mark more episodes, above all the near misses.")
    if found < 0.8 * successes:
        lines.append(
            "It misses many successes. Mark more of them, or give it a camera or a reading that shows them."
        )
    if successes == len(tallies):
        lines.append("It has seen no failure, so these figures say little. Mark some near misses.")
    return "\n".join(lines)
