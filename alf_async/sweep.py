"""Trains a conf under many settings and seeds, and ranks the settings.

usage: python -m alf_async.sweep --conf FILE_OR_NAME --search 'X.y=[1, 2]' ... [--seeds N] [--root_dir DIR]

Exit codes: 0 all runs are done; 1 some are not, or a plant may be moving; 2 bad flags, conf or root_dir;
128+N stopped by signal N.
"""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.add_conf_flags()
    command.texts("search", "NAME=[a, b, ...], or NAME=uniform(a, b), log_uniform(a, b) or integers(a, b).")
    command.count("samples", "Draw this many settings at random. Default: the whole grid.")
    command.count("search_seed", "Another number draws other settings. Default: 0.", least=0)
    command.text("seeds", "For each setting: a count, as 3 for 1, 2 and 3, or a list, as [7, 8]. Default: 1.")
    command.count("max_parallel", "The most runs at a time. Default: 1.")
    command.text("root_dir", "The sweep's folder. One that holds a sweep resumes it. Default: a new one.")
    command.switch("dry_run", "Check every run and print its command. Start and write nothing.")
    command.switch("allow_changed_conf", "Resume although the conf or a --conf_param has changed.")
    command.count("pbt_interval", "Train as a population, and replace its worst members every so many steps.")
    command.text("pbt_info_key", "Rank the population by this key of `info`. Default: by the return.")
    command.number("pbt_gap", "How far behind a member must be, as a share of the score. Default: 0.05.")
    flags = command.parse()
    for name in ("pbt_info_key", "pbt_gap"):
        if flags[name].present and not flags.pbt_interval:
            command.refuse(f"--{name} goes with --pbt_interval.")
    if (flags.pbt_gap or 0) < 0:
        command.refuse("--pbt_gap must not be negative.")

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.sweep.launch import SweepFlags, launch

    given = {name: flags[name].value for name in SweepFlags._fields if flags[name].value is not None}
    return launch(SweepFlags(**given), signals)


if __name__ == "__main__":
    run_command(main)
