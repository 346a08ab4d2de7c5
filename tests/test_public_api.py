"""The public API is what the docs list, and public_api.txt pins it.

A release may add lines to that file, and never drop or change one. Run this file to print today's.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from inspect import Parameter

import gymnasium as gym
from folders import ROOT
from internal.config import EnvironmentConfig, TrainerConfig
from internal.unroll import Internal, UnrollOptions
from torch import nn

import alf_async

DOCS = "\n".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
COMMANDS = (
    "train",
    "check",
    "collect",
    "control",
    "play",
    "match",
    "export",
    "pretrain",
    "report",
    "sweep",
    "watch",
    "learn_reward",
)
MODULES = (
    *("", ".algorithms", ".networks", ".transformers", ".config", ".config.wrappers"),
    *(".envs.wall_clock", ".envs.delay", ".integrations.sb3", ".integrations.lerobot", ".integrations.ros2"),
)
INTERNAL_OPTIONS = {field.name for field in dataclasses.fields(Internal)}
# Beside a constructor, and the fields of a record.
MEMBERS = {
    "AsyncUnroller": "from_conf update_parameter gather_transitions gather_unroll_results get_queue_size "
    "stats pause resume finished stop close",
    "UnrollResults": "columns",
    "Observer": "on_start on_rows on_update on_iteration on_status on_end",
    "StepType": "FIRST MID LAST",
    "Policy": "rollout_step predict_step initial_state recorded_state traceable",
    "OffPolicyAlgorithm": "make_optimizers optimizers follow_schedule trainer_defaults update gamma "
    "compiled_methods imitation_loss update_critics is_trained td_error",
    "OnPolicyAlgorithm": "make_optimizers optimizers follow_schedule trainer_defaults learn",
    "DataTransformer": "transform_observation transform_reward update_statistics history num_actions "
    "traceable",
}
# Those that only an instance has.
ATTRIBUTES = {
    "AsyncUnroller": "observation_space action_space num_envs policies backend fallback_reason",
    "Policy": "iteration env_steps",
}
WITHOUT_ARGUMENTS = {"UnrollResults", "StepType", "OffPolicyAlgorithm", "OnPolicyAlgorithm"}
NAMELESS = {Parameter.POSITIONAL_ONLY: "/", Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def shown(default):
    return getattr(default, "__name__", None) or repr(default)


def arguments(name, function):
    """A line for each, so that a new one is a new line."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"#{position} " if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        word = NAMELESS.get(parameter.kind, parameter.name)
        default = "" if parameter.default is parameter.empty else f" = {shown(parameter.default)}"
        if parameter.name not in ("self", "clock"):  # only tests give a clock
            yield f"{name}({place}{word}{default})"


def python_names():
    for suffix in MODULES:
        module = importlib.import_module(f"alf_async{suffix}")
        for name in module.__all__:
            thing, path = getattr(module, name), f"alf_async{suffix}.{name}"
            if suffix and thing is getattr(alf_async, name, None):
                continue  # the docs give only its shorter name
            yield path
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            if not (is_error or name in WITHOUT_ARGUMENTS or inspect.ismodule(thing)):
                yield from arguments(path, thing)
            for member in MEMBERS.get(name, "").split():
                value = getattr(thing, member)
                yield f"{path}.{member}"
                if inspect.isfunction(value) or inspect.ismethod(value):
                    yield from arguments(f"{path}.{member}", value)


def attributes():
    with alf_async.AsyncUnroller(lambda: gym.make("Pendulum-v1"), lambda: nn.Linear(3, 1)) as unroller:
        for thing in (unroller, alf_async.Policy()):
            name = type(thing).__name__
            yield from (
                f"alf_async.{name}.{each}" for each in ATTRIBUTES[name].split() if hasattr(thing, each)
            )


def settings():
    kinds = {"option": UnrollOptions, "TrainerConfig": TrainerConfig, "create_environment": EnvironmentConfig}
    for name, kind in kinds.items():
        for field in dataclasses.fields(kind):
            default = field.default_factory() if field.default is dataclasses.MISSING else field.default
            if not (kind is UnrollOptions and field.name in INTERNAL_OPTIONS):
                yield f"{name}.{field.name} = {shown(default)}"


def flags():
    for command in COMMANDS:
        text = subprocess.check_output([sys.executable, "-m", f"alf_async.{command}", "--help"], text=True)
        yield from (f"{command} {flag}" for flag in re.findall(r"^  (--\w+)", text, re.MULTILINE))


def public_api():
    confs = [f"conf {path.stem}" for path in sorted((ROOT / "conf").iterdir()) if path.is_file()]
    return [*python_names(), *attributes(), *settings(), *flags(), *confs]


def test_it_is_as_pinned():
    pinned, today = (ROOT / "tests/public_api.txt").read_text().splitlines(), public_api()
    assert [line for line in pinned if line not in today] == [], "Programs that use these would break."
    assert [line for line in today if line not in pinned] == [], "If these are to stay for good, pin them."


def test_help_that_nobody_reads_gives_no_traceback():
    command = [sys.executable, "-m", "alf_async.report", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_docs_name_all_that_is_pinned():
    pinned = (ROOT / "tests/public_api.txt").read_text().splitlines()
    names = {re.findall(r"[A-Za-z]\w*", line.split(" = ")[0])[-1] for line in pinned}
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", DOCS)) == []


def test_the_docs_examples_and_confs_import_only_what_is_pinned():
    pinned = (ROOT / "tests/public_api.txt").read_text().splitlines()
    files = [ROOT / "README.md", *ROOT.glob("examples/*.py"), *ROOT.glob("conf/*.py")]
    files += [page for page in ROOT.glob("docs/**/*.md") if page.name != "architecture.md"]  # of the insides
    text = "\n".join(path.read_text() for path in files)
    imports = re.findall(r"^from (alf_async[\w.]*) import ([\w, ]+)", text, re.MULTILINE)
    used = {f"{module}.{name}" for module, names in imports for name in re.findall(r"\w+", names)}
    used |= {f"alf_async.{name}" for name in re.findall(r"\balf\.(\w+)\(", text)}
    assert used and sorted(used - {*pinned}) == []


if __name__ == "__main__":
    print(*public_api(), sep="\n")
