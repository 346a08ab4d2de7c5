"""Plays a trained policy, and prints each episode's return. It MOVES the env, as training does.

usage: python -m alf_async.play --root_dir DIR [--num_episodes N] [--checkpoint_step N|best] [--window]
           [--record_file x.mp4|x.gif] [--record_dir DIR] [--rate HZ] [--sample] [--conf_param 'X.y=1' ...]

It RUNS the conf in the folder and all that this imports, so play only a run whose author you trust.

Exit codes: 0 done; 1 the env or the recording failed; 2 bad flags or run; 128+N stopped by signal N.
"""

from pathlib import Path

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals

_DEFAULT_EPISODES = 10


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.text("root_dir", "The run's folder. Nothing in it is changed.", required=True)
    command.count("num_episodes", f"How many episodes to play. Default: {_DEFAULT_EPISODES}.")
    command.text("checkpoint_step", "The env step of a checkpoint, or best. Default: the newest.")
    command.add_play_flags()
    flags = command.parse()
    wishes = command.play_wishes()

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.play.player import PlayRequest, Returns, play
        from alf_async.tools.trained_run import TrainedRun

    root_dir, episodes = Path(flags.root_dir).expanduser().absolute(), flags.num_episodes or _DEFAULT_EPISODES
    return play(
        lambda: Returns(TrainedRun(root_dir, flags.checkpoint_step, flags.conf_param), episodes),
        PlayRequest(**wishes),
        signals,
    )


if __name__ == "__main__":
    run_command(main)
