"""A classifier of success, learned from marked episodes as in HIL-SERL (Luo et al. 2024)."""

import io
import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.algorithms.optimization import adam, descend
from alf_async.algorithms.scales import StandardizedEncoder
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.layout import Layout, Rows
from alf_async.core.marks import Mark
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import (
    Array,
    Features,
    Space,
    decode_space,
    encode_space,
    has_channels_last,
    is_image,
    space_nest,
)
from alf_async.core.steps import StepType
from alf_async.networks import make_encoder
from alf_async.runs.files import reading_foreign, write_atomically
from alf_async.runs.marks import End, StoredMarks
from alf_async.training.learners.augmentation import RandomShifts
from alf_async.transformers.frozen import FrozenEncoder

MARKS = "marks"  # as TrainerConfig.reward_from, it means no classifier
SETTING = "TrainerConfig.reward_from"
_VERSION = 1
_THRESHOLD = 2.2  # a logit, for 90%: a policy exploits a false success, and only waits out a missed one
# The steps this near to a mark of success count as one too, and up to the second figure as neither.
_SURE_SECONDS, _UNSURE_SECONDS = 0.05, 0.25
_NEAR_SECONDS = 1.0  # The steps just before an episode's end are those that most resemble a success.
_EXAMPLES = 30  # at most, of each kind from each episode
_MOST_LATE_STEPS = 50  # that an episode may go on after the step that was recognised
_PICTURE_SIDE = 64
_DRAWN, _CORRECTION_UPDATES = 24, 150  # A batch has so many examples of each kind.
_SUCCESS, _NEAR, _FAR = range(3)

Inputs = dict[str, torch.Tensor]  # by column


class Examples(NamedTuple):
    """What one marked episode teaches."""

    inputs: Inputs
    kinds: torch.Tensor


def observation_columns(space: Space) -> dict[str, Space]:
    return {path_name("observation", path): leaf for path, leaf in leaves_with_paths(space_nest(space))}


class SuccessClassifier(nn.Module):
    """It keeps its examples, so that a correction does not make it forget them."""

    def __init__(self, columns: dict[str, Space], frozen_encoder: str | None) -> None:
        super().__init__()
        self.columns, self._frozen_name, self.origin = columns, frozen_encoder, uuid.uuid4().hex
        space = spaces.Dict(list(columns.items()))
        self._frozen = (
            [FrozenEncoder(space, frozen_encoder, grid=2)] if frozen_encoder else []
        )  # no submodule
        if self._frozen:
            space = self._frozen[0].feature_space(space)  # type: ignore[assignment]
        self._space = spaces.Dict([(name, _shrunk(leaf)) for name, leaf in space.items()])
        self.encoder = StandardizedEncoder(self._space, make_encoder)
        self.head = nn.Sequential(
            nn.Linear(self.encoder.output_size, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 1),
        )
        self.examples: dict[End, Examples] = {}
        self._random = np.random.default_rng(0)
        self.eval()

    @torch.no_grad()
    def prepare(self, rows: Rows | Sequence[np.void]) -> Inputs:
        """Turns pictures into features, or makes them smaller."""
        inputs = {}
        for name, leaf in self.columns.items():
            values = torch.from_numpy(np.array([row[name] for row in rows], leaf.dtype))
            if isinstance(self._space[name], Features):
                values = torch.cat([self._frozen[0]((name,), part) for part in values.split(16)])
            elif self._space[name].shape != leaf.shape:
                values = _resized(values, leaf, self._space[name])
            inputs[name] = values
        return inputs

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.head(self.encoder(inputs))[:, 0]

    @torch.no_grad()
    def is_success(self, rows: Rows | Sequence[np.void]) -> Array:
        parts = (self(self.prepare(rows[start : start + 256])) for start in range(0, len(rows), 256))
        return (torch.cat([torch.zeros(0), *parts]) > _THRESHOLD).numpy()

    def first_successes(self, rows: Rows) -> Iterator[tuple[int, int]]:
        """Yields the source and the sequence number of each step that it takes for a success."""
        found = rows[["source", "sequence"]][self.is_success(rows) & (rows["step_type"] != StepType.FIRST)]
        return iter(found.tolist())

    def learn_from(self, stored: StoredMarks, end: End, updates: int = _CORRECTION_UPDATES) -> bool:
        """Takes the examples of an episode as it is marked now. It returns False if that changes nothing."""
        was_known, rows = self.examples.pop(end, None) is not None, stored.episode(end)
        if rows and rows[0]["mark"] in (Mark.SUCCESS, Mark.FAILURE):
            kinds, own = _kinds(rows), []
            for kind in (_SUCCESS, _NEAR, _FAR):
                own += self._random.permutation(np.flatnonzero(kinds == kind))[:_EXAMPLES].tolist()
            self.examples[end] = Examples(
                self.prepare([rows[index] for index in own]), torch.tensor(kinds[own])
            )
        elif not was_known:
            return False
        if updates:
            self.fit(self.examples.values(), updates, newest=self.examples.get(end))
        return True

    def fit(self, episodes: Iterable[Examples], updates: int, newest: Examples | None = None) -> None:
        """A quarter of each batch is from the `newest` episode, if there is one."""
        episodes = list(episodes)
        inputs = {name: torch.cat([each.inputs[name] for each in episodes]) for name in self.columns}
        kinds = torch.cat([each.kinds for each in episodes])
        groups = [np.flatnonzero(kinds.numpy() == kind) for kind in (_SUCCESS, _NEAR, _FAR)]
        if newest:  # It is the last, and its steps near the end matter most.
            groups.append(len(kinds) - len(newest.kinds) + np.flatnonzero(newest.kinds.numpy() != _FAR))
        shift, optimizer = RandomShifts(self._space, 0.05, self._random), adam(self.parameters(), 1e-3)
        self.train()
        for _ in range(updates):
            drawn = np.concatenate([self._random.choice(group, _DRAWN) for group in groups if len(group)])
            logits = self(shift({name: values[drawn] for name, values in inputs.items()}))
            descend(
                nn.functional.binary_cross_entropy_with_logits(logits, (kinds[drawn] == _SUCCESS).float()),
                optimizer,
            )
        self.eval()

    def no_longer_recognised(self, stored: StoredMarks) -> list[End]:
        """Returns those of its own marks for which it now finds no success just before the end."""
        doubted = []
        for end in [End.of(row) for row in stored.ends() if row["mark"] == Mark.RECOGNISED]:
            rows = stored.episode(end, _MOST_LATE_STEPS)
            if not any(self.is_success([row])[0] for row in rows):  # The first few mostly settle it.
                doubted.append(end)
        return doubted

    def save(self, path: Path) -> None:
        state = {"version": _VERSION, "origin": self.origin, "frozen_encoder": self._frozen_name}
        state |= {"columns": {name: encode_space(leaf) for name, leaf in self.columns.items()}}
        examples = [(*end, *each) for end, each in self.examples.items()]
        torch.save(state | {"weights": self.state_dict(), "examples": examples}, file := io.BytesIO())
        write_atomically(path, file.getvalue())

    @classmethod
    def load(cls, path: Path) -> "SuccessClassifier":
        with reading_foreign(
            f"{SETTING}: {path}", f" Give {MARKS!r}, or a file from alf_async.learn_reward."
        ):
            state: dict[str, Any] = torch.load(path, weights_only=True)
            if state["version"] > _VERSION:
                raise ConfError(f"{path} is in a newer format. Upgrade alf_async.", setting=SETTING)
            made = cls(
                {name: decode_space(leaf) for name, leaf in state["columns"].items()}, state["frozen_encoder"]
            )
            made.load_state_dict(state["weights"])
            made.origin = state["origin"]
            made.examples = {End(*each[:2]): Examples(*each[2:]) for each in state["examples"]}
        return made


def is_surely_no_success(backwards: Sequence[np.void]) -> Array:
    return _kinds(backwards) > _SUCCESS


def _kinds(backwards: Sequence[np.void]) -> Array:
    """Takes an episode from its marked end. A step that may or may not be a success yet gets -1."""
    times = np.array([row["time"] for row in backwards])
    before = times[0] - times
    kinds = np.where(before <= _NEAR_SECONDS + _UNSURE_SECONDS, _NEAR, _FAR)
    if backwards[0]["mark"] > 0:
        is_late = np.arange(len(times)) < len(times) / 4  # An env without a clock takes next to no time.
        kinds[is_late & (before <= _UNSURE_SECONDS)] = -1
        kinds[: 1 + np.count_nonzero(before[1 : len(times) // 10] <= _SURE_SECONDS)] = _SUCCESS
    return kinds


def _shrunk(leaf: Space) -> Space:
    if not (is_image(leaf) and len(leaf.shape or ()) == 3):
        return leaf
    assert isinstance(leaf, spaces.Box)
    sides = [min(side, _PICTURE_SIDE) for side in leaf.shape]
    shape = (*sides[:2], leaf.shape[2]) if has_channels_last(leaf) else (leaf.shape[0], *sides[1:])
    return spaces.Box(leaf.low.min(), leaf.high.max(), shape, leaf.dtype.type)


def _resized(pictures: torch.Tensor, space: Any, smaller: Any) -> torch.Tensor:
    is_last = has_channels_last(space)
    planes = pictures.movedim(3, 1) if is_last else pictures
    planes = nn.functional.adaptive_avg_pool2d(
        planes.float(), smaller.shape[:2] if is_last else smaller.shape[1:]
    )
    return (planes.movedim(1, 3) if is_last else planes).to(pictures.dtype).contiguous()


def classifier_for(reward_from: str | None, layout: Layout, corrected: Path) -> SuccessClassifier | None:
    """Returns the conf's classifier or, if the run has `corrected` that very one, the result."""
    if reward_from in (None, MARKS):
        return None
    with torch.random.fork_rng(devices=[]):
        classifier = SuccessClassifier.load(from_start(str(reward_from)))
        if corrected.exists() and (own := SuccessClassifier.load(corrected)).origin == classifier.origin:
            logging.getLogger("alf_async").info(
                "The classifier of success is %s, as marks have corrected it.", corrected
            )
            classifier = own
    found = observation_columns(layout.observation_space)
    for name, leaf in classifier.columns.items():
        if name not in found or (found[name].shape, found[name].dtype) != (leaf.shape, leaf.dtype):
            raise ConfError(
                f"{SETTING} reads {name} as {leaf.dtype} of shape {leaf.shape}, and the env has no such.",
                setting=SETTING,
            )
    return classifier
