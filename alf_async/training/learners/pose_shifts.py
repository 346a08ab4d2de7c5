"""Shows an imitation what to command beside the paths that it was shown, on a plant that takes positions.

A shown command lies only a little ahead of the pose. From a few paths, a network does not find that out. It
tells the paths apart by chance details, and between them it errs by more than the whole motion. So each
joint's reading and its command are moved together at random.
"""

import numpy as np
import torch
from gymnasium import spaces

from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, pick
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.unroll.plant.change_limit import range_of
from alf_async.unroll.policy.call import to_numpy
from alf_async.unroll.policy.devices import upload

_OF_SPREAD, _OF_RANGE = 0.5, 0.025  # The largest shifts' deviation is the smaller of these shares.
_FOLLOWED = 0.9  # The command moves by this share of the shift, so it leads gently back to the shown path.
_NEAR = 0.5  # A joint's reading is this many times as far from its commands as their median is, at most.

_Place = tuple[Path, int]  # a leaf, and an element of it once it is flat


class PoseShifts:
    """The joints are found in the data, since a `hold_action` may be a method of an env that is not open.

    All readings that follow a command move with it, such as the pose and a copy of the last command.
    """

    def __init__(self, space: Space, observation: Nest, action: Nest, random: np.random.Generator) -> None:
        """The observations and actions are shown ones, as the env has them, with leaves of [steps, ...]."""
        self._random = random
        readings = {
            (path, index): values
            for path, leaf in leaves_with_paths(observation)
            if leaf.ndim <= 2 and to_numpy(leaf).dtype.kind == "f"
            for index, values in enumerate(_elements(leaf))
        }
        pairs: list[tuple[float, _Place, _Place, float]] = []
        for path, box in leaves_with_paths(space_nest(space)):
            if isinstance(box, spaces.Box) and box.dtype.kind == "f":
                for index, shown in enumerate(_elements(pick(action, path))):
                    near = _NEAR * np.abs(shown - np.median(shown)).mean()
                    deviation = min(_OF_SPREAD * shown.std(), _OF_RANGE * range_of(box).flat[index])
                    gaps = {place: np.abs(values - shown).mean() for place, values in readings.items()}
                    pairs += [(gap, (path, index), at, deviation) for at, gap in gaps.items() if gap < near]
        pairs.sort(key=lambda pair: -pair[0])  # In each dict the nearest pair comes last, and stays.
        self.reading_of = {command: reading for _, command, reading, _ in pairs}
        self._command_of = {reading: command for _, command, reading, _ in pairs}
        self._deviations = {command: deviation for _, command, _, deviation in pairs}  # in the action's units

    def __call__(self, observation: Nest, action: Nest, count: int, history: int) -> tuple[Nest, Nest]:
        """With a history, the observation is a pair as replay gives it, all of whose steps move alike."""
        sizes = self._random.random(count) ** 0.5  # The small ones keep the policy exact on the shown paths.
        drawn = {joint: self._random.normal(0, each * sizes) for joint, each in self._deviations.items()}
        readings = {reading: drawn[command] for reading, command in self._command_of.items()}
        commands = {command: _FOLLOWED * readings[reading] for command, reading in self.reading_of.items()}
        if history:
            observation = _moved(observation[0], readings, 2), _moved(observation[1], commands, 2)
        else:
            observation = _moved(observation, readings, 1)
        return observation, _moved(action, commands, 1)


def _elements(leaf: Array | torch.Tensor) -> Array:
    """Returns [elements, steps]."""
    return to_numpy(leaf).reshape(len(leaf), -1).T.astype(np.float64)


def _moved(nest: Nest, shifts: dict[_Place, Array], leading_axes: int) -> Nest:
    def moved(path: Path, leaf: torch.Tensor) -> torch.Tensor:
        if not (own := {index: shift for (at, index), shift in shifts.items() if at == path}):
            return leaf
        shape = leaf.shape[leading_axes:]
        change = np.zeros((len(leaf), shape.numel()), np.float32)
        change[:, list(own)] = np.stack(list(own.values()), axis=1)
        return leaf + upload(change, leaf.device).view(len(leaf), *[1] * (leading_axes - 1), *shape)

    return map_with_path(moved, nest)
