"""Parses the commands' flags with absl, and exits with code 2 for bad ones."""

import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.folders import StartFolder, from_start


def run_to_exit(main: Callable[[], None]) -> NoReturn:
    """Runs a command that drives no plant. A signal unwinds it, so that no part of a file is left."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except AlfError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfError) else 1)
    sys.exit(0)


class CommandLine:
    """Has a registry of its own, so that its flags cannot clash with those of a conf's imports."""

    def __init__(self, usage: str, takes_arguments: bool = False) -> None:
        self._usage, self._takes_arguments = usage, takes_arguments
        self.arguments: list[str] = []  # `parse` fills this with all that is no flag.
        self._values = flags.FlagValues()
        self._required: list[str] = []

    def text(self, name: str, help: str, required: bool = False) -> None:
        flags.DEFINE_string(name, None, help, flag_values=self._values)
        self._required += [name] * required

    def switch(self, name: str, help: str) -> None:
        flags.DEFINE_boolean(name, False, help, flag_values=self._values)

    def texts(self, name: str, help: str) -> None:
        flags.DEFINE_multi_string(name, [], help, flag_values=self._values)
        self._values[name].help = f"{help} May be repeated."  # absl would add a line of its own.

    def count(self, name: str, help: str, least: int = 1) -> None:
        flags.DEFINE_integer(name, None, help, lower_bound=least, flag_values=self._values)

    def number(self, name: str, help: str) -> None:
        flags.DEFINE_float(name, None, help, flag_values=self._values)
        message = "It must be a finite number."
        flags.register_validator(name, lambda value: math.isfinite(value or 0), message, self._values)

    def duration(self, name: str, default: float, help: str) -> None:
        flags.DEFINE_float(name, default, f"{help} Default: {default:g}.", flag_values=self._values)
        message = "It must be a positive number of seconds."
        flags.register_validator(name, lambda value: 0 < value < math.inf, message, self._values)

    def add_conf_flags(self) -> None:
        self.text("conf", "A .gin or .py conf, or the name of a shipped one, such as sac_pendulum.", True)
        self.texts("conf_param", "An override in gin's syntax, such as 'TrainerConfig.random_seed=3'.")
        for alias, name in [("gin_file", "conf"), ("gin_param", "conf_param")]:
            flags.DEFINE_alias(alias, name, flag_values=self._values)

    def add_play_flags(self) -> None:
        self.text("rate", "Steps per second; 0 runs free. Default: the trained rate.")
        self.switch("sample", "Explore as in training. Default: act greedily.")
        self.switch("window", "Show the env in a window. Closing it stops the play.")
        self.text("record_file", "Write all episodes to this .mp4 or .gif file, in place of any such file.")
        self.text(
            "record_dir", "Write a folder for each episode in here, with its video, actions and return."
        )
        self.texts("conf_param", "An override of the run's conf, such as 'TrainerConfig.random_seed=3'.")

    def play_wishes(self) -> dict[str, Any]:
        """Gives the fields of a PlayRequest, once the flags are parsed."""
        given = self._values
        try:
            rate = None if given.rate is None else float(given.rate)
        except ValueError:
            rate = math.nan
        if rate is not None and not 0 <= rate < math.inf:
            self.refuse(f"--rate is {given.rate!r}. Give the steps per second, such as 20, or 0 to run free.")
        if given.record_file is not None and Path(given.record_file).suffix.lower() not in (".mp4", ".gif"):
            self.refuse(f"--record_file is {given.record_file!r}. Its name must end in .mp4 or .gif.")
        paths = {
            name: from_start(path) for name in ("record_file", "record_dir") if (path := given[name].value)
        }
        return {"rate": rate, "sample": given.sample, "window": given.window, **paths}

    def parse(self) -> Any:
        if {"-h", "--help"} & set(sys.argv[1:]):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `--help | head` then ends without a traceback.
            print(self._usage)
            width = max(map(len, self._values))
            for name in self._values:
                print(f"  --{name:<{width}}  {self._values[name].help}")
            sys.exit(0)
        try:
            _, *self.arguments = self._values(sys.argv)
        except flags.Error as error:
            self.refuse(str(error))
        if self.arguments and not self._takes_arguments:
            stray = self.arguments[0]
            self.refuse(
                f"{stray!r} is not a flag. Quote a value that has spaces, and put its flag before it."
            )
        for name in self._required:
            if not self._values[name].value:
                self.refuse(f"--{name} is required. {self._values[name].help}")
        # An env or a module that reads the command line finds it empty, so its own defaults hold.
        del sys.argv[1:]
        flags.FLAGS.mark_as_parsed()
        StartFolder.path = os.getcwd()
        return self._values

    def refuse(self, message: str) -> NoReturn:
        print(message, "--help lists the flags.", sep="\n", file=sys.stderr)
        sys.exit(2)
