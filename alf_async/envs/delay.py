"""Makes a simulator obey late, as a plant behind a bus or a network does."""

from collections import deque
from copy import deepcopy
from typing import Annotated, Any

import gymnasium as gym

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.core.validation import Limit, Range, checked
from alf_async.unroll.plant import actions

__all__ = ["ActionDelay"]

Delay = Annotated[int, Range(at_least=0), Limit(1_000_000)]


def action_at_rest(space: Space, given: Nest | None, owner: str) -> Nest:
    """Returns `given` after checking it, or else the action nearest to zero. An error names `owner`."""
    try:
        return actions.rest_action(given, space)
    except ConfError as error:
        raise ConfError(str(error).replace("safe_action", f"{owner}.rest_action", 1)) from None


class ActionDelay(gym.ActionWrapper[Any, Any, Any]):
    """Each action takes effect `steps` steps late. An episode opens with `rest_action`, by default zero."""

    # The unroller sets this for a plant that zero does not calm. The first command then replaces the default.
    keeps_first_command = False

    def __init__(self, env: gym.Env[Any, Any], steps: int = 1, rest_action: Any = None) -> None:
        super().__init__(env)
        steps = checked("ActionDelay.steps", steps, Delay)
        self._rest_action = action_at_rest(env.action_space, rest_action, "ActionDelay")
        self._on_the_way = deque([self._rest_action] * steps, maxlen=steps)
        self._has_default_rest, self._is_new = rest_action is None, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._on_the_way.extend([self._rest_action] * len(self._on_the_way))
        self._is_new = True
        return self.env.reset(seed=seed, options=options)

    def action(self, action: Any) -> Any:
        if not self._on_the_way:
            return action
        if self._is_new and self.keeps_first_command and self._has_default_rest:
            self._on_the_way.extend([deepcopy(action)] * len(self._on_the_way))
        self._is_new = False
        arriving = deepcopy(self._on_the_way[0])
        self._on_the_way.append(deepcopy(action))
        return arriving
