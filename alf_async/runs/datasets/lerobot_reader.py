"""Reads a LeRobot dataset as rows."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import RATE_TOLERANCE, tell_of_rate
from alf_async.core.errors import AlfError, ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.steps import StepType
from alf_async.runs.datasets.lerobot_files import Frame, LeRobotFiles, StoredEpisode
from alf_async.runs.datasets.lerobot_map import (
    DONE,
    IS_IDLE,
    NAMES,
    REWARD,
    SETTING,
    SUCCESS,
    TRUNCATED,
    FeatureMap,
    leaves_of,
)
from alf_async.runs.datasets.units import clip_action
from alf_async.runs.episodes import CHUNK_BYTES, IDLE, with_idle
from alf_async.unroll.plant.writer import BadValue, as_numbers, leaf_writer

_STAMP_TOLERANCE = 0.1  # It is this wide because a recorder's own clock jitters.

# These warnings say how an episode's end was read, where the dataset leaves that open.
_OVERRULE = f"To decide otherwise, give 'terminated' in {SETTING}."
_TIME_LIMIT = (
    f"{DONE} comes after {{steps:,}} steps, which no episode exceeds. That is taken for a time limit and not "
    f"for a termination, so the last step is left out. {_OVERRULE}"
)
_OUTCOME_AT_LIMIT = (
    f"{DONE} may mark a time limit, since no episode is longer. It is taken for a termination, because the "
    "last step's reward is unlike the others."
)
_OUTCOME = (
    "the last step has a reward unlike the others, and no mark of a termination. It is learned as one all "
    "the same, since the dataset lacks the observation that came next."
)
_UNMARKED = f"nothing says whether the end is a termination, so the last step is left out. {_OVERRULE}"

_logger = logging.getLogger("alf_async")


class RecordedLeRobot:
    """A LeRobot dataset as prior data.

    A frame holds an observation, the action that answered it, and what that earned. So no frame holds an
    episode's final observation, and only our own exports keep it elsewhere. Without it, the last frame stands
    in for it after a termination, where it has no value, and any other last step is left out.
    """

    def __init__(self, folder: Path, config: TrainerConfig) -> None:
        self._files = files = LeRobotFiles(folder)
        self._config, self.folder = config, folder
        interval, given = config.unroll.step_interval, config.prior_data_features or {}
        _require_the_rate(files, interval)
        # LeRobot's own recorders set `next.done` at their time limit too, which the longest episodes meet.
        is_vague = DONE in files.features and TRUNCATED not in files.features and not given.get("terminated")
        self._time_limit = max(files.listed_lengths, default=0) if is_vague else None
        has_rewards = REWARD in files.features or "reward" in given
        self._final_reward = config.prior_data_final_reward
        if self._final_reward is not None and given.keys() & {"reward", "terminated"}:
            raise ConfError(
                f"Both TrainerConfig.prior_data_final_reward and {SETTING} say what episodes earn or where "
                "they end. Remove one."
            )
        if not (has_rewards or config.reward_function) and self._final_reward is None:
            raise ConfError(
                f"{folder} has no {REWARD}. If each of its episodes ends in success, give that reward as "
                "TrainerConfig.prior_data_final_reward. Otherwise compute rewards with .reward_function, or "
                "name their feature under 'reward' in .prior_data_features."
            )

    def require_fit(self, layout: Layout) -> None:
        """Matches the dataset's features to the env, or raises ConfError. Call it before `chunks`.

        It sets `row_count`, and `orders`, which has the names of the elements of each feature that is read by
        position.
        """
        self._layout = Layout(layout.observation_space, layout.action_space, layout.env_info)
        self._leaves, files = leaves_of(layout), self._files
        features = FeatureMap(files, self._config.prior_data_features or {}, self._leaves, layout.env_info)
        if features.differences:
            listing = ", ".join(f"{name} {shape}" for name, shape in files.shapes.items())
            raise ConfError(
                "\n  ".join([f"the features of {files.folder} do not fit the env:", *features.differences])
                + f"\nIt has: {listing}.\nSay which is which in {SETTING}, such as "
                "{'action/arm': 'action[0:3]'}. A function of the frame can convert units or sizes there."
            )
        if stamped := _contradicting_fps(files):
            _logger.warning(
                "%s was recorded at %.4g Hz by its time stamps, although its fps is %g.",
                *(files.folder, stamped, files.fps),
            )
        if not self._config.unroll.step_interval:  # A paced run has already refused another rate.
            tell_of_rate(1 / (stamped or files.fps), 0, str(files.folder))
        self._readers = features.readers
        self.orders = {name: files.names[name] for name in files.features if name in features.by_position}
        lengths, listed = files.keep_downloaded(self.orders), len(files.listed_lengths)
        self.row_count = sum(lengths) + len(lengths)
        if len(lengths) < listed:
            _logger.warning(
                "%s has the files of only %s of its %s episodes, and those are read. If you meant to have "
                "all, download it again.",
                *(files.folder, f"{len(lengths):,}", f"{listed:,}"),
            )

    def chunks(self) -> Iterator[Rows]:
        row = with_idle(self._layout.empty(1), False)
        size = max(CHUNK_BYTES // row.itemsize, 1)
        self._ends: Counter[str] = Counter()
        sequence = itertools.count()
        for episode in self._files.episodes():
            rows, count = np.zeros(min(size, episode.length + 1), row.dtype), 0
            try:
                for _ in self._fill(row, episode):
                    if count == len(rows):
                        yield rows
                        rows, count = np.zeros(len(rows), row.dtype), 0
                    row["sequence"] = next(sequence)
                    rows[count], count = row[0], count + 1
            except BadValue as error:
                raise ConfError(
                    f"In episode {episode.number} of {self.folder}, {error}\nConvert it in {SETTING}, "
                    "or repair the dataset."
                ) from None
            if count:
                yield rows[:count]
        for end, count in self._ends.items():
            _logger.warning("In %s of the episodes of %s, %s", f"{count:,}", self.folder, end)

    def _fill(self, row: Rows, episode: StoredEpisode) -> Iterator[None]:
        """Writes the episode's rows into `row` one after another, and yields after each."""
        row[...] = np.zeros(1, row.dtype)
        writers = [leaf_writer(leaf.name, leaf.space, row[leaf.column][0, ...]) for leaf in self._leaves]
        row["discount"] = 1
        for column in self._layout.view(row, "env_info").values():
            column[...] = np.nan

        def write(group: str, frame: Frame) -> None:
            for leaf, write_leaf in zip(self._leaves, writers, strict=True):
                if leaf.group == group:
                    write_leaf(self._read(leaf.name, frame))

        rewards: list[float] = []
        for index, frame in enumerate(episode.frames()):
            write("observation", frame)
            row["step_type"] = StepType.MID if index else StepType.FIRST
            yield
            write("action", frame)
            self._keep_actions_within_bounds(row)
            row[IDLE] = IS_IDLE in frame and frame[IS_IDLE].any()
            for key, column in self._layout.view(row, "env_info").items():
                if f"info/{key}" in self._readers:
                    column[0] = as_numbers(f"info/{key}", self._read(f"info/{key}", frame), column.shape[1:])
            is_last = index == episode.length - 1
            final = episode.final_frame() if is_last else None
            if self._final_reward is None:
                rewards.append(self._number("reward", frame))
                row["reward"], terminates = rewards[-1], bool(self._number("terminated", frame))
                if is_last and final is None:
                    terminates = self._last_step_terminates(frame, terminates, rewards)
            else:
                row["reward"], terminates = is_last * self._final_reward, is_last
            if final is not None:
                write("observation", final)
            if terminates or final is not None:
                row["step_type"], row["discount"] = StepType.LAST, not terminates
                yield
                return

    def _last_step_terminates(self, frame: Frame, is_marked: bool, rewards: list[float]) -> bool:
        """Decides whether an episode's last step is a termination. If it is not, the step is left out.

        Whatever has to be inferred for that is counted, so that `chunks` can warn of it.
        """
        may_be_time_limit = is_marked and len(rewards) == self._time_limit
        if may_be_time_limit and SUCCESS in frame and frame[SUCCESS].any():
            return True
        if is_marked and not may_be_time_limit:
            return True
        if _ends_with_an_outcome(rewards):
            self._ends[_OUTCOME_AT_LIMIT if is_marked else _OUTCOME] += 1
            return True
        if is_marked:
            self._ends[_TIME_LIMIT.format(steps=len(rewards))] += 1
        elif "terminated" not in self._readers:
            self._ends[_UNMARKED] += 1
        return False

    def _keep_actions_within_bounds(self, row: Rows) -> None:
        for leaf in self._leaves:
            if leaf.group == "action" and isinstance(box := leaf.space, spaces.Box):
                clip_action(leaf.name, row[leaf.column], box)

    def _number(self, name: str, frame: Frame) -> float:
        return float(as_numbers(name, self._read(name, frame), ())) if name in self._readers else 0.0

    def _read(self, name: str, frame: Frame) -> Any:
        try:
            return self._readers[name](frame)
        except AlfError:
            raise
        except Exception as error:
            raise BadValue(f"the function for {name} raised {error!r}.") from None


def _contradicting_fps(files: LeRobotFiles) -> float | None:
    stamped = files.stamped_fps
    return None if not stamped or math.isclose(stamped, files.fps, rel_tol=_STAMP_TOLERANCE) else stamped


def _require_the_rate(files: LeRobotFiles, interval: float) -> None:
    """Refuses a dataset that was recorded at another rate than the run's.

    A recorder that could not keep up still writes the fps that it was asked for, so the time stamps count.
    """
    fps, tolerance, evidence = files.fps, RATE_TOLERANCE, ""
    if stamped := _contradicting_fps(files):
        fps, tolerance = stamped, _STAMP_TOLERANCE
        evidence = f" by its time stamps, although its fps is {files.fps:g}"
    if interval and not math.isclose(fps * interval, 1, rel_tol=tolerance):
        raise ConfError(
            f"{files.folder} was recorded at {fps:.4g} Hz{evidence}, and the run steps at {1 / interval:.4g} "
            "Hz, so its actions would have another effect. Change unroll_step_interval, or record anew."
        )


def _ends_with_an_outcome(rewards: list[float]) -> bool:
    """Tells whether the last reward lies further from all the others than those do from each other."""
    low, high = min(rewards[:-1], default=0), max(rewards[:-1], default=0)
    margin = high - low + 1e-6 * max(abs(low), abs(high))
    return not low - margin <= rewards[-1] <= high + margin


def require_one_order(datasets: Sequence[RecordedLeRobot]) -> None:
    """Refuses datasets that have the same elements in different orders.

    The env's vectors have no names, so only the user knows which order is right.
    """
    for first, second in itertools.combinations(datasets, 2):
        both = {name: (order, second.orders.get(name, [])) for name, order in first.orders.items()}
        differing = {
            name: (one, other)
            for name, (one, other) in both.items()
            if any(element in other and other.index(element) != at for at, element in enumerate(one))
        }
        if differing:
            lines = [f"\n  {name}: {one} and {other}" for name, (one, other) in differing.items()]
            example = {NAMES + name: one for name, (one, _) in differing.items()}
            raise ConfError(
                f"{first.folder} and {second.folder} have their elements in different orders:{''.join(lines)}"
                f"\nGive the env's order in {SETTING}, and each dataset is read by name. If the first has "
                f"the env's order, that is {example}."
            )
