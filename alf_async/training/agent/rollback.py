"""Returns a live agent to how it was: in a checkpoint, or in one of the copies that are kept in memory."""

import contextlib
import copy
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.runs.checkpoints import Checkpoints
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trained_limits import keep_limits
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.saved_policy import load_weights
from alf_async.training.wording import duration
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.plant.change_limit import as_setting

_COPY_SECONDS = 5.0
_MOST_COPIES, _MOST_BYTES = 40, 200_000_000
_FIX = "Choose another, or stop the run and name this one as init_from of a new run."


class _Copy(NamedTuple):
    time: float  # Unix time, as a file has
    env_steps: int
    weights: dict[str, Any]


class Past:
    """Its copies thin out with their age, so that a few reach far back, and are close together lately."""

    def __init__(self, agent: Agent, unroller: UnrollerGroup, root_dir: Path, base: str | None) -> None:
        """`base` is the fingerprint of the base policy, if there is one."""
        self._agent, self._unroller, self._root_dir, self._base = agent, unroller, root_dir, base
        self._copies: list[_Copy] = []  # oldest first
        size = sum(value.nbytes for value in agent.state_dict().values() if torch.is_tensor(value))
        self._most = min(_MOST_BYTES // max(size, 1), _MOST_COPIES)

    def remember_if_due(self, env_steps: int) -> None:
        is_suspended = self._agent.residual and self._agent.residual.ceiling == 0
        if (
            self._most > 2
            and not is_suspended
            and not (self._copies and time.time() < self._copies[-1].time + _COPY_SECONDS)
        ):
            self._remember(env_steps)

    def _remember(self, env_steps: int) -> None:
        state, copies, now = self._agent.state_dict().items(), self._copies, time.time()
        weights = {
            key: each.to("cpu", copy=True) if torch.is_tensor(each) else copy.deepcopy(each)
            for key, each in state
        }
        copies.append(_Copy(now, env_steps, weights))
        if len(copies) > max(self._most, 2):
            gaps = {
                at: (copies[at + 1].time - copies[at - 1].time) / max(now - copies[at].time, _COPY_SECONDS)
                for at in range(1, len(copies) - 1)
            }
            del copies[min(gaps, key=gaps.__getitem__)]

    def go_back(self, target: str, env_steps: int) -> str:
        """Takes a request's text, and says where it went. It changes nothing if it raises a ConfError."""
        path, age = json.loads(target)
        chosen = Path(path) if path else self._as_of(age)
        if isinstance(chosen, _Copy):
            self._remember(env_steps)  # A rollback can be undone by another.
            self._agent.load_state_dict(chosen.weights)
            steps, then = chosen.env_steps, chosen.time
        else:
            try:
                then, run = chosen.stat().st_mtime, SavedRun.at(str(chosen))
            except OSError as error:
                raise ConfError(f"{chosen} cannot be read: {error.strerror}. Choose another.") from None
            self._require_fit(run)
            steps = run.env_steps
            self._remember(env_steps)
            load_weights(self._agent, run, _FIX)
        return f"The policy is back to how it was at step {steps:,}, {duration(time.time() - then)} ago."

    def _as_of(self, age: float) -> _Copy | Path:
        """Returns the newest that is at least so old. Only checkpoints reach back beyond this launch."""
        known: list[tuple[float, _Copy | Path]] = [(each.time, each) for each in self._copies]
        for path in Checkpoints(self._root_dir).folder.glob("*.pt"):
            with contextlib.suppress(FileNotFoundError):  # A newer one has just pushed it out.
                known.append((path.stat().st_mtime, path))
        if not (old_enough := [each for each in known if each[0] <= time.time() - age]):
            oldest = time.time() - min((then for then, _ in known), default=time.time())
            raise ConfError(f"Nothing that old is kept. The oldest is from {oldest:.0f} s ago.")
        return max(old_enough, key=lambda each: each[0])[1]

    def _require_fit(self, run: SavedRun) -> None:
        layout, options = self._unroller.layout, self._unroller.options
        run.plant.require_fit(PlantDescription.of(layout, options.step_interval), "that checkpoint", _FIX)
        if self._agent.residual and run.base_fingerprint not in (None, self._base):
            raise ConfError(f"That checkpoint's correction was learned for another base_policy. {_FIX}")
        keep_limits(options, [run.kept_limits])
        limit = as_setting(options.change_limits(layout.action_space, layout.has_hold), layout.action_space)
        is_looser = run.limits.tighter(limit, options.step_interval, layout.action_space) != limit
        if is_looser or run.limits.has_hold > layout.has_hold:
            raise ConfError(f"That checkpoint's policy had tighter limits than are now in force. {_FIX}")
