"""Makes each kind of export and says how to use it. Torch is imported late, so that a refusal is quick."""

from pathlib import Path
from typing import TYPE_CHECKING

from alf_async.core.imports import require_extra
from alf_async.core.shell import conf_param
from alf_async.runs.files import require_writable

if TYPE_CHECKING:
    from alf_async.runs.datasets.exporting import Export

_LACKING = {
    "action_filter": "The run's action_filter is NOT in the file. Apply it to each action yourself.",
    "fallback": "The run's is_unsafe and its fallback are NOT in the file, and the policy has not learned "
    "what to do when the plant is unsafe. Apply them yourself, and hand back with a new episode's state.",
    "info_limits": "The run's info_limits are NOT in the file. Watch them yourself.",
    "floor": "The floor is NOT in the file: the correction keeps the size that it had earned, and is never "
    "compared with its base again.",
}


def write_policy(
    root_dir: Path,
    checkpoint_step: str | None,
    policy: str | None,
    path: Path,
    without_filter: bool,
    trusted: list[str],
) -> None:
    require_writable(path)
    if path.suffix == ".onnx":
        require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    from alf_async.tools.export.policy_file import export_policy, lacking_in_a_file
    from alf_async.tools.trained_run import TrainedRun

    run = TrainedRun(root_dir, checkpoint_step, needs_env=False, trusted=trusted)
    given = export_policy(run, path, policy, without_filter)
    print(f"Wrote the policy of step {run.env_steps:,} to {path}. To act with it:\n{_usage(path, given)}")
    for name in given:
        code = "base_policy" if name == "base_action" else name
        print(f"The run's {code} is NOT in the file. At each step, give its action as {name}.")
    for name in lacking_in_a_file(run):
        print(_LACKING[name])


def _usage(path: Path, given: list[str]) -> str:
    if path.suffix == ".onnx":
        from alf_async.tools.export.onnx_file import usage

        return usage(path)
    return (
        f"  program = torch.export.load({str(path)!r})\n"
        "  policy = program.module()\n"
        "  observation, state = program.example_inputs[0][:2]  # a sample, and the state of a new episode\n"
        f"  action, state = policy({', '.join(['observation', 'state', *given])})  # give your own tensors"
    )


def tell_of_dataset(export: "Export", name: str) -> None:
    print(
        f"Wrote {export.episodes:,} episodes ({export.cut_episodes:,} cut short) with {export.steps:,} steps "
        f"and a mean return of {export.mean_return:,.1f} to {export.folder}.\n"
        f"To learn from them: {conf_param('TrainerConfig.prior_data', name)}"
    )
