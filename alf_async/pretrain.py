"""Fits a policy to the conf's prior_data, and says whether it is fit to drive. It opens no env.

usage: python -m alf_async.pretrain --conf FILE_OR_NAME --root_dir DIR [--conf_param 'X.y=1' ...]

Exit codes: 0 done; 1 it failed; 2 bad flags, conf or root_dir; 128+N stopped by signal N.
"""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.add_conf_flags()
    command.text("root_dir", "The run's folder. The train command goes on from it.", required=True)
    flags = command.parse()

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.pretrain import pretrain

    return pretrain(flags.conf, flags.conf_param, flags.root_dir, signals)


if __name__ == "__main__":
    run_command(main)
