"""Checks whether this machine can hold a conf's rate while it learns. It MOVES the env, unless --stand_in.

usage: python -m alf_async.check --conf FILE_OR_NAME [--seconds S] [--stand_in] [--conf_param 'X.y=1' ...]

Exit codes: 0 under 1% of ticks were missed; 1 more were, or the run failed; 2 bad flags or conf;
128+N stopped by signal N.
"""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.add_conf_flags()
    command.duration("seconds", 10, "How long to measure, once the learner trains.")
    command.switch("stand_in", "Neither reset nor step the env: step a stand-in that has its spaces.")
    flags = command.parse()

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.check.preflight import preflight

    return preflight(flags.conf, flags.conf_param, flags.seconds, flags.stand_in, signals)


if __name__ == "__main__":
    run_command(main)
