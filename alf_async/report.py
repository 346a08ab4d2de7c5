"""Writes one self-contained page about runs: whether the clock held, what was learned, and the conf.

usage: python -m alf_async.report DIR... [--out report.html] [--png curves.png] [--csv curves.csv]

A DIR is a run, which may still be going on, or a folder of runs, such as a sweep.

Exit codes: 0 done; 1 a file could not be written; 2 bad flags or folder; 128+N stopped by signal N.
"""

from pathlib import Path

from alf_async.core.imports import require_extra
from alf_async.training.terminal.command_line import CommandLine, run_to_exit


def main() -> None:
    command = CommandLine(__doc__, takes_arguments=True)
    command.texts("root_dir", "The same as DIR.")
    command.text("out", "The page, an .html file. Default: report.html.")
    command.text("png", "Also draw the learning curves in this .png file.")
    command.text("csv", "Also write the learning curves to this .csv file.")
    flags = command.parse()
    named = [*command.arguments, *flags.root_dir]
    if not named or not all(named):
        command.refuse("Name a run's folder, or a folder of runs.")
    require_extra("viz", "matplotlib", "jinja2")

    from alf_async.tools.report.outputs import write_report

    folders = [Path(argument).expanduser() for argument in named]
    names = {"html": flags.out or "report.html", "png": flags.png, "csv": flags.csv}
    print(write_report(folders, {kind: Path(name).expanduser() for kind, name in names.items() if name}))


if __name__ == "__main__":
    run_to_exit(main)
