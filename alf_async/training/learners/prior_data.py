"""What others have shown the learner: the recordings that prior_data names, and the takeovers of this run."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import PlantDescription, tell_of_rates
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import from_start
from alf_async.core.layout import Layout, Rows
from alf_async.core.marks import Mark, marks_of, rewarded_by_marks
from alf_async.core.shell import shell_line
from alf_async.runs.datasets.arrays import RecordedByEnv
from alf_async.runs.datasets.lerobot_files import INFO
from alf_async.runs.datasets.lerobot_map import SETTING as FEATURES
from alf_async.runs.datasets.lerobot_reader import RecordedLeRobot, require_one_order
from alf_async.runs.datasets.minari import RecordedMinari, as_minari_stores, data_folder, local_folder
from alf_async.runs.datasets.units import UnitCheck
from alf_async.runs.episodes import RecordedRun, idle_steps
from alf_async.training.learners.outliers import OutlierFilter
from alf_async.training.learners.relabeling import Relabeler
from alf_async.training.learners.replay import Indices, ReplayBuffer
from alf_async.unroll.realtime.memory import require_memory

_SETTING = "TrainerConfig.prior_data"
_KINDS = "Give a run's folder, a LeRobot dataset's folder, a Minari dataset, or a ROS 2 bag."
_FROM_THE_HUB = (
    "A LeRobot dataset on the hub needs a folder: hf download {} --repo-type dataset --local-dir DIR"
)

Recording: TypeAlias = RecordedRun | RecordedMinari | RecordedLeRobot | RecordedByEnv

_logger = logging.getLogger("alf_async")
Draws: TypeAlias = list[tuple[ReplayBuffer, Indices]]


class PriorData:
    """Refuses all that can be seen to be wrong before a row is read."""

    def __init__(self, config: TrainerConfig, layout: Layout, row_bytes: int, agents: Sequence[str]) -> None:
        """`agents` are those of the policy that learns from it, if the env has several."""
        self._recordings, self._outliers = open_recordings(config, agents), OutlierFilter(layout)
        self._layout, self._rewards_are_marks = layout, bool(config.reward_from)
        for name, recording in self._recordings.items():
            with _as_refusal():
                if isinstance(recording, RecordedLeRobot):  # which has no spaces, and is read into the env's
                    recording.require_fit(layout)
                else:
                    self._require_fit(name, recording, config.unroll.step_interval)
            if isinstance(recording, RecordedMinari):
                needs_info = config.reward_function or layout.goal_rules or layout.info_limits
                recording.also_read(layout.env_info if needs_info else {}, layout.info_limits)
        with _as_refusal():
            require_one_order(
                [each for each in self._recordings.values() if isinstance(each, RecordedLeRobot)]
            )
        self.row_count = sum(recording.row_count for recording in self._recordings.values())
        require_memory(
            self.row_count * row_bytes,
            f"{_SETTING}, with {self.row_count:,} rows,",
            "Use less: python -m alf_async.export --best N keeps the best episodes of a run.",
            _SETTING,
        )

    def _require_fit(
        self, name: str, recording: RecordedRun | RecordedMinari | RecordedByEnv, interval: float
    ) -> None:
        env = PlantDescription.of(self._layout)
        if isinstance(recording, RecordedRun):
            plant, kind = PlantDescription.of(recording.layout), "the run"
            intervals = list(recording.step_intervals.values())
        else:
            plant, kind = recording.plant, "the dataset"
            env = as_minari_stores(env) if isinstance(recording, RecordedMinari) else env
            intervals = recording.step_intervals
        plant.require_fit(env, name, "Use data that was recorded with the same env and wrappers.", kind=kind)
        tell_of_rates(intervals, interval, name)
        if rescaled := plant.rescaled(env, only_wider=True):  # under narrower bounds, the values show it
            _require_outgrown(rescaled, recording, plant, name)

    def fill(self, buffer: ReplayBuffer, relabel: Relabeler) -> Iterator[Indices]:
        """Adds every row to `buffer`, and yields the transitions as they come in."""
        for index, (name, recording) in enumerate(self._recordings.items()):
            held_before, units = buffer.held, UnitCheck(self._layout)
            is_by_marks = self._rewards_are_marks and _has_marks(recording, name)
            try:
                for stored in recording.chunks():
                    _require_finite(stored, name)
                    units.add(stored)
                    rows = self._outliers.of_a_file(stored, name)
                    rows = rewarded_by_marks(rows) if is_by_marks else rows.copy()
                    rows["intervened"] = ~idle_steps(rows)  # which Demonstrations reads as "was shown"
                    # Sources of its own, so that no recording can seem to continue another.
                    rows["source"] = rows["source"] * len(self._recordings) + index
                    yield buffer.add(relabel(rows, name, is_of_this_run=False))
            except StorageError as error:
                raise _refusal(error) from None
            _require_same_units(units, recording, name)
            if buffer.held == held_before:
                raise _refusal(f"{name} holds no step to learn from. Leave it out.")
            _logger.info("Prior data: %s steps from %s.", f"{buffer.held - held_before:,}", name)


def open_recordings(config: TrainerConfig, agents: Sequence[str] = ()) -> dict[str, Recording]:
    names = [config.prior_data] if isinstance(config.prior_data, str) else config.prior_data
    with _as_refusal():
        return {name: _open(name, config, agents) for name in names}


def _open(name: str, config: TrainerConfig, agents: Sequence[str]) -> Recording:
    if not name:
        raise ConfError(f"A name is empty. {_KINDS}")
    folder = from_start(name)
    if (folder / INFO).exists():
        return RecordedLeRobot(folder, config)
    if (folder / "metadata.yaml").exists() or (folder.suffix in (".mcap", ".db3") and folder.is_file()):
        return _open_bag(folder, config.unroll.step_interval)
    if folder.is_dir():
        return RecordedMinari(data) if (data := data_folder(folder)) else RecordedRun(folder, agents)
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise ConfError(f"{folder} is not a folder. {_KINDS}")
    return _open_by_id(name)


def _open_bag(path: Path, interval: float) -> RecordedByEnv:
    env = EnvironmentConfig().open_unconnected()
    if not (hasattr(env, "read_log") and interval):
        raise ConfError(
            f"{path} is a ROS 2 bag. To read it, the env must be a Ros2Env without wrappers, and "
            "TrainerConfig.unroll_step_interval must be set."
        )
    return RecordedByEnv(env, path, interval)


def _open_by_id(name: str) -> RecordedMinari:
    no_folder, hub = f"there is no folder {from_start(name)}", _FROM_THE_HUB.format(shell_line(name))
    try:
        folder = local_folder(name)
    except ConfError as error:
        raise ConfError(f"{no_folder}. Is it the id of a Minari dataset? {error}\n{hub}") from None
    if data := data_folder(folder):
        return RecordedMinari(data)
    raise ConfError(
        f"{no_folder}, and no Minari dataset in {folder}. To fetch a public one, run: "
        f"{shell_line('minari', 'download', name)}\n{hub}"
    )


def _has_marks(recording: Recording, name: str) -> bool:
    if isinstance(recording, RecordedRun) and any((marks_of(rows) > 0).any() for rows in recording.chunks()):
        return True
    _logger.warning(
        "%s has no mark of success, so it keeps its own rewards. They should be 1 for one, and else 0.", name
    )
    return False


def _require_same_units(units: UnitCheck, recording: Recording, name: str) -> None:
    for finding in units.findings():
        text = f"In {name}, {finding.text}"
        if isinstance(recording, RecordedRun) and finding.has_same_space_in(recording.layout):
            _logger.warning("%s That run's env had the same bounds, so it is taken to be this env.", text)
            continue
        convert = f"Convert it with a function in {FEATURES}"
        raise _refusal(
            f"{text} Is it in other units, such as degrees for radians? "
            f"{convert if isinstance(recording, RecordedLeRobot) else 'Convert the data'}. If the env does "
            "give such values, widen its space's bounds."
        )
    if isinstance(recording, RecordedLeRobot):  # any other has bounds of its own to go by
        for text in units.doubts():
            _logger.warning(
                "In %s, %s Is it in radians, for an env in degrees? If so, convert it with a function in %s.",
                *(name, text, FEATURES),
            )


def _require_outgrown(
    rescaled: dict[str, str], recording: Recording, plant: PlantDescription, name: str
) -> None:
    """Bounds that the recorded values lay far outside were wrong, and the env's may have been put right."""
    units = UnitCheck(Layout(plant.observation_space, plant.action_space))
    for rows in recording.chunks():
        units.add(rows)
    for entry in sorted(rescaled.keys() - {finding.column for finding in units.findings()}):
        raise ConfError(
            f"In {name}, {entry} {rescaled[entry]} So it is taken to be in other units, such as radians for "
            "degrees. Convert the env's readings with a wrapper or, if the units are the same, give its "
            "space the recording's bounds."
        )


def _require_finite(rows: Rows, name: str) -> None:
    for column in rows.dtype.names or ():
        is_used = column.split("/")[0] in ("observation", "prev_action", "reward", "discount")
        if is_used and rows[column].dtype.kind == "f" and not np.isfinite(rows[column]).all():
            raise _refusal(f"{name} holds values of {column} that are not finite. Repair it or leave it out.")


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (ConfError, StorageError, OSError) as error:
        raise _refusal(error) from None


def _refusal(reason: object) -> ConfError:
    return ConfError(f"{_SETTING}: {reason}", setting=_SETTING)


class Demonstrations:
    """They form one pool, as in HIL-SERL. A takeover is not copied: it is there while replay holds it."""

    def __init__(self, prior: ReplayBuffer, replay: ReplayBuffer) -> None:
        """In `prior`, as in replay, the column `intervened` marks the steps that somebody has shown.

        An episode that is marked as a failure shows nothing to imitate.
        """
        self.prior, self._replay = prior, replay
        held = prior.held_indices()
        self.shown = held[prior.column("intervened", prior.successor(held))]
        self.shown = self.shown[prior.column("mark", prior.last_rows()[self.shown]) != Mark.FAILURE]
        self.has_idle = len(self.shown) < len(held)
        self._takeovers: Indices = np.zeros(0, np.intp)

    def note(self, added: Indices) -> None:
        """Call it with the new transitions whenever replay has taken rows."""
        takeovers = self._takeovers
        if len(takeovers) and self._replay.overwritten:
            takeovers = takeovers[self._replay.holds(takeovers) & ~np.isin(takeovers, added)]
        added = added[self._replay.column("intervened", self._replay.successor(added))]
        self._takeovers = np.append(takeovers, added) if len(added) else takeovers

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        """Draws for the critics, which learn from an idle step what comes of it."""
        draws, count = self._draw_takeovers(count, self.prior.held, random)
        return [*draws, (self.prior, self.prior.draw(count, random))] if count else draws

    def draw_shown(self, count: int, random: np.random.Generator) -> Draws:
        """Draws for imitation, which would learn from an idle step to stand still."""
        if not self.has_idle:
            return self.draw(count, random)
        draws, count = self._draw_takeovers(count, len(self.shown), random)
        return [*draws, (self.prior, random.choice(self.shown, count))] if count else draws

    def _draw_takeovers(self, count: int, others: int, random: np.random.Generator) -> tuple[Draws, int]:
        """Draws their share of `count` beside that many other steps, and says how many are left."""
        takeovers = self._takeovers
        if len(takeovers) and (taken := random.binomial(count, len(takeovers) / (len(takeovers) + others))):
            return [(self._replay, random.choice(takeovers, taken))], count - taken
        return [], count
