"""Records the conf's base_policy, or a person's takeovers. It MOVES the env, and learns nothing.

usage: python -m alf_async.collect --conf FILE_OR_NAME --root_dir DIR [--num_episodes N]
           [--only_successful [--success_key KEY]] [--min_return R] [--conf_param 'X.y=1' ...]

Exit codes: 0 done; 1 the run failed; 2 bad flags, conf or root_dir; 128+N stopped by signal N.
"""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.add_conf_flags()
    command.text("root_dir", "The folder for the steps. One that holds a collection is added to.", True)
    command.count("num_episodes", "Stop when the folder has this many. Default: at the conf's num_env_steps.")
    command.switch(
        "only_successful", "Keep only the episodes whose mark, or else last `info`, says that they succeeded."
    )
    command.text("success_key", "The entry of `info` that says so. Default: is_success.")
    command.number("min_return", "Keep only the episodes with at least this return.")
    flags = command.parse()
    if flags.success_key and not flags.only_successful:
        command.refuse("--success_key goes with --only_successful.")

    with without_collecting():  # The flags come first, since this waits for torch.
        from alf_async.tools.collect import Collector, collect

    key = (flags.success_key or "is_success") if flags.only_successful else None
    collector = Collector(flags.num_episodes, key, flags.min_return)
    return collect(flags.conf, flags.conf_param, flags.root_dir, collector, signals)


if __name__ == "__main__":
    run_command(main)
