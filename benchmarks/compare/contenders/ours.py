"""alf_async, through the train command, with its checks, saved experience and summaries on as by default.

Beyond what a case is about, the warm-up is shortened, and updates stay eager, as the peers' are.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import probes

from compare.stage import Stage, TrialFailed

SAC = Path(__file__).with_name("sac.gin")
SAC_WITHOUT_GRADIENTS = Path(__file__).with_name("sac_without_gradients.gin")
XQC = Path(__file__).with_name("xqc.gin")
NO_LEARNER = {"initial_collect_steps": 10**12}


@contextlib.contextmanager
def training(
    stage: Stage, conf: Path, env: str, settings: dict[str, Any], variables: dict[str, str] | None = None
) -> Iterator[None]:
    """A run that fails or drops a step gives no figures, so leave this block before yielding them."""
    root_dir = stage.folder / "run"
    common = {
        "device": stage.settings.device,
        "random_seed": stage.seed,
        "compile_updates": False,
        "create_environment.env_name": "compare.envs:Stamped-v0",
        "create_environment.env_kwargs": {"name": env},
    }
    with stage.running(probes.train_command(str(conf), root_dir, common | settings), variables):
        yield
    summary = probes.read_summary(root_dir)
    if summary["status"] not in ("done", "stopped") or summary["dropped_steps"]:
        raise TrialFailed(f"ended as {summary['status']}, with {summary['dropped_steps']} steps dropped")
