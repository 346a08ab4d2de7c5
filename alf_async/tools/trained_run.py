"""Loads a saved run's conf into this process, with the limits of its policy, to play or export it."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import alf_async.training.policy_conf  # noqa: F401  (which registers what a policy_conf may name)
from alf_async.config.conf import Conf
from alf_async.core.description import PlantDescription
from alf_async.core.layout import Layout
from alf_async.core.spaces import Space
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trust import Trust
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.saved_policy import TRAINED_RUNS, load_weights, read_trained_runs
from alf_async.training.base_fingerprint import base_fingerprint
from alf_async.training.from_conf import RunConf


class TrainedRun:
    """It skips training's checks of the conf, since the prior data and the GPU may be gone."""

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
        trust = Trust(trusted, is_by_flag=True, own=root_dir if needs_env else None)
        self.saved = saved = SavedRun.chosen(root_dir, checkpoint_step, trust)
        self.env_steps = saved.env_steps
        conf = Conf.load_saved(root_dir) if needs_env else saved.policy_conf
        conf = dataclasses.replace(conf, overrides=(*conf.overrides, *overrides))
        conf.apply()
        self.run_conf = run_conf = RunConf(conf)
        run_conf.stored_plant = saved.plant
        given = run_conf.trainer.unroll
        runs = read_trained_runs(given, saved.checkpoint, Trust(given.trusted_runs) if needs_env else trust)
        run_conf.trained_runs = runs
        for setting, run in runs.items():
            if run.stored is saved.checkpoint.get(TRAINED_RUNS[setting]):
                trust.admit(run.conf, root_dir, f"to build its {setting}")
        self._keep_limits(overrides)
        self._has_other_base = any("base_policy" in override for override in overrides)

    def _keep_limits(self, overrides: Sequence[str]) -> None:
        """Only an override loosens the limit on change. The filter and the fallback are the conf's."""
        run_conf, kept = self.run_conf, self.saved.kept_limits
        if any("unroll_max_action_change" in override for override in overrides):
            kept = dataclasses.replace(
                kept, trained=dataclasses.replace(kept.trained, max_action_change=None)
            )
        run_conf.kept_limits, run_conf.needs_code = [kept], False
        run_conf.takes_steps = kept.trained.takes_steps

    @property
    def base_fingerprint(self) -> str | None:
        """This is of the base that is in force."""
        return base_fingerprint(self.run_conf) if self._has_other_base else self.saved.base_fingerprint

    def stored_layout(self) -> Layout:
        """Returns the spaces without opening the env."""
        plant = self.saved.plant
        return Layout(plant.observation_space, plant.action_space, has_hold=self.saved.limits.has_hold)

    def agent(self, observation_space: Space, action_space: Space, interval: float | None = None) -> Agent:
        """The spaces are those of an unroller of `run_conf`, which has them in the trained order."""
        saved, fix = self.saved, "Use the env and the settings that it was trained with."
        plant = PlantDescription(observation_space, action_space, interval)
        saved.plant.require_fit(plant, f"the run in {self.root_dir}", fix)
        if self._has_other_base and self.run_conf.trained_base:
            self.run_conf.trained_base.require_fit(plant)
        agent = self.run_conf.build_agent(
            Layout(observation_space, action_space, has_hold=saved.limits.has_hold), 1
        )
        load_weights(agent, saved, fix)
        if agent.residual and np.any(self.run_conf.trainer.unroll.residual_scale):
            agent.residual.after_loading()
            if agent.residual.ceiling < agent.residual.share:
                share = f"{float(agent.residual.ceiling):.0%}"
                logging.getLogger("alf_async").warning(
                    "The floor holds the correction to %s of its size.", share
                )
            if saved.base_fingerprint != self.base_fingerprint:
                logging.getLogger("alf_async").warning(
                    "This base_policy is not known to be the one that the correction was learned for, so it "
                    "plays alone."
                )
                agent.residual.share.zero_()
        return agent.eval().requires_grad_(False)
