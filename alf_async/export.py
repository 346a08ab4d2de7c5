"""Exports a run's policy for torch alone or for ONNX Runtime, or its experience for Minari or LeRobot.

usage: python -m alf_async.export --root_dir DIR --policy_file x.pt2|x.onnx [--checkpoint_step N|best]
           [--without_filter] [--trust DIR]
       python -m alf_async.export --root_dir DIR --dataset_id ID [--best N] [--last N]
       python -m alf_async.export --root_dir DIR --lerobot_dir NEW [--best N] [--last N] [--task T] [--fps F]

A Minari dataset goes under $MINARI_DATASETS_PATH or ~/.minari/datasets. No dataset's export runs any code.
A policy of built-in parts is made from its checkpoint alone. Any other needs --trust with the run's folder,
and that RUNS the conf in the folder and all that it imports.

Exit codes: 0 done; 1 it could not be written; 2 bad flags, run or id; 128+N stopped by signal N.
"""

from pathlib import Path

from alf_async.core.folders import from_start
from alf_async.tools.export.outputs import tell_of_dataset, write_policy
from alf_async.training.terminal.command_line import CommandLine, run_to_exit

_GOES_WITH = {"checkpoint_step": ["policy_file"], "task": ["lerobot_dir"], "fps": ["lerobot_dir"]}
_GOES_WITH |= {name: ["policy_file"] for name in ("without_filter", "trust")}
_GOES_WITH |= {name: ["dataset_id", "lerobot_dir"] for name in ("best", "last")}


def main() -> None:
    command = CommandLine(__doc__)
    command.text("root_dir", "The run's folder. The run may still be going on.", required=True)
    command.text("policy_file", "The .pt2 or .onnx file for the greedy policy, with its data transformers.")
    command.text("checkpoint_step", "The env step of the policy's checkpoint, or best. Default: the newest.")
    command.switch("without_filter", "Export a policy that had an action_filter, which you then apply.")
    command.texts("trust", "A folder whose saved conf may be run, if the policy has parts of your own.")
    command.text("dataset_id", "A new Minari dataset's id, such as pendulum/good-v0.")
    command.text("lerobot_dir", "A new folder for a LeRobot dataset. It appears whole or not at all.")
    command.text("task", "The sentence that tells LeRobot what the task is. Default: the run's name.")
    command.number("fps", "Steps in a second of the plant, for LeRobot. Default: the run's rate.")
    command.count("best", "Keep only this many whole episodes, those with the highest returns.")
    command.count("last", "Keep only this many whole episodes, the newest. --best then picks among them.")
    command.text("policy", "Of a run with several policies: the one to export, or to export episodes of.")
    flags = command.parse()
    if not (flags.policy_file or flags.dataset_id or flags.lerobot_dir):
        command.refuse(
            "Say what to export: --policy_file x.pt2, --dataset_id pendulum/good-v0 or --lerobot_dir FOLDER."
        )
    for name, needed in _GOES_WITH.items():
        if flags[name].present and not any(flags[each].value for each in needed):
            command.refuse(f"--{name} goes with --{' or --'.join(needed)}.")
    if flags.policy_file and Path(flags.policy_file).suffix not in (".pt2", ".onnx"):
        command.refuse(f"--policy_file is {flags.policy_file!r}. Its name must end in .pt2 or .onnx.")

    root_dir, chosen = from_start(flags.root_dir), (flags.best, flags.last, flags.policy)
    if flags.policy_file:
        path = from_start(flags.policy_file)
        write_policy(root_dir, flags.checkpoint_step, flags.policy, path, flags.without_filter, flags.trust)
    if flags.dataset_id:
        from alf_async.runs.datasets.minari import export_run

        tell_of_dataset(export_run(root_dir, flags.dataset_id, *chosen), flags.dataset_id)
    if flags.lerobot_dir:
        from alf_async.runs.datasets.lerobot_export import export_to_lerobot

        folder = from_start(flags.lerobot_dir)
        tell_of_dataset(export_to_lerobot(root_dir, folder, flags.task, flags.fps, *chosen), str(folder))


if __name__ == "__main__":
    run_to_exit(main)
