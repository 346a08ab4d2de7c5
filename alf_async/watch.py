"""Serves a live page of a run, a collection or a player, with its buttons and its episodes, until Ctrl-C.

usage: python -m alf_async.watch --root_dir DIR [--port N] [--host ADDRESS]

Whoever has the link that it prints can control the plant.

Exit codes: 2 bad flags or folder, or the port is taken; 128+N stopped by signal N.
"""

from pathlib import Path

from alf_async.core.imports import require_extra
from alf_async.training.terminal.command_line import CommandLine, run_to_exit

_PORT = 8642


def main() -> None:
    command = CommandLine(__doc__)
    command.text("root_dir", "The folder of the run. It may be live, finished, or about to be resumed.", True)
    command.count("port", f"0 takes a free one. Default: {_PORT}.", least=0)
    command.text(
        "host", "This machine's address on the network of your phone. Default: 127.0.0.1, for itself alone."
    )
    flags = command.parse()
    require_extra("watch", "PIL", "plotly", "starlette", "uvicorn")

    from alf_async.tools.watch.server import serve

    serve(
        Path(flags.root_dir).expanduser(),
        flags.host or "127.0.0.1",
        _PORT if flags.port is None else flags.port,
    )


if __name__ == "__main__":
    run_to_exit(main)
