"""Writes the files of a report: the page, and the learning curves as a PNG and as CSV."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.runs.files import require_writable, write_atomically, writing
from alf_async.tools.report.comparison import as_csv, comparison, group_runs
from alf_async.tools.report.drawing import as_png, counted, house_style
from alf_async.tools.report.page import render_page
from alf_async.tools.report.run import load_runs
from alf_async.tools.report.verdict import judge


def write_report(folders: Sequence[Path], outputs: Mapping[str, Path]) -> str:
    """Reports on the runs in `folders`, and returns what to tell the user.

    `outputs` has a path for each of html, png and csv that is wanted.
    """
    for kind, path in outputs.items():
        _check_output(kind, path)
    runs = load_runs(folders)
    groups = group_runs(runs)
    makers = {
        "html": lambda: render_page(runs, groups).strip().encode(errors="backslashreplace"),
        "png": lambda: as_png(comparison(groups)),
        "csv": lambda: as_csv(groups).encode(),
    }
    for kind, path in outputs.items():
        with house_style():
            data = makers[kind]()
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data, durable=False)
    several = f"{counted(len(runs), 'run')} in {counted(len(groups), 'group')}."
    headline = judge(runs[0]).headline if len(runs) == 1 else several
    return f"{headline}\nWrote {', '.join(map(str, outputs.values()))}."


def _check_output(kind: str, path: Path) -> None:
    """Refuses a path that is not writable or has the wrong suffix, which could be a run's own file."""
    if path.suffix.lower() != f".{kind}":
        raise ConfError(f"{path} cannot be the {kind.upper()} file. Name a file that ends in .{kind}.")
    require_writable(path)
