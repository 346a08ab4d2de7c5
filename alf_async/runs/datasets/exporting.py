"""What the exports of experience share: which episodes go in, and a folder that appears whole."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_async.core.agents import agent_names
from alf_async.core.description import RATE_TOLERANCE, distinct_intervals
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import refuse_links_out
from alf_async.runs.episodes import RecordedRun
from alf_async.runs.saved_run import SavedRun


class Export(NamedTuple):
    """The folder that an export has written, and the totals of what is in it."""

    folder: Path
    episodes: int
    cut_episodes: int
    steps: int
    mean_return: float


def open_run(root_dir: Path, policy: str | None) -> RecordedRun:
    """Opens a run's experience, but reads no rows yet. Of several agents, it takes those of one policy."""
    refuse_links_out(root_dir, "experience", "checkpoints")
    run = RecordedRun(root_dir)
    if not (policy or agent_names(run.layout.observation_space)):
        return run
    saved = SavedRun.newest(root_dir)
    name = saved.policy_named(policy)
    return RecordedRun(root_dir, saved.policies[name])


class ChosenEpisodes:
    """The episodes that go into an export. Choosing them reads the whole run.

    `last` and then `best` narrow the choice to that many whole episodes. Before that, `step_interval` leaves
    out those that were paced at another.
    """

    def __init__(
        self, run: RecordedRun, best: int | None, last: int | None, step_interval: float | None = None
    ) -> None:
        self.episodes = episodes = run.episodes()
        numbers = np.flatnonzero(episodes["whole"] if best or last else episodes["steps"])
        if step_interval:
            own = episodes["step_interval"][numbers]
            numbers = numbers[~(own > 0) | np.isclose(own, step_interval, rtol=RATE_TOLERANCE, atol=0)]
        if last:
            numbers = numbers[-last:]
        if best:
            numbers = numbers[np.argsort(-episodes["return"][numbers], kind="stable")[:best]]
        if not len(numbers):
            what = "whole episode. Export it without --best and --last" if best or last else "step"
            raise ConfError(f"{run.root_dir} holds no {what}.")
        self.is_chosen = np.isin(np.arange(len(episodes)), numbers)

    @property
    def step_intervals(self) -> list[float | None]:
        """These are the distinct ones of the chosen episodes. None stands for one that is not known."""
        own = np.unique(self.episodes["step_interval"][self.is_chosen]).tolist()
        return distinct_intervals(None if math.isnan(each) else each for each in own)

    def exported_to(self, folder: Path) -> Export:
        kept = self.episodes[self.is_chosen]
        cut, steps = int((~kept["whole"]).sum()), int(kept["steps"].sum())
        return Export(folder, len(kept), cut, steps, float(kept["return"].mean()))


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to write into, which becomes `folder` if all goes well."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as hidden:
            (staging := Path(hidden, folder.name)).mkdir()
            yield staging
            shutil.move(staging, folder)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror or error}.") from None
