"""Trains a member of a population for one interval. Its schedules still follow the whole run's length."""

from alf_async.core.imports import without_collecting
from alf_async.training.terminal.process import run_command
from alf_async.training.terminal.signals import Signals


def main(signals: Signals) -> int:
    from alf_async.training.terminal.command_line import CommandLine

    command = CommandLine(__doc__)
    command.add_conf_flags()
    command.text("root_dir", "The member's folder.", required=True)
    command.count("steps_to_spare", "It ends this many steps before num_env_steps.", least=0)
    flags = command.parse()

    with without_collecting():  # after the flags, since it waits for torch
        from alf_async.training.launch import launch
        from alf_async.training.observer import Observer
        from alf_async.unroll.spec import UnrollSpec

    class EarlyEnd(Observer):
        def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
            left = (spec.options.max_env_steps or 0) - flags.steps_to_spare
            return spec.with_options(max_env_steps=max(left, 0))

    return launch(flags.conf, flags.conf_param, flags.root_dir, signals, [EarlyEnd()])


if __name__ == "__main__":
    run_command(main)
