"""Exports a trained policy as a torch.export archive, which runs with torch alone."""

import copy
import io
import json
import logging
from pathlib import Path

import numpy as np
import torch
from torch import nn

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import bounds, describe_spaces
from alf_async.playing.controller import Controller, space_tensor
from alf_async.playing.trained_run import TrainedRun
from alf_async.storage.files import write_atomically, writing

VERSION = 1
FACTS = "alf_async.json"
_CHECKED_STEPS = 8


def export_policy(run: TrainedRun, path: Path) -> None:
    """Writes nothing unless the archive, loaded again, acts as the policy does."""
    layout, run_conf = run.stored_layout(), run.run_conf
    policy = run.agent(layout.observation_space, layout.action_space).policy.eval()
    options = run_conf.options()
    if options.action_filter:
        logging.getLogger("alf_async").warning(
            "The run's action_filter is NOT in the exported policy. Apply it to each action yourself."
        )
    controller = Controller(policy, layout, options.max_action_change, options.safe_action)
    facts = {
        "version": VERSION,
        "env_steps": run.env_steps,
        "step_interval": options.step_interval,
        "spaces": describe_spaces(layout.observation_space, layout.action_space),
    }
    observation = map_nest(
        lambda leaf: space_tensor(np.clip(0, *bounds(leaf)), leaf), controller.observations
    )
    archive = io.BytesIO()
    try:
        with torch.no_grad():
            # A copy, since tracing leaves its marks on a policy that keeps values in plain attributes.
            program = torch.export.export(
                copy.deepcopy(controller), (observation, controller.initial_state()), strict=False
            )
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # paths on this machine
        torch.export.save(program, archive, extra_files={FACTS: json.dumps(facts, indent=2)})
    except Exception as error:
        raise AlfError(
            f"torch.export cannot record this policy: {type(error).__name__}: {str(error)[:600]}\n"
            "Its predict_step and its data transformers must be pure tensor code, which neither branches on "
            "a tensor's value nor reads env_info."
        ) from None
    _require_same_actions(controller, torch.export.load(io.BytesIO(archive.getvalue())).module(), layout)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, archive.getvalue())


@torch.no_grad()
def _require_same_actions(controller: Controller, exported: nn.Module, layout: Layout) -> None:
    """The policy is given rewards here, and the archive none, so that it shows if they matter."""
    layout.observation_space.seed(0)
    state = exported_state = controller.initial_state()
    for index in range(_CHECKED_STEPS):
        observation = map_nest(
            lambda space, leaf: space_tensor(leaf, space),
            controller.observations,
            layout.observation_space.sample(),
        )
        action, state = controller.act(observation, state, reward=(-3.0) ** index)
        exported_action, exported_state = exported(observation, exported_state)
        if not all(leaf.double().isfinite().all() for leaf in leaves(action)):
            raise ConfError(
                "This checkpoint's actions are not finite. Choose another with --checkpoint_step."
            )
        pairs = zip(leaves((action, state)), leaves((exported_action, exported_state)), strict=True)
        if not all(
            torch.allclose(ours.double(), theirs.double(), 1e-4, 1e-5, True) for ours, theirs in pairs
        ):
            raise AlfError(
                "The exported policy does not act as the trained one does, so nothing was written. A policy "
                "cannot be exported if its predict_step reads the reward, draws random numbers or keeps "
                "values outside its state."
            )
