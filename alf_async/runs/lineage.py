"""lineage.json: how each member of a population scored at each interval, and whose weights it then took."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alf_async.core.validation import PositiveInt, check_fields
from alf_async.core.versioned_json import read_versioned_json
from alf_async.runs.files import write_atomically

VERSION = 1
_NAME = "lineage.json"


@dataclass(frozen=True)
class Round:
    """Members go by the names of their folders."""

    env_steps: int
    scores: dict[str, float | None]  # None for one that has failed, or has ended no episode
    parents: dict[str, str]  # of those that took another's weights
    settings: dict[str, dict[str, str]]  # theirs from then on, as gin text


@dataclass
class Lineage:
    interval: PositiveInt
    info_key: str | None  # what the scores are; None for the return
    first_settings: dict[str, dict[str, str]]  # of every member
    rounds: list[Round] = field(default_factory=list)
    has_copied: bool = True  # False while the last round's weights are on their way

    def setting(self, member: str, after_rounds: int | None = None) -> dict[str, str]:
        changes = (
            each.settings[member] for each in reversed(self.rounds[:after_rounds]) if member in each.parents
        )
        return next(changes, self.first_settings[member])

    def write(self, sweep_dir: Path) -> None:
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=2)
        write_atomically(sweep_dir / _NAME, f"{text}\n".encode())


def read_lineage(sweep_dir: Path) -> Lineage | None:
    """Returns None if the folder holds no population."""
    if not os.path.lexists(path := sweep_dir / _NAME):
        return None
    return read_versioned_json(sweep_dir, path, VERSION, _parse)


def _parse(stored: dict[str, Any]) -> Lineage:
    stored["rounds"] = [Round(**each) for each in stored["rounds"]]
    lineage = Lineage(**stored)
    for part in (lineage, *lineage.rounds):
        check_fields(part)
    for each in lineage.rounds:
        is_known = {*each.parents, *each.parents.values()} <= {*each.scores} == {*lineage.first_settings}
        if not (is_known and each.parents.keys() == each.settings.keys()):
            raise ValueError(f"the round at step {each.env_steps} has other members")
    return lineage
