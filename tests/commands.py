"""Starts real commands and scripts on a Plant, and calls the commands that drive none."""

import contextlib
import importlib
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import warm
from fakes import PlantLog, is_running, wait_until
from folders import TESTS, python_path
from internal.core import StartFolder
from run_files import summary_of

SETTINGS = {
    "async_unroll": True,
    "unroll_step_interval": 0.005,
    "initial_collect_steps": 10,
    "mini_batch_size": 4,
    "random_seed": 1,
}


def call(name, *words, **flags):
    """Runs `export`, `report` or `control` in this process, and returns what it prints.

    What the command would exit on is raised. A flag of None is left out.
    """
    with command_line(name, *words, **flags) as main, contextlib.redirect_stdout(io.StringIO()) as printed:
        main()
    return printed.getvalue()


@contextlib.contextmanager
def command_line(name, *words, **flags):
    """Gives the command's `main`, which finds these arguments. A list repeats its flag."""
    lists = {flag: value if isinstance(value, list) else [value] for flag, value in flags.items()}
    spelt = [f"--{flag}={each}" for flag, values in lists.items() for each in values if each is not None]
    with (
        mock.patch("sys.argv", [name, *map(str, words), *spelt]),
        mock.patch.object(StartFolder, "path", None),
    ):
        yield importlib.import_module(f"alf_async.{name}").main


def export_policy(root_dir, path, **flags):
    """The run's own conf is trusted, since the tests write it."""
    return call("export", root_dir=root_dir, policy_file=path, trust=root_dir, **flags)


def export_dataset(root_dir, **flags):
    """Returns the dataset's folder."""
    return Path(re.search(r" to (.*)\.$", call("export", root_dir=root_dir, **flags), re.MULTILINE)[1])


def report_page(root_dir, folder):
    call("report", root_dir, out=(path := folder / "report.html"))
    return path.read_text()


class Run:
    def __init__(self, command, log, output, root_dir, terminal=None):
        """With a `terminal` it reads from that, and otherwise it reads nothing."""
        self.log, self.root_dir, self._output = log, root_dir, output
        environment = {**os.environ, "PYTHONPATH": python_path(TESTS)}
        with output.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                stdin=terminal or subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=output.parent,
                env=environment,
                start_new_session=True,
                preexec_fn=terminal and warm.take_terminal,
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def summary(self):
        return summary_of(self.root_dir)

    @property
    def steps(self):
        return len(self.log.times())

    def wait_for(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            assert condition() or not ended, f"it ended before {what}:\n{self.output}"
            return condition()

        wait_until(holds, what)
        return self

    def wait_for_steps(self, count):
        return self.wait_for(lambda: self.steps >= count, f"{count} steps")

    def signal(self, number):
        """To the whole process group, as a terminal does."""
        os.killpg(self.process.pid, number)
        return self

    def finish(self, code=0):
        assert self.process.wait(120) == code, self.output
        return self

    def kill(self):
        for pid in [-self.process.pid, *filter(is_running, self.log.pids())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Runs:
    """Runs that share one root_dir, each with a log of its own."""

    def __init__(self, folder):
        self.folder, self.root_dir, self._runs = folder, folder / "root", []

    def _next(self):
        name = self.folder / f"run{len(self._runs)}"
        return name, PlantLog(name.with_suffix(".log"))

    def start(self, command, terminal=None):
        name, log = self._next()
        self._runs.append(Run(command, log, name.with_suffix(".out"), self.root_dir, terminal))
        return self._runs[-1]

    def train(self, *lines, env=None, prefix=(), relative=False, terminal=None, **settings):
        name, log = self._next()
        conf = [
            "import fake_policies",
            "create_environment.env_name = 'fakes:Plant-v0'",
            f"create_environment.env_kwargs = { {'log': log.path, 'episode': 50, **(env or {})} }",
            "TrainerConfig.algorithm_ctor = @CountingAlgorithm",
            *(f"TrainerConfig.{key} = {value!r}" for key, value in (SETTINGS | settings).items()),
            *lines,
        ]
        name.with_suffix(".gin").write_text("\n".join(conf))
        root_dir = self.root_dir.name if relative else self.root_dir
        return self.command(f"--conf={name}.gin", f"--root_dir={root_dir}", prefix=prefix, terminal=terminal)

    def command(self, *flags, prefix=(), terminal=None):
        return self.start([*prefix, sys.executable, "-m", "alf_async.train", *flags], terminal)

    def script(self, text):
        """The script finds the path for its Plant's log in LOG."""
        name, log = self._next()
        name.with_suffix(".py").write_text(f"LOG = {log.path!r}\n{text}")
        return self.start([sys.executable, f"{name}.py"])

    def kill_all(self):
        for run in self._runs:
            if run.process.poll() is None or any(map(is_running, run.log.pids())):
                run.kill()
