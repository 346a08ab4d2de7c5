"""Trains a classifier of success on marked episodes, and tests it on episodes that it was not shown.

usage: python -m alf_async.learn_reward DIR... --out FILE [--input KEY] [--frozen_encoder NAME]

A DIR is a run or a collection with marks. TrainerConfig.reward_from then takes the FILE.

Exit codes: 0 done; 1 the file could not be written; 2 bad flags, or too few marks; 128+N stopped by signal N.
"""

from pathlib import Path

from alf_async.training.terminal.command_line import CommandLine, run_to_exit


def main() -> None:
    command = CommandLine(__doc__, takes_arguments=True)
    command.text("out", "The classifier's file, such as success.pt.", required=True)
    command.texts("input", "An entry of the observation to read, such as pixels/front. Default: all.")
    command.text(
        "frozen_encoder",
        "A timm model for the cameras, such as timm/resnet18.a1_in1k. Default: a small network that learns.",
    )
    command.count("updates", "The number of gradient steps. Default: 1000.")
    flags = command.parse()
    if not command.arguments or not all(command.arguments):
        command.refuse("Name the folder of a run or a collection.")

    from alf_async.tools.learn_reward import learn_reward

    folders = [Path(argument).expanduser() for argument in command.arguments]
    learn_reward(
        folders, Path(flags.out).expanduser(), flags.input, flags.frozen_encoder, flags.updates or 1000
    )


if __name__ == "__main__":
    run_to_exit(main)
