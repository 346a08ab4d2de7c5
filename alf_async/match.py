"""Has policies play against each other in a PettingZoo env of two sides. It MOVES the env, as training does.

usage: python -m alf_async.match PLAYER PLAYER [PLAYER ...] [--num_episodes N] [--sample] [--rate HZ]
           [--window] [--record_file x.mp4|x.gif] [--record_dir DIR] [--trust DIR ...]
           [--conf_param 'X.y=1' ...]

A PLAYER is a run's folder, a checkpoint's file, `random`, or package.module:function for a scripted one.
Each pair swaps sides after every game, and the side with the higher return wins. The env is that of the
first run. It RUNS that run's conf and all that this imports, so put a run first whose author you trust.
The conf of any other player is run only if its policy needs that, and --trust names its folder.

Exit codes: 0 done; 1 the env or the recording failed; 2 bad flags or player; 128+N stopped by signal N.
"""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals

_DEFAULT_GAMES = 100


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__, takes_arguments=True)
    command.count(
        "num_episodes", f"Games of each pair, rounded up to an even number. Default: {_DEFAULT_GAMES}."
    )
    command.texts("trust", "The folder of a player whose saved conf may be run, to build its policy.")
    command.add_play_flags()
    flags = command.parse()
    if len(command.arguments) < 2:
        command.refuse("Name two players or more, as in: python -m alf_async.match runs/mine random")
    wishes = command.play_wishes()

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.play.player import PlayRequest, play
        from alf_async.tools.play.tournament import Tournament

    games = flags.num_episodes or _DEFAULT_GAMES
    return play(
        lambda: Tournament(command.arguments, games, flags.conf_param, flags.trust),
        PlayRequest(**wishes),
        signals,
    )


if __name__ == "__main__":
    run_command(main)
