"""Writes a run's experience as a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets.

usage: python -m alf_async.export --root_dir DIR --dataset_id ID [--best N] [--last N]

Exit codes: 0 done; 1 it could not be written; 2 bad flags, run or id; 128+N stopped by signal N.
"""

import signal
import sys
from pathlib import Path

from alf_async.command_line import CommandLine
from alf_async.core.errors import AlfError, ConfError


def main() -> int:
    command = CommandLine(__doc__)
    command.text("root_dir", "The run's folder. The run may still be going on.", required=True)
    command.text("dataset_id", "The new dataset's id, such as pendulum/good-v0.", required=True)
    command.count("best", "Keep only this many whole episodes, those with the highest returns.")
    command.count("last", "Keep only this many whole episodes, the newest. --best then picks among them.")
    flags = command.parse()

    from alf_async.storage.minari_export import export_run

    try:
        export = export_run(Path(flags.root_dir).expanduser(), flags.dataset_id, flags.best, flags.last)
    except AlfError as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, ConfError) else 1
    print(
        f"Wrote {export.episodes:,} episodes ({export.cut_episodes:,} cut short) with {export.steps:,} steps "
        f"and a mean return of {export.mean_return:,.1f} to {export.folder}.\n"
        f"To learn from them: --conf_param \"TrainerConfig.prior_data='{flags.dataset_id}'\""
    )
    return 0


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))  # unwinds, so no part is left
    raise SystemExit(main())
