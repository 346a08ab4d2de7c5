"""Exports a trained policy as a torch.export archive or an ONNX model, once that acts as the policy does."""

import contextlib
import copy
import dataclasses
import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from alf_async.core.agents import agents_of, for_each_agent
from alf_async.core.errors import AlfError, ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.spaces import bounds, describe_spaces
from alf_async.runs.files import write_atomically, writing
from alf_async.tools.export.controller import Arguments, Controller, GateRules, named_leaves
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.agent.residual import Residual
from alf_async.transformers.moments import ReadingMoments, RunningMoments
from alf_async.unroll.plant.calm import constants_of
from alf_async.unroll.plant.change_limit import change_limits
from alf_async.unroll.plant.pose_places import pose_places
from alf_async.unroll.policy.devices import narrow
from alf_async.unroll.policy.residual import on_top_of_base

VERSION = 1
FACTS = "alf_async.json"
_CHECKED_STEPS = 8

Outputs = dict[str, Nest]  # of one step, as in {"action": leaf, "next_state/0": leaf}


def export_policy(
    run: TrainedRun, path: Path, policy_name: str | None = None, without_filter: bool = False
) -> list[str]:
    """Writes nothing unless the file, loaded again, acts as the policy does. Returns its further inputs."""
    layout, run_conf, kept = run.stored_layout(), run.run_conf, run.saved.limits
    options = run_conf.options()
    if "action_filter" in lacking_in_a_file(run) and not without_filter:
        raise ConfError(
            "This policy was trained under an action_filter, which is code that a file cannot hold. Add "
            "--without_filter if your program will apply that filter to each action."
        )
    agent = run.agent(layout.observation_space, layout.action_space)
    member = agent.members[run.saved.policy_named(policy_name)]
    policy = member.policy.eval()
    limits, rest, places = options.max_action_change, kept.safe_action, kept.hold_places
    constants = constants_of(run.saved.checkpoint["counters"].get("constant_bits", 0), layout.action_space)
    if agents := member.acts_for:
        paths = [path[1:] for path in constants if path[0] == agents[0]]
        constants = {path: np.all([constants[agent, *path] for agent in agents], axis=0) for path in paths}
        limits, places = (_of_these_agents(each, layout.action_space, agents) for each in (limits, places))
        rest = None if limits is None else _of_these_agents(rest, layout.action_space, agents)
        own = agents_of(layout.observation_space, layout.action_space, agents)
        layout = Layout(own.observation_space, own.action_space, has_hold=layout.has_hold)
    rules = GateRules(
        change_limits(layout.action_space, limits),
        rest,
        None if places is None else pose_places(places, layout.observation_space, layout.action_space),
        options.takes_steps,
        constants,
    )
    if options.base_policy is not None:
        policy = on_top_of_base(policy, layout.action_space, options.residual_scale).eval()
        layout = dataclasses.replace(layout, has_base=True)
    base = run_conf.trained_base.policy if run_conf.trained_base else None
    controller = Controller(policy, layout, rules, base)
    facts = {
        "version": VERSION,
        "env_steps": run.env_steps,
        "step_interval": options.step_interval,
        "spaces": describe_spaces(layout.observation_space, layout.action_space),
    }
    facts |= {"lacks": lacks} if (lacks := lacking_in_a_file(run)) else {}
    metadata = {FACTS: json.dumps(facts, indent=2)}
    example = controller.arguments(lambda space: np.clip(0, *bounds(space)))
    layout.observation_space.seed(0)
    layout.action_space.seed(0)
    episode = [controller.arguments(lambda space: space.sample()) for _ in range(_CHECKED_STEPS)]

    if path.suffix == ".onnx":
        from alf_async.tools.export import onnx_file

        flat = onnx_file.FlatController(controller, example)
        with _explaining_failure():
            program = _record(flat, flat.inputs)
        content = onnx_file.convert(program, flat, metadata)
        outputs = onnx_file.play(content, episode)
    else:
        archive = io.BytesIO()
        with _explaining_failure():
            torch.export.save(_record(controller, example), archive, extra_files=metadata)
        content = archive.getvalue()
        loaded = torch.export.load(io.BytesIO(content)).module()
        outputs = list(_play(lambda _, arguments: loaded(*arguments.values()), episode))
    _require_same_outputs(controller, episode, outputs)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return controller.given


def lacking_in_a_file(run: TrainedRun) -> list[str]:
    """Returns the names of what guarded the plant in the run, and cannot be exported."""
    kept, options, counters = run.saved.limits, run.run_conf.options(), run.saved.checkpoint["counters"]
    is_had = {
        "action_filter": kept.has_filter or options.action_filter,
        "fallback": kept.has_fallback or options.is_unsafe,
        "info_limits": counters.get("violations"),
        "floor": run.saved.corrects_a_base,
    }
    return [name for name in is_had if is_had[name]]


def _of_these_agents(setting: Nest, action_space: Any, agents: Sequence[str]) -> Nest:
    by_agent = for_each_agent(setting, action_space)
    if len({repr(by_agent[agent]) for agent in agents}) > 1:
        raise ConfError(
            f"The agents {list(agents)} share a policy but not their unroll_max_action_change, "
            "safe_action or hold_action, so one file cannot act for them all."
        )
    return by_agent[agents[0]]


@torch.no_grad()
def _record(module: nn.Module, example: Arguments) -> torch.export.ExportedProgram:
    # A copy, since tracing leaves its marks on a policy that keeps values in plain attributes.
    program = torch.export.export(_in_float32(copy.deepcopy(module)), tuple(example.values()), strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine
    return program


def _in_float32(module: nn.Module) -> nn.Module:
    """Only learning needs its sums in float64, which Apple's MPS lacks and TensorRT has refused."""
    for part in module.modules():
        if isinstance(part, ReadingMoments):
            part.fix_in_float32()
        elif isinstance(part, RunningMoments | Residual):
            narrow(part)
    return module


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AlfError(
            f"torch.export cannot record this policy: {type(error).__name__}: {str(error)[:600]}\n"
            "Its predict_step and its data transformers must be pure tensor code, which neither branches on "
            "a tensor's value nor reads env_info."
        ) from None


@torch.no_grad()
def _play(act: Callable[[int, Arguments], Nest], episode: list[Arguments]) -> Iterator[Outputs]:
    state = episode[0]["state"]
    for index, arguments in enumerate(episode):
        action, state = act(index, arguments | {"state": state})
        yield named_leaves(action=action, next_state=state)


def _require_same_outputs(controller: Controller, episode: list[Arguments], exported: list[Outputs]) -> None:
    """The policy is given rewards here, and the file none, so that it shows if they matter."""
    trained = list(_play(lambda index, given: controller.act(**given, reward=(-3.0) ** index), episode))
    for name in exported[0]:
        ours, theirs = (
            np.array([step[name].tolist() for step in steps], np.float64) for steps in (trained, exported)
        )
        if name.startswith("action") and not np.isfinite(ours).all():
            raise ConfError(
                "This checkpoint's actions are not finite. Choose another with --checkpoint_step."
            )
        # Another runtime rounds in another way, by a share of the leaf's range and not of each value.
        tolerance = 1e-5 + 1e-4 * np.abs(ours).max(initial=0, where=np.isfinite(ours))
        if not np.allclose(ours.ravel(), theirs.ravel(), 0, tolerance, equal_nan=True):
            raise AlfError(
                "The exported policy does not act as the trained one does, so nothing was written. A policy "
                "cannot be exported if its predict_step reads the reward, draws random numbers or keeps "
                "values outside its state."
            )
