"""Shows the policy its recent actions."""

import numpy as np
import torch
from gymnasium import spaces

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path
from alf_async.core.spaces import Space, bounds, space_nest
from alf_async.core.validation import Few
from alf_async.transformers.transformer import DataTransformer, map_space, space_like, where

_KEY = "action_history"


@configurable
class ActionHistory(DataTransformer):
    """Adds the last executed actions, flat and oldest first, as the entry "action_history".

    A plant that obeys k steps late is Markov again once the k actions on their way are in view. An
    observation that is not a Dict moves to the entry "observation".

    Args:
        num_actions: How many of the latest actions the policy sees.
    """

    traceable = True

    def __init__(self, observation_space: Space, action_space: Space, num_actions: Few = 4) -> None:
        if isinstance(observation_space, spaces.Dict):
            is_dict, entries = True, observation_space.spaces
        else:
            is_dict, entries = False, {"observation": observation_space}
        if _KEY in entries:
            raise ConfError(
                f"The observation already has an entry {_KEY!r}. Rename it, or use ActionHistory only once."
            )

        def repeated(path: Path, leaf: Space) -> Space:
            return space_like(leaf, *(np.tile(bound.ravel(), num_actions) for bound in bounds(leaf)))

        history_space = map_space(repeated, action_space)
        super().__init__(spaces.Dict([*entries.items(), (_KEY, history_space)]))
        self.num_actions = num_actions
        self._is_dict = is_dict
        self._leaves = {path: _Flatten(leaf) for path, leaf in leaves_with_paths(space_nest(history_space))}
        self.leaves = torch.nn.ModuleList(self._leaves.values())

    def transform_observation(self, observation: Nest) -> Nest:
        observation, actions = observation
        entries = observation if self._is_dict else {"observation": observation}
        return {**entries, _KEY: map_with_path(lambda path, leaf: self._leaves[path](leaf), actions)}


class _Flatten(torch.nn.Module):
    """It also brings into the space the zeros that stand for the actions before an episode's start."""

    rest: torch.Tensor  # the value nearest to zero, for each element

    def __init__(self, space: Space) -> None:
        super().__init__()
        low, high = bounds(space)
        rest = np.zeros_like(low).clip(low, high)
        self._holds_zero = not rest.any()
        self.register_buffer("rest", torch.tensor(rest), persistent=False)

    def forward(self, actions: torch.Tensor) -> torch.Tensor:
        flat = actions.flatten(1)
        return flat if self._holds_zero else where(flat == 0, self.rest, flat)
