"""The actions that a slow policy has given, by the step that each is meant for. No clock is involved."""

import dataclasses

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import Array, ArraySpec, space_nest
from alf_async.core.steps import Committed
from alf_async.plant.calm import Calm
from alf_async.unroll.options import UnrollOptions, option_name


def with_committed(layout: Layout, chunk_length: int | None) -> Layout:
    """The layout of a question, which tells a policy that gives chunks of the actions in hand."""
    if not chunk_length:
        return layout
    actions = map_nest(
        lambda spec: ArraySpec((chunk_length, *spec.shape), spec.dtype), layout.specs["action"]
    )
    count = ArraySpec((), np.dtype(np.int64))
    return dataclasses.replace(
        layout, env_info={**layout.env_info, "committed": Committed(actions, count, count)}
    )


class Plan:
    """A step is known by the `sequence` of the row that it answers. Arrays have the envs as first axis.

    While the plant is held for want of an action it gets no further, so the answer that is under way is put
    off by those steps. Otherwise it would be spliced in ahead of the pose.
    """

    def __init__(self, layout: Layout, size: int, options: UnrollOptions, calm: Calm | None = None) -> None:
        self._length, self._blend = options.chunk_length or 1, options.chunk_blend
        self._is_chunked = options.chunk_length is not None
        has_one = options.safe_action is not None and not layout.has_hold
        self.sends_safe_action = options.on_no_action == "safe_action" or (
            has_one and not options.on_no_action
        )
        self.falls_back_on_rest = self.sends_safe_action or (layout.has_hold and not options.on_no_action)
        if calm is None or self.sends_safe_action:
            calm = Calm(layout, size, options.safe_action)  # nobody updates this one
        self._rest = [leaf.command for leaf in calm.leaves()]
        self._chunks = [np.zeros((size, self._length, *leaf.shape[1:])) for leaf in self._rest]
        self._sent = [leaf.astype(np.float64) for leaf in self._rest]
        self._steps_held = np.zeros(size, np.int64)  # since the last question
        self._is_smooth = [
            isinstance(space, spaces.Box) and space.dtype.kind == "f"
            for space in leaves(space_nest(layout.action_space))
        ]
        if self._blend and not any(self._is_smooth):
            raise ConfError(
                f"{option_name('chunk_blend')} needs a Box of floats, and the actions are "
                f"{layout.action_space}. Set it to 0.",
                setting="chunk_blend",
            )
        self._envs = np.arange(size)
        self._first = np.zeros(size, np.int64)  # the step of each chunk's entry 0
        self.is_made = np.zeros(size, bool)
        self.lacks = np.zeros(size, bool)  # as of the last `actions_at`
        question = with_committed(layout, self._length)
        self.committed: Committed = question.view(question.empty(size), "env_info")["committed"]

    def covers(self, steps: Array) -> Array:
        return self.is_made & (steps - self._first < self._length)

    def drop(self, envs: Array, held: list[Array] | None = None) -> None:
        """What is `held` for them from now on is the rest action, unless it is given for all envs."""
        self.is_made[envs] = False
        for index, sent in enumerate(self._sent):
            sent[envs] = held[index][envs] if held else self._rest[index][envs]

    def adopt(self, envs: Array, chunks: list[Array], first: Array, steps: Array) -> None:
        """Each chunk answers the question of its step in `first`, and `steps` are now to be sent."""
        self.committed.delay[envs] = (steps - first)[envs]
        first = np.minimum(first + self._steps_held, steps)
        for env in envs.tolist():
            new_at, old_at = steps[env] - first[env], steps[env] - self._first[env]
            overlap = min(self._blend, self._length - max(new_at, old_at)) * self.is_made[env]
            for kept, chunk, is_smooth in zip(self._chunks, chunks, self._is_smooth, strict=True):
                old, kept[env] = kept[env].copy(), chunk[env]
                for step in range(overlap * is_smooth):
                    old_share = 1 - (step + 1) / (overlap + 1)
                    kept[env, new_at + step] += old_share * (old[old_at + step] - kept[env, new_at + step])
        self._first[envs], self.is_made[envs] = first[envs], True

    def actions_at(self, steps: Array) -> list[Array]:
        self.lacks = ~self._is_in_hand(steps)
        if not self.sends_safe_action:
            self._steps_held += self.lacks
        for sent, upcoming in zip(self._sent, self._upcoming(steps, 1), strict=True):
            sent[...] = upcoming[:, 0]
        return self._sent

    def show_committed(self, steps: Array) -> None:
        """For a question that is asked now."""
        self._steps_held[:] = 0
        self.committed.count[:] = self.covers(steps) * (self._first + self._length - steps)
        for target, upcoming in zip(
            leaves(self.committed.actions), self._upcoming(steps, self._length), strict=True
        ):
            np.copyto(target, upcoming, "unsafe")

    def _is_in_hand(self, steps: Array) -> Array:
        """A single action does not run out."""
        return self.covers(steps) if self._is_chunked else self.is_made

    def _upcoming(self, steps: Array, count: int) -> list[Array]:
        """[envs, count, ...]: what is sent from these steps on, unless an answer comes."""
        entries = (steps - self._first)[:, None] + np.arange(count)
        has_run_out = ~self.is_made[:, None] | ((entries >= self._length) & self._is_chunked)
        is_in_hand = self._is_in_hand(steps)
        results = []
        for chunk, sent, rest in zip(self._chunks, self._sent, self._rest, strict=True):
            upcoming = chunk[self._envs[:, None], entries.clip(0, self._length - 1)]
            # A chunk that came too late is not held either: its last action was never sent.
            upcoming[~is_in_hand] = sent[~is_in_hand, None]
            if self.falls_back_on_rest:
                upcoming[has_run_out] = rest[has_run_out.nonzero()[0]]
            results.append(upcoming)
        return results
