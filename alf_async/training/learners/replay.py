"""One flat buffer of rows from all sources, its size, and the links that join the rows of an episode."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.marks import marks_of
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, path_name
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.training.learners.device_columns import DeviceColumns
from alf_async.unroll.realtime.memory import available_memory, describe_bytes

Indices = NDArray[np.integer]  # positions in a buffer

MAX_CAPACITY = 2**31 - 1  # links are int32
_log = logging.getLogger("alf_async")

_SETTING = "TrainerConfig.replay_buffer_length"
_FAIR_SHARE = 0.5  # of the available memory; a default goes beyond it only to reach _ENOUGH_ROWS
_LARGEST_SHARE = 0.8
_ENOUGH_ROWS = 100_000


class ReplayBuffer:
    """Holds the newest `capacity` rows. A transition goes by the index of its earlier row.

    It is held while its two rows and the `history` rows before them are. So the steps just after a gap
    do not count: the frame stack that the policy saw there cannot be rebuilt.
    """

    def __init__(self, layout: Layout, capacity: int, history: int = 0, extras: Sequence[str] = ()) -> None:
        """`extras` names the columns or groups to keep beyond those that every transition needs."""
        self.capacity = capacity
        self.history = history
        self.held = 0  # transitions
        self.overwritten = 0  # transitions that had to make room
        self._layout = layout
        self._finder = PredecessorFinder()
        self._columns = {
            # Spelled out, since NumPy drops the shape of a dtype that holds no values.
            name: np.zeros((capacity, *layout.dtype[name].shape), layout.dtype[name].base)
            for name in _columns(layout, extras)
        }
        self.on_device: DeviceColumns | None = None
        self._is_held = np.zeros(capacity, bool)
        # A row without a successor links to itself, and so does a FIRST row for its predecessor.
        self._successor = np.zeros(capacity, np.int32)
        # NO_ROW indexes the spare entry at the end, so a walk that meets a gap stays at NO_ROW.
        self._predecessor = np.zeros(capacity + 1 if history else 1, np.int32)
        self._predecessor[NO_ROW] = NO_ROW

    @staticmethod
    def bytes_per_row(layout: Layout, history: int = 0, extras: Sequence[str] = ()) -> int:
        links = 1 + 4 + (4 if history else 0)
        return links + sum(layout.dtype[name].itemsize for name in _columns(layout, extras))

    def keep_on(self, device: torch.device) -> None:
        """Call it while the buffer is empty. If they fit, `group` and `observation` then give tensors."""
        names = [name for name in self._columns if name.partition("/")[0] in ("observation", "prev_action")]
        self.on_device = DeviceColumns.like({name: self._columns[name] for name in names}, device)

    def add(self, rows: Rows) -> Indices:
        """Copies in up to `capacity` rows and returns the transitions that they complete."""
        start = self._finder.count
        oldest = start + len(rows) - self.capacity  # by number, once these rows are in
        indices = np.arange(start, start + len(rows)) % self.capacity
        if oldest > 0:
            self._evict(indices[max(self.capacity - start, 0) :])
        for name, column in self._columns.items():
            column[indices] = marks_of(rows) if name == "mark" else rows[name]
        if self.on_device:
            self.on_device.write(self._columns, indices)

        predecessors = self._finder.find(rows)
        linked = predecessors >= max(oldest, 0)
        earlier, later = predecessors[linked] % self.capacity, indices[linked]
        self._successor[indices] = indices
        self._successor[earlier] = later
        if self.history:
            self._predecessor[indices] = np.where(rows["step_type"] == StepType.FIRST, indices, NO_ROW)
            self._predecessor[later] = earlier
            earlier = earlier[self._window(earlier)[:, 0] != NO_ROW]
        self._is_held[earlier] = True
        self.held += len(earlier)
        return earlier

    def amend(self, row: Rows, keys: Sequence[str]) -> Indices:
        """Copies reward and discount to the row with the same `keys`, and returns the transition into it."""
        filled = min(self._finder.count, self.capacity)
        same = np.flatnonzero(np.all([self._columns[key][:filled] == row[key] for key in keys], axis=0))
        for name in ("reward", "discount"):
            self._columns[name][same] = row[name]
        return np.flatnonzero(np.isin(self._successor[:filled], same) & self._is_held[:filled])

    def release(self, indices: Indices) -> None:
        """Stops holding the transitions at these distinct indices. Their rows still serve as history."""
        self.held -= int(np.count_nonzero(self._is_held[indices]))
        self._is_held[indices] = False

    def holds(self, indices: Indices) -> NDArray[np.bool_]:
        return self._is_held[indices]

    def held_indices(self) -> Indices:
        """Returns every transition, oldest first."""
        indices = np.flatnonzero(self._is_held[: self._finder.count])
        return np.roll(indices, -int(indices.searchsorted(self._finder.count % self.capacity)))

    def draw(self, count: int, random: np.random.Generator) -> Indices:
        """Transitions chosen uniformly, with replacement."""
        filled = min(self._finder.count, self.capacity)
        tries = int(1.25 * count * filled / self.held) + 16
        if tries > filled:
            return np.flatnonzero(self._is_held[:filled])[random.integers(self.held, size=count)]
        while True:
            indices = random.integers(filled, size=tries)
            indices = indices[self._is_held[indices]]
            if len(indices) >= count:
                return indices[:count]

    def draw_newest(self, count: int, rows: int, random: np.random.Generator) -> Indices:
        """As `draw`, among the newest `rows` if those hold any transition."""
        rows = min(rows, self.capacity, self._finder.count)
        indices = (self._finder.count - 1 - random.integers(max(rows, 1), size=2 * count)) % self.capacity
        indices = indices[self._is_held[indices]]
        return np.resize(indices, count) if len(indices) else self.draw(count, random)

    def successor(self, indices: Indices) -> Indices:
        """Returns the index of the next row of each episode, or the same index if that row is not here."""
        return self._successor.take(indices)

    def last_rows(self) -> Indices:
        """Returns for every index that of its episode's last row. Each round doubles the links' reach."""
        links = self._successor
        for _ in range(self.capacity.bit_length()):
            links = links[links]
        return links

    def column(self, name: str, indices: Indices) -> Array:
        return self._columns[name].take(indices, axis=0)

    def group(self, name: str, indices: Indices) -> Nest:
        """Returns the columns of one of the layout's groups, as a nest."""
        taken = self.on_device.take(name, indices) if self.on_device else {}

        def values(path: Path, _: object) -> Array | torch.Tensor:
            column = path_name(name, path)
            return taken[column] if column in taken else self.column(column, indices)

        return map_with_path(values, self._layout.specs[name])

    def observation(self, indices: Indices) -> Nest:
        """Leaves are [indices, ...].

        With a history it is the pair (observation, prev_action) of [indices, history + 1, ...], oldest first.
        """
        if not self.history:
            return self.group("observation", indices)
        window = self._window(indices)
        return self.group("observation", window), self.group("prev_action", window)

    def _window(self, indices: Indices) -> Indices:
        window = np.empty((self.history + 1, len(indices)), np.intp)
        window[-1] = indices
        for step in reversed(range(self.history)):
            window[step] = self._predecessor[window[step + 1]]
        return window.T

    def _evict(self, indices: Indices) -> None:
        held = self.held
        self.release(indices)
        for step in range(self.history):
            later = self._successor[indices]
            indices = later[later != indices]
            if step == 0:
                self._predecessor[indices] = NO_ROW
            self.release(indices)
        self.overwritten += held - self.held


def _columns(layout: Layout, extras: Sequence[str]) -> list[str]:
    return [
        path_name(name, path)
        for name in dict.fromkeys(("observation", "prev_action", "reward", "discount", *extras))
        for path, _ in leaves_with_paths(layout.specs.get(name))
    ]


def made_up_episode(layout: Layout, least_rows: int) -> Rows:
    rows = layout.example(least_rows + 16)
    rows["sequence"], rows["discount"] = np.arange(len(rows)), 1
    rows["step_type"] = np.where(rows["sequence"], StepType.MID, StepType.FIRST)
    return rows


def choose_capacity(
    config: TrainerConfig,
    num_sources: int,
    row_bytes: int,
    default: int,
    least: int,
    agents: int = 1,
    memory_share: float = 1.0,
) -> int:
    """Counts the rows of all sources. With fewer than `least`, nothing could be learned.

    Each of the `agents` makes a row of each env step. The buffers of several policies each get a
    `memory_share`: an empty buffer takes no memory, so every one of them would find it all free.
    """
    memory = int(available_memory() * memory_share)
    fitting = min(memory // row_bytes, MAX_CAPACITY)
    # The shortest episodes make two rows of each step. Pages that are never written cost nothing.
    likely = config.num_env_steps * agents + num_sources if config.num_env_steps else MAX_CAPACITY
    most = max(2 * (likely + num_sources), least)

    if config.replay_buffer_length is None:
        fair = max(int(fitting * _FAIR_SHARE), min(int(fitting * _LARGEST_SHARE), _ENOUGH_ROWS))
        rows = max(min(default, fair), least)
        advice = "Use smaller observations or fewer envs."
    else:
        rows = config.replay_buffer_length * num_sources
        if rows < least:
            raise ConfError(
                f"TrainerConfig.replay_buffer_length is {config.replay_buffer_length}, too short to learn "
                f"from with these settings. Set it to {-(-least // num_sources)} or more.",
                setting=_SETTING,
            )
        advice = f"Set TrainerConfig.replay_buffer_length to {fitting // num_sources} or less, or to None."

    filled = min(rows, likely)
    if filled > fitting:
        raise ConfError(
            f"Replay needs {describe_bytes(filled * row_bytes)} of memory for {filled:,} rows, "
            f"and {describe_bytes(memory)} are free{' for this policy' * (memory_share < 1)}. {advice}",
            setting=_SETTING,
        )
    if config.replay_buffer_length is None and rows < min(default, likely):
        _log.info(
            "Replay is limited to %d rows, %s, to fit in memory.", rows, describe_bytes(rows * row_bytes)
        )
    return min(rows, most, fitting)


class Paths(NamedTuple):
    """Runs of up to n steps. Rewards are left unsummed, because transformers act on each one."""

    last: Indices  # [batch]
    rewards: Array  # [n, batch]
    reward_weights: Array  # [n, batch]: powers of gamma, and 0 past the end of a path
    discount: Array  # [batch]: of the value at `last`


def follow(buffer: ReplayBuffer, starts: Indices, steps: int, gamma: float) -> Paths:
    """Walks from each start until `steps` are done, the episode ends or the next row is missing."""
    if steps == 1:  # beside a compiled update, the general walk would take 5% of the time
        second = buffer.successor(starts)
        rewards, discount = buffer.column("reward", second)[None], buffer.column("discount", second)
        return Paths(second, rewards, np.ones_like(rewards), np.float32(gamma) * discount)
    indices = np.empty((steps + 1, len(starts)), np.intp)
    indices[0] = starts
    for step in range(steps):
        indices[step + 1] = buffer.successor(indices[step])
    moved = indices[1:] != indices[:-1]
    powers = (gamma ** np.arange(steps + 1)).astype(np.float32)
    return Paths(
        last=indices[-1],
        rewards=buffer.column("reward", indices[1:]),
        reward_weights=moved * powers[:-1, None],
        discount=powers[moved.sum(axis=0)] * buffer.column("discount", indices[-1]),
    )
