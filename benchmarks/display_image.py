"""Trains sac_pendulum in a pseudo-terminal, and draws what that shows late in the run as an SVG image.

`python benchmarks/display_image.py` rewrites the README's image in about a minute.
"""

import argparse
import contextlib
import io
import os
import pty
import re
import shlex
import signal
import sys
import tempfile
import termios
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROWS, COLUMNS = 24, 100
MOMENT = 0.8  # of the way through the run's steps
REDRAW = "\r\x1b[2K"  # rich begins each one by erasing its last line
# rich's own template loads a font from the web.
TEMPLATE = """<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">
<style>
text {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""


def record(arguments: list[str]) -> str:
    """What training writes to its terminal up to the moment. In an empty folder, it names no other."""
    with tempfile.TemporaryDirectory() as folder:
        pid, terminal = pty.fork()
        if not pid:
            os.chdir(folder)
            termios.tcsetwinsize(0, (ROWS, COLUMNS))
            kept = {name: os.environ[name] for name in os.environ.keys() - {"NO_COLOR", "COLUMNS", "LINES"}}
            settings = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "PYTHONUTF8": "1"}
            os.execve(sys.executable, [sys.executable, *arguments], kept | settings)
        output, recording = b"", ""
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while chunk := os.read(terminal, 65536):
                output += chunk
                whole_redraws = output.decode(errors="replace").rpartition(REDRAW)[0]
                if not recording and progress(whole_redraws.rpartition(REDRAW)[2]) >= MOMENT:
                    recording = whole_redraws
                    os.kill(pid, signal.SIGINT)
        os.waitpid(pid, 0)
    if not recording:
        sys.exit(
            f"{screen(output.decode()).plain}\n\nThe run ended before it showed {MOMENT:.0%} of its steps."
        )
    return recording


def progress(redraw: str) -> float:
    found = re.search(
        r"steps +(\d+) of (\d+)", Text.from_ansi(redraw.replace("\r", "")).plain.replace(",", "")
    )
    return int(found[1]) / int(found[2]) if found else 0.0


def screen(output: str) -> Text:
    """What a terminal shows after that. The display only ever erases whole lines, from the bottom up."""
    lines = [""]
    for piece in re.split(r"(\n|\x1b\[2K|\x1b\[1A)", re.sub(r"\r|\x1b\[\?25[hl]", "", output)):
        if piece == "\n":
            lines.append("")
        elif piece == "\x1b[2K":
            lines[-1] = ""
        elif piece == "\x1b[1A":
            lines.pop()
        else:
            lines[-1] += piece
    return Text.from_ansi("\n".join(lines).rstrip("\n"))


def draw(text: Text) -> str:
    width = min(max(line.cell_len for line in text.split()) + 1, COLUMNS)
    console = Console(record=True, file=io.StringIO(), width=width, color_system="truecolor")
    console.print(text)
    return console.export_svg(title="", code_format=TEMPLATE, unique_id="t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/images/progress.svg"))
    parser.add_argument("--conf_param", action="append", default=[], help="an override; may be repeated")
    flags = parser.parse_args()
    arguments = ["-m", "alf_async.train", "--conf", "sac_pendulum"]
    arguments += [word for override in flags.conf_param for word in ("--conf_param", override)]

    shown = screen(record(arguments))
    image = draw(Text.assemble(("$ ", "green"), f"python {shlex.join(arguments)}\n", shown))
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    flags.output.write_text(image, encoding="utf-8")
    print(f"{shown.plain}\n\nWrote {flags.output}, {flags.output.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
