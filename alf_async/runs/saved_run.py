"""Opens a run's folder for whatever resumes it, plays it, exports it or builds on it, and changes nothing."""

import ast
import contextlib
import dataclasses
import logging
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from alf_async.config.conf import Conf
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.loader import LOADER
from alf_async.config.settings_text import read_settings
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import PlantDescription, is_same_rate
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import from_start, refuse_links_out
from alf_async.runs.checkpoints import BEST, Checkpoints, decode_spaces, read_checkpoint
from alf_async.runs.counters import Counters
from alf_async.runs.experience import StoredExperience
from alf_async.runs.folder import is_locked, read_summary
from alf_async.runs.trained_limits import KeptLimits, TrainedLimits, as_plain_values
from alf_async.runs.trust import NO_TRUST, Trust, UntrustedError, checked_policy_conf
from alf_async.unroll.options import CONF_NAMES

_INTERVAL, _FILTER = CONF_NAMES["step_interval"], CONF_NAMES["action_filter"]
_LIMITS_IN_TEXT = ("max_action_change", "step_interval", "safe_action")
_SHARE = "residual.share"  # Only the weights of a correction have this entry.

_logger = logging.getLogger("alf_async")


class SavedRun:
    """A run's folder and one of its checkpoints, in any format that a release has written.

    Whoever acts with the policy opens the run with `chosen` or `named`, which refuse an untrained one, and
    builds it from `policy_conf`, `plant` and `limits`. Its `kept_limits` go to `keep_limits`. Each part is
    read when it is first asked for.
    """

    def __init__(
        self, folder: Path, trust: Trust = NO_TRUST, checkpoint: dict[str, Any] | None = None
    ) -> None:
        self.folder, self._trust = folder, trust
        self._name = str(folder)
        self._setting: str | None = None
        if checkpoint is not None:
            self.checkpoint = checkpoint

    @classmethod
    def newest(cls, folder: Path, trust: Trust = NO_TRUST) -> Self:
        """Opens a run that must have a checkpoint, trained or not."""
        return cls(folder, trust, Checkpoints(folder).read_chosen(None))

    @classmethod
    def chosen(cls, folder: Path, step: str | None, trust: Trust) -> Self:
        """Opens the policy that `--root_dir` and `--checkpoint_step` choose."""
        if not folder.is_dir():
            raise ConfError(f"There is no folder {folder}. Name the folder of a run.")
        if (folder / "sweep.json").exists():
            raise ConfError(f"{folder} holds a sweep. Name the folder of one of the runs in it.")
        refuse_links_out(folder, "checkpoints")
        if trust.own:  # The conf is to give the env, and a folder without one is no run at all.
            Conf.load_saved(folder)
        run = cls(folder, trust, Checkpoints(folder).read_chosen(step))
        if run.is_collection:
            raise ConfError(f"{folder} holds a collection, and no policy. Name it as prior_data in a run.")
        run._require_playable(folder, is_picked=step not in (None, "best"))
        return run

    @classmethod
    def named(cls, name: str, trust: Trust, setting: str | None = None) -> Self:
        """Opens the policy in a checkpoint's file, or the newest in a run's folder.

        `setting` is the one that names it, if a new run is to build on it. Otherwise it is to be played.
        """
        try:
            run = cls.at(name, trust)
            run._name, run._setting = name, setting
            if not setting:
                run._require_playable(name, is_picked=from_start(name).is_file())
            elif not run.has_learned:
                raise ConfError(
                    f"{from_start(name)} has learned nothing. To learn from its steps, name it as prior_data."
                )
        except ConfError as error:
            raise ConfError(f"{setting}: {error}" if setting else str(error), setting=setting) from None
        return run

    @classmethod
    def at(cls, name: str, trust: Trust = NO_TRUST) -> Self:
        """Opens a checkpoint's file, or the newest checkpoint in a run's folder, trained or not."""
        path = from_start(name)
        if not (name and path.exists()):
            raise ConfError(f"There is no {path if name else 'name'}. Give a run's folder, or a checkpoint.")
        if path.is_dir():
            is_within_a_run = path.name == "checkpoints" and not (path / path.name).exists()
            return cls.newest(path.parent if is_within_a_run else path, trust)
        try:
            return cls(path.parent.parent, trust, read_checkpoint(path))
        except StorageError as error:
            raise ConfError(f"{error}. Is it a checkpoint that alf_async wrote?") from None

    def _require_playable(self, name: object, is_picked: bool) -> None:
        """An untrained checkpoint that the user has picked by its step or file may serve as a baseline."""
        if self._plays_base_alone:
            _logger.warning("%s has no learned correction yet, so its base_policy acts alone.", name)
        elif not self.has_learned:
            if not is_picked:
                is_live = is_locked(self.folder)
                fix = "Its plant still has a driver, so" if is_live else "Resume the run, and"
                raise ConfError(
                    f"{name} holds an untrained policy: its checkpoint was saved before the first update. "
                    f"{fix} let it get past TrainerConfig.initial_collect_steps."
                )
            _logger.warning("This checkpoint of %s is untrained: it was saved before the first update.", name)

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """Unless another was chosen, this is the newest that is whole. It is empty if the run has none."""
        return Checkpoints(self.folder).read_newest() or {}

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_summary(self.folder)

    @cached_property
    def experience(self) -> StoredExperience:
        return StoredExperience(self.folder)

    @property
    def weights(self) -> dict[str, Any]:
        """This is the state_dict of the whole agent."""
        weights: dict[str, Any] = self.checkpoint["agent"]
        return weights

    @property
    def env_steps(self) -> int:
        counters = self.checkpoint["counters"]
        return int(counters["transitions"] + counters["dropped_steps"])

    @property
    def policies(self) -> dict[str, list[str]]:
        """Each policy has the names of its agents here. There are none if the env has only one agent."""
        return self.checkpoint.get("policies") or {}

    @property
    def is_collection(self) -> bool:
        return bool(self.checkpoint.get("is_collection"))

    @property
    def corrects_a_base(self) -> bool:
        return _SHARE in self.weights

    @property
    def base_fingerprint(self) -> str | None:
        """This tells which base the correction was learned for. Format 1 has none."""
        return self.checkpoint.get("base_fingerprint")

    @property
    def own_parts(self) -> list[str] | None:
        """These are the names of the user's classes in the policy. Format 1 does not list them."""
        return self.checkpoint.get("own_parts")

    @property
    def _plays_base_alone(self) -> bool:
        return float(self.weights.get(_SHARE, 1)) == 0

    @property
    def has_learned(self) -> bool:
        """It may have learned on the plant, in pretraining that has begun, or in the run of `init_from`."""
        checkpoint = self.checkpoint
        learner = checkpoint.get("learner") or {}
        return bool(
            checkpoint["counters"]["updates"]
            or (checkpoint.get("init_from") and checkpoint.get("has_head_start"))
            or any(each.get("pretrained") for each in (learner.values() if self.policies else [learner]))
        )

    def policy_named(self, choice: str | None) -> str:
        """Returns the name of the policy that `--policy` means. That of an env with one agent is empty."""
        names = list(self.policies or [""])
        if choice is None and len(names) == 1:
            return names[0]
        if names == [""]:
            raise ConfError("--policy is for a run with several agents, and this one has one. Leave it out.")
        if choice is None or choice not in names:
            raise ConfError(f"Say with --policy which of the run's policies to export: {', '.join(names)}.")
        return choice

    def counters(self) -> Counters:
        """Returns the checkpoint's. After a kill, the experience and the summary may be ahead of them."""
        stored = self.checkpoint["counters"]
        counters = Counters(**{name: value for name, value in stored.items() if name != "last_episode_times"})
        if "own_episodes" not in stored and not self._was_best_earned():
            counters.best_checkpoint_return = None
        return counters

    def _was_best_earned(self) -> bool:
        """In a checkpoint without `own_episodes`, the best return may be a person's or a base's."""
        try:
            best = SavedRun(self.folder, checkpoint=read_checkpoint(Checkpoints(self.folder).folder / BEST))
        except StorageError:
            return False
        was_helped = any(rows["intervened"].any() for rows in self.experience.segments())
        return best.has_learned and not (was_helped or best._plays_base_alone)

    @cached_property
    def policy_conf(self) -> Conf:
        """This conf builds the policy. It runs the user's code only if it must and the run is trusted."""
        if text := self.checkpoint.get("policy_conf"):
            return checked_policy_conf(text)
        return self._trust.admit(Conf.load_saved(self.folder), self.folder, "to build its policy")

    @cached_property
    def plant(self) -> PlantDescription:
        """This is the plant that the checkpoint's policy was trained on."""
        if (plant := plant_in(self.checkpoint)).step_interval is not None:
            return plant
        return dataclasses.replace(plant, step_interval=self.last_step_interval())

    def step_intervals_of(self, experience: StoredExperience) -> dict[Path, float | None]:
        """Returns that of each file of the run's experience, or None where it is not known."""
        own = {path: experience.step_interval(path) for path in experience.paths}
        if experience.step_intervals or not own:
            return own
        # An earlier release wrote them all, and kept only the interval of the last launch.
        if (last := self.last_step_interval()) is None:
            with contextlib.suppress(ConfError):
                last = _interval_in(self.checkpoint)
        if last is None and (rate := as_seconds(self.summary.get("rate_asked"))):
            last = 1 / rate
        if not any(own.values()):
            return dict.fromkeys(own, last)
        if own[newest := experience.paths[-1]] is None:
            own[newest] = last
        return {path: last if is_same_rate(each, last) else each for path, each in own.items()}

    def last_step_interval(self) -> float | None:
        """Returns that of the last launch if summary.json or the saved conf spells it out. No code is run."""
        if (interval := as_seconds(self.last_settings.get(_INTERVAL))) is None:
            with contextlib.suppress(ConfError):
                conf = Conf.load_saved(self.folder)
                is_all_gin = not any(path.lower().endswith(".py") for path in conf.kept.texts)
                return as_seconds(read_settings(conf).get(_INTERVAL, 0 if is_all_gin else None))
        return interval

    @property
    def last_settings(self) -> dict[str, str]:
        """These are the unroller's settings as they were in force in the last launch, each as text."""
        settings = self.summary.get("unroll_settings")
        return settings if isinstance(settings, dict) else {}

    @cached_property
    def limits(self) -> TrainedLimits:
        """The policy keeps those that it was trained under, and any that its run has been given since."""
        own, newest = self._limits_when_saved(), SavedRun(self.folder, self._trust)
        if not newest.checkpoint or newest.checkpoint["spaces"] != self.checkpoint["spaces"]:
            return own
        is_same = all(
            newest.checkpoint.get(key) == self.checkpoint.get(key) for key in ("limits", "policy_conf")
        )
        return own.joined(own if is_same else newest._limits_when_saved(), self.plant.action_space)

    @property
    def kept_limits(self) -> KeptLimits:
        """How strictly they hold follows from how the run was opened: to be played, or to be built on."""
        return KeptLimits(self.limits, self._name, self.plant.action_space, self._setting)

    def _limits_when_saved(self) -> TrainedLimits:
        """A checkpoint of format 1 has none, so they come from the settings, as text or else by running."""
        if "limits" in self.checkpoint:
            return TrainedLimits.read(self.checkpoint["limits"])
        # In that format, only a run without a filter has a policy_conf.
        bindings = _bindings_in(self.checkpoint)
        texts = bindings | {_FILTER: "None"} if bindings else self.last_settings
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            limit, interval, safe_action = (
                ast.literal_eval(texts[CONF_NAMES[each]]) for each in _LIMITS_IN_TEXT
            )
            return TrainedLimits(limit, interval, safe_action, has_filter=texts[_FILTER] != "None")
        try:
            with LOADER.set_aside():
                conf = Conf.load_saved(self.folder)
                self._trust.admit(conf, self.folder, "to find the limits of its policy").apply()
                given, safe_action = TrainerConfig().unroll, EnvironmentConfig().unroll.safe_action
                limit, has_filter = as_plain_values(given.max_action_change), given.action_filter is not None
                return TrainedLimits(limit, given.step_interval, as_plain_values(safe_action), has_filter)
        except UntrustedError:
            raise
        except ConfError as error:
            _logger.warning(
                "The rate and the limits that this policy was trained under are not known, so it keeps none. "
                "If it had a max_action_change or an action_filter, set them again. %s",
                error,
            )
            return TrainedLimits()


def plant_in(stored: dict[str, Any]) -> PlantDescription:
    """Reads the plant's description from a checkpoint, or from the base policy that a checkpoint holds."""
    observation_space, action_space = decode_spaces(stored)
    return PlantDescription(observation_space, action_space, _interval_in(stored))


def _interval_in(stored: dict[str, Any]) -> float | None:
    if isinstance(limits := stored.get("limits"), dict):
        return as_seconds(limits.get("step_interval"))
    return as_seconds(_bindings_in(stored).get(_INTERVAL))


def _bindings_in(stored: dict[str, Any]) -> dict[str, str]:
    """Returns each value of the `policy_conf` as text. A trainer writes one binding on each line."""
    return dict(line.partition(" = ")[::2] for line in (stored.get("policy_conf") or "").splitlines())


def as_seconds(stored: object) -> float | None:
    """Reads a step interval from a number or from a setting's text. Anything else gives None."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if 0 <= (seconds := float(ast.literal_eval(str(stored).removeprefix("np.float64")))) < math.inf:
            return seconds
    return None
