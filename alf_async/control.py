"""Controls a run, a player or a sweep from another terminal. It returns once that has done what was asked.

usage: python -m alf_async.control --root_dir DIR status|pause|resume|checkpoint|stop
       python -m alf_async.control --root_dir DIR rollback --to FILE|best|AGE
       python -m alf_async.control --root_dir DIR success|failure|unmark

Exit codes: 0 done, or the status is shown; 1 the run did not do it, or did not end in order; 2 bad flags or
folder.
"""

from pathlib import Path

from alf_async.runs.requests import WORDS
from alf_async.tools.control import STATUS_SECONDS, ask
from alf_async.training.terminal.command_line import CommandLine, run_to_exit


def main() -> None:
    command = CommandLine(__doc__, takes_arguments=True)
    command.text(
        "root_dir", "The folder of the run or sweep. You must be allowed to write to it.", required=True
    )
    command.duration("timeout", 120, f"Seconds to wait for the run; at most {STATUS_SECONDS} for status.")
    command.text(
        "to", "For rollback: a checkpoint's file or env step, best, or an age such as 90s, 5m or 1h."
    )
    command.count(
        "env", "For success and failure: which of several envs, counted from 0. Default: 0.", least=0
    )
    flags = command.parse()
    if len(command.arguments) != 1 or command.arguments[0] not in WORDS:
        command.refuse(f"Give one of: {', '.join(WORDS)}.")
    if (command.arguments[0] == "rollback") != bool(flags.to):
        command.refuse("rollback and --to go together, as in: rollback --to 5m")
    if flags.env is not None and command.arguments[0] not in ("success", "failure"):
        command.refuse("--env goes with success or failure.")
    root_dir = Path(flags.root_dir).expanduser()
    print(ask(root_dir, command.arguments[0], flags.timeout, flags.to, {"source": flags.env or 0}))


if __name__ == "__main__":
    run_to_exit(main)
