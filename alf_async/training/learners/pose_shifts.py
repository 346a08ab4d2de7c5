"""Shows an imitation what to command beside the paths that it was shown, on a plant that takes positions.

A shown command lies only a little ahead of the pose. From a few paths, a network does not find that out. It
tells the paths apart by chance details, and between them it errs by more than the whole motion. So each
joint's reading and its command are moved together at random.
"""

from typing import NamedTuple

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


class _Joint(NamedTuple):
    command: _Place
    reading: _Place
    deviation: float  # in the action's units


class PoseShifts:
    """The joints are found in the data, since a `hold_action` may be a method of an env that is not open."""

    def __init__(self, space: Space, observation: Nest, action: Nest, random: np.random.Generator) -> None:
        """The observations and actions are shown ones, as the env has them, with leaves of [steps, ...]."""
        self._joints: list[_Joint] = []
        self._random = random
        readings = {
            (path, index): values
            for path, leaf in leaves_with_paths(observation)
            if leaf.ndim <= 2 and to_numpy(leaf).dtype.kind == "f"
            for index, values in enumerate(_elements(leaf))
        }
        for path, box in leaves_with_paths(space_nest(space)):
            if not (readings and isinstance(box, spaces.Box) and box.dtype.kind == "f"):
                continue
            for index, shown in enumerate(_elements(pick(action, path))):
                gaps = {place: np.abs(values - shown).mean() for place, values in readings.items()}
                nearest = min(gaps, key=gaps.__getitem__)
                if gaps[nearest] < _NEAR * np.abs(shown - np.median(shown)).mean():
                    deviation = min(_OF_SPREAD * shown.std(), _OF_RANGE * range_of(box).flat[index])
                    self._joints.append(_Joint((path, index), nearest, deviation))

    def __call__(self, observation: Nest, action: Nest, count: int, history: int) -> tuple[Nest, Nest]:
        """With a history, the observation is a pair as replay gives it, all of whose steps move alike."""
        sizes = self._random.random(count) ** 0.5  # The small ones keep the policy exact on the shown paths.
        draws = self._random.standard_normal((len(self._joints), count)) * sizes
        shifts = [(joint, joint.deviation * draw) for joint, draw in zip(self._joints, draws, strict=True)]
        readings = {joint.reading: shift for joint, shift in shifts}
        commands = {joint.command: _FOLLOWED * readings[joint.reading] for joint in self._joints}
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
