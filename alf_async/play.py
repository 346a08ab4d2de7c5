"""Plays a trained policy, and prints each episode's return. It MOVES the env, as training does.

usage: python -m alf_async.play --root_dir DIR [--num_episodes N] [--checkpoint_step N|best] [--window]
           [--record_file x.mp4|x.gif] [--record_dir DIR] [--rate HZ] [--sample] [--conf_param 'X.y=1' ...]

It RUNS the conf in the folder and all that this imports, so play only a run whose author you trust.

Exit codes: 0 done; 1 the env or the recording failed; 2 bad flags or run; 128+N stopped by signal N.
"""

import math
from pathlib import Path

from alf_async.training.process import run_command
from alf_async.training.signals import Signals

_DEFAULT_EPISODES = 10


def main(signals: Signals) -> int:
    from alf_async.command_line import CommandLine

    command = CommandLine(__doc__)
    command.text("root_dir", "The run's folder. Nothing in it is changed.", required=True)
    command.count("num_episodes", f"How many episodes to play. Default: {_DEFAULT_EPISODES}.")
    command.text("checkpoint_step", "The env step of a checkpoint, or best. Default: the newest.")
    command.text("rate", "Steps per second; 0 runs free. Default: the trained rate.")
    command.switch("sample", "Explore as in training. Default: act greedily.")
    command.switch("window", "Show the env in a window. Closing it stops the play.")
    command.text("record_file", "Write all episodes to this .mp4 or .gif file.")
    command.text("record_dir", "Write a folder for each episode in here, with its video, actions and return.")
    command.texts("conf_param", "An override of the run's conf, such as 'TrainerConfig.random_seed=3'.")
    flags = command.parse()

    try:
        rate = None if flags.rate is None else float(flags.rate)
    except ValueError:
        rate = math.nan
    if rate is not None and not 0 <= rate < math.inf:
        command.refuse(f"--rate is {flags.rate!r}. Give the steps per second, such as 20, or 0 to run free.")
    if flags.record_file is not None and Path(flags.record_file).suffix.lower() not in (".mp4", ".gif"):
        command.refuse(f"--record_file is {flags.record_file!r}. Its name must end in .mp4 or .gif.")

    from alf_async.playing.player import Player, PlayRequest  # after the flags, since it waits for torch

    request = PlayRequest(
        root_dir=Path(flags.root_dir).expanduser().absolute(),
        num_episodes=flags.num_episodes or _DEFAULT_EPISODES,
        checkpoint_step=flags.checkpoint_step,
        overrides=flags.conf_param,
        rate=rate,
        sample=flags.sample,
        window=flags.window,
        record_file=_full_path(flags.record_file),
        record_dir=_full_path(flags.record_dir),
    )
    return Player(request, signals).run()


def _full_path(given: str | None) -> Path | None:
    return Path(given).expanduser().absolute() if given else None


if __name__ == "__main__":
    run_command(main)
