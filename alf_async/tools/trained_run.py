"""A run's conf and one of its checkpoints, read from its folder alone. Nothing there is changed."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import alf_async.training.policy_conf  # noqa: F401  (which registers what a policy_conf may name)
from alf_async.config.conf import Conf
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.folders import refuse_links_out
from alf_async.core.layout import Layout
from alf_async.core.spaces import Space
from alf_async.runs.checkpoints import Checkpoints, chosen_policy, require_learned
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.saved_policy import conf_of
from alf_async.training.agent.stored_plant import plant_of_checkpoint
from alf_async.training.agent.trained_limits import TrainedLimits
from alf_async.training.agent.trust import Trust
from alf_async.training.base_fingerprint import base_fingerprint
from alf_async.training.from_conf import RunConf
from alf_async.training.run_state import require_same_networks


class TrainedRun:
    """Loads the conf into this process, without training's checks: prior data and a GPU may be gone."""

    def __init__(
        self,
        root_dir: Path,
        checkpoint_step: str | None,
        overrides: Sequence[str] = (),
        needs_env: bool = True,
        trusted: Sequence[str] = (),
    ) -> None:
        """Only its whole conf gives the env. Without that need, only a `trusted` run's code is run."""
        self.root_dir = root_dir
        if not root_dir.is_dir():
            raise ConfError(f"There is no folder {root_dir}. Name the folder of a run.")
        if (root_dir / "sweep.json").exists():
            raise ConfError(f"{root_dir} holds a sweep. Name the folder of one of the runs in it.")
        refuse_links_out(root_dir, "checkpoints")
        saved = Conf.load_saved(root_dir) if needs_env else None
        self._checkpoint = Checkpoints(root_dir).read_chosen(checkpoint_step)
        if self._checkpoint.get("is_collection"):
            raise ConfError(f"{root_dir} holds a collection, and no policy. Name it as prior_data in a run.")
        require_learned(self._checkpoint, root_dir, is_chosen=checkpoint_step not in (None, "best"))
        counters = self._checkpoint["counters"]
        self.env_steps: int = counters["transitions"] + counters["dropped_steps"]
        trust = Trust(trusted, is_by_flag=True, own=root_dir if needs_env else None)
        saved = saved or conf_of(self._checkpoint, root_dir, trust)
        conf = dataclasses.replace(saved, overrides=(*saved.overrides, *overrides))
        conf.apply()
        self.run_conf = run_conf = RunConf(conf)
        self.plant = run_conf.stored_plant = plant_of_checkpoint(self._checkpoint, root_dir)
        kept = self._checkpoint.get("trained_base")
        run_conf.read_trained_base(kept, Trust(run_conf.trainer.unroll.trusted_runs) if needs_env else trust)
        if (base := run_conf.trained_base) and base.stored is kept:
            trust.admit(base.conf, root_dir, "to build its base_policy")
        self.limits = TrainedLimits.of(self._checkpoint, root_dir, trust)
        self._keep_limits(overrides)
        self._has_other_base = any("base_policy" in override for override in overrides)

    def _keep_limits(self, overrides: Sequence[str]) -> None:
        """The conf is the newest launch's, and a policy_conf the checkpoint's. The limits of both hold."""
        run_conf, limits = self.run_conf, self.limits
        run_conf.takes_steps = limits.takes_steps
        run_conf.kept_limits[str(self.root_dir)] = TrainedLimits(has_hold=limits.has_hold)
        if not any("unroll_max_action_change" in override for override in overrides):
            given, space = run_conf.trainer.unroll, self.stored_layout().action_space
            limit = limits.tighter(given.max_action_change, given.step_interval, space)
            run_conf.trainer = dataclasses.replace(run_conf.trainer, unroll_max_action_change=limit)  # type: ignore[call-arg]

    def policy_named(self, choice: str | None) -> str:
        return chosen_policy(self._checkpoint, choice)

    def stored_layout(self) -> Layout:
        """The spaces, without opening the env."""
        return Layout(self.plant.observation_space, self.plant.action_space, has_hold=self.limits.has_hold)

    def agent(self, observation_space: Space, action_space: Space, interval: float | None = None) -> Agent:
        """The spaces are those of an unroller of `run_conf`, which has them in the trained order."""
        stored, fix = self._checkpoint, "Use the env and the settings that it was trained with."
        plant = PlantDescription(observation_space, action_space, interval)
        self.plant.require_fit(plant, f"the run in {self.root_dir}", fix)
        if self._has_other_base and self.run_conf.trained_base:
            self.run_conf.trained_base.require_fit(plant)
        agent = self.run_conf.build_agent(
            Layout(observation_space, action_space, has_hold=self.limits.has_hold), 1
        )
        require_same_networks(stored, agent, self.root_dir, fix)
        agent.load_state_dict(stored["agent"])
        if agent.residual and np.any(self.run_conf.trainer.unroll.residual_scale):
            agent.residual.follow_scale()
            if self._has_other_base and stored.get("base_fingerprint") != base_fingerprint(self.run_conf):
                logging.getLogger("alf_async").warning(
                    "This base_policy is not known to be the one that the correction was learned for, so it "
                    "plays alone."
                )
                agent.residual.share.zero_()
        return agent.eval().requires_grad_(False)
