"""Which runs a sweep has, given --search and --seeds, and how that differs from the last time."""

import difflib
import itertools
import math
import random
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gin.config_parser import BindingStatement

from alf_async.config import gin_syntax
from alf_async.config.settings_text import SEED, differing
from alf_async.core.errors import ConfError

Setting = dict[str, str]  # each searched parameter's value, as gin text

MOST_RUNS = 10_000
_FORMS = "a list such as [0.9, 0.99], uniform(low, high), log_uniform(low, high) or integers(low, high)"
_RANGE_STEPS = 1000  # draws are rounded, to be readable, but leave at least this many values
_VALUE_LENGTH, _SETTING_LENGTH = 32, 120  # in a folder's name


class ListedValues(NamedTuple):
    values: list[str]

    def at(self, quantile: float) -> str:
        return self.values[int(quantile * len(self.values))]


class Integers(NamedTuple):
    low: int
    high: int  # included

    def at(self, quantile: float) -> str:
        return str(self.low + int(quantile * (self.high - self.low + 1)))


class Reals(NamedTuple):
    low: float
    high: float
    is_log: bool

    def at(self, quantile: float) -> str:
        if self.is_log:
            width = math.log(self.high / self.low)
            value = self.low * math.exp(quantile * width)
            step = value * min(width, 1) / _RANGE_STEPS
        else:
            value = self.low + quantile * (self.high - self.low)
            step = (self.high - self.low) / _RANGE_STEPS
        rounded = round(value, -math.floor(math.log10(step)))
        return repr(min(max(rounded, self.low), self.high))


Axis = ListedValues | Integers | Reals


def parse_axes(searches: Sequence[str]) -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    for search in searches:
        origin = f"--search {search!r}"
        name, _, values = (part.strip() for part in search.partition("="))
        if not (values and re.fullmatch(r"[\w./]+", name)):
            raise ConfError(f"{origin}: Write a parameter's name, then =, then {_FORMS}.")
        if name in axes:
            raise ConfError(f"{name} is searched twice. Put all its values in one --search.")
        call = re.fullmatch(r"(\w+)\s*\((.*)\)", values, re.DOTALL)
        axes[name] = _range(call[1], call[2], origin) if call else _choices(values, origin)
    return axes


def parse_seeds(text: str) -> list[int]:
    if text.isdecimal() and 0 < int(text) <= MOST_RUNS:
        return list(range(1, int(text) + 1))
    seeds = _gin_value(text, f"--seeds {text!r}") if text.startswith("[") else None
    if not seeds or not all(type(seed) is int and seed >= 0 for seed in seeds):
        raise ConfError(
            f"--seeds {text!r}: Give a count from 1 to {MOST_RUNS:,}, or a list of seeds such as [0, 7]."
        )
    return list(dict.fromkeys(seeds))


def grid(axes: dict[str, Axis]) -> list[Setting]:
    columns: list[Sequence[object]] = []
    size = 1
    for name, axis in axes.items():
        if isinstance(axis, Reals):
            raise ConfError(
                f"A grid cannot cover the range of {name}. List its values, or add --samples N to draw N "
                "settings at random."
            )
        size *= len(axis.values) if isinstance(axis, ListedValues) else axis.high - axis.low + 1
        columns.append(axis.values if isinstance(axis, ListedValues) else range(axis.low, axis.high + 1))
    require_few_enough(size)
    return [dict(zip(axes, map(str, values), strict=True)) for values in itertools.product(*columns)]


def draw(axes: dict[str, Axis], count: int, seed: int) -> list[Setting]:
    """Draws distinct settings. A higher count adds to them, and the order of the axes does not matter."""
    require_few_enough(count)
    # Of all the generators at hand, only random() promises the same numbers in every later version.
    streams = {name: random.Random(f"{seed} {name}") for name in axes}
    found: dict[tuple[str, ...], Setting] = {}
    for _ in range(50 * count):  # enough to meet each of `count` values, but for a chance of 1e-15
        setting = {name: axis.at(streams[name].random()) for name, axis in axes.items()}
        found[tuple(setting.values())] = setting
        if len(found) == count:
            return list(found.values())
    raise ConfError(
        f"--samples is {count}, but the search has only {len(found)} to draw from. Lower it, or search more."
    )


def require_few_enough(runs: int) -> None:
    if runs > MOST_RUNS:
        raise ConfError(
            f"That makes at least {runs:,} runs, and a sweep takes {MOST_RUNS:,}. Draw fewer with --samples."
        )


def bindings(override: str) -> Setting:
    """Returns what a --conf_param sets, spelt the one way, so that 1e-3 and 0.001 compare equal."""
    statements = gin_syntax.parse(override.strip(), lambda _: f"override {override!r}", in_shell=True)
    return {
        f"{each.scope}/{each.selector}.{each.arg_name}".strip("/."): repr(each.value)
        for each in statements
        if isinstance(each, BindingStatement)
    }


def _choices(text: str, origin: str) -> ListedValues:
    values = _gin_value(text, origin) if text.startswith("[") else None
    if not values:
        raise ConfError(f"{origin}: Give {_FORMS}. For one value in all runs, use --conf_param.")
    return ListedValues(list(dict.fromkeys(map(repr, values))))


def _range(kind: str, arguments: str, origin: str) -> Integers | Reals:
    if kind not in ("uniform", "log_uniform", "integers"):
        raise ConfError(f"{origin}: There is no range {kind}(). Give {_FORMS}.")
    bounds = _gin_value(f"[{arguments}]", origin)
    types, noun = ((int,), "whole numbers") if kind == "integers" else ((int, float), "numbers")
    if len(bounds) != 2 or not all(type(bound) in types and abs(bound) < 1e100 for bound in bounds):
        raise ConfError(f"{origin}: {kind}() takes two {noun}, the lowest and the highest.")
    low, high = bounds
    if low >= high:
        raise ConfError(f"{origin}: The first bound must be below the second.")
    if kind == "log_uniform" and low <= 0:
        raise ConfError(f"{origin}: The bounds of log_uniform() must be above 0.")
    return Integers(low, high) if kind == "integers" else Reals(float(low), float(high), kind != "uniform")


def _gin_value(text: str, origin: str) -> Any:
    statement, *others = gin_syntax.parse(f"VALUE = {text}", lambda _: origin, in_shell=True)
    if others:
        raise ConfError(f"{origin}: Give each parameter a flag of its own.")
    return statement.value


@dataclass(frozen=True)
class Trial:
    name: str  # of its folder
    number: int  # of its setting, which its other seeds share
    setting: Setting
    seed: int

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in _shortened(self.setting).items()) or "the conf"

    def overrides(self, conf_params: Sequence[str]) -> list[str]:
        own = {**self.setting, SEED: self.seed}
        return [*conf_params, *(f"{name}={value}" for name, value in own.items())]


@dataclass(frozen=True)
class SweepPlan:
    """The runs of a sweep and the flags that chose them, as sweep.json holds them."""

    conf: str
    conf_params: list[str]
    conf_lines: dict[str, list[str]]  # of the conf and all that it includes, by file name
    search: list[str]
    samples: int | None
    search_seed: int
    trials: list[Trial]

    def command(self, trial: Trial, sweep_dir: Path, module: str = "alf_async.train") -> list[str]:
        flags = ["--conf", self.conf, "--root_dir", str(sweep_dir / trial.name)]
        for override in trial.overrides(self.conf_params):
            flags += ["--conf_param", override]
        return [sys.executable, "-m", module, *flags]

    def conf_changes(self, before: "SweepPlan") -> list[str]:
        """Returns lines that start with - for what was, and with + for what is."""
        files = self.conf_lines.keys() & before.conf_lines.keys()
        old, new = before._conf_parts(files), self._conf_parts(files)
        return [line for name in differing(old, new) for line in _changes(name, old[name], new[name])]

    def search_changes(self, before: "SweepPlan") -> list[str]:
        return _changes("", before._search_flags(), self._search_flags())

    def _conf_parts(self, files: Iterable[str]) -> dict[str, list[str]]:
        """A file counts line by line, since its imports and its code also decide what a run does."""
        values = {name: value for each in self.conf_params for name, value in bindings(each).items()}
        return {
            "--conf": [Path(self.conf).stem],
            "--conf_param": sorted(f"{name}={value}" for name, value in values.items()),
            **{f"{name}:": self.conf_lines[name] for name in files},
        }

    def _search_flags(self) -> list[str]:
        return [
            *(f"--search {search}" for search in sorted(self.search)),
            *([f"--samples {self.samples} --search_seed {self.search_seed}"] if self.samples else []),
            f"--seeds {sorted({trial.seed for trial in self.trials})}",
        ]


def make_trials(settings: Sequence[Setting], seeds: Sequence[int], earlier: Sequence[Trial]) -> list[Trial]:
    """They go seed by seed, so a sweep cut short has tried every setting. Earlier ones keep their names."""
    require_few_enough(len(settings) * len(seeds))
    kept = {(_key(trial.setting), trial.seed): trial for trial in earlier}
    numbers = {_key(trial.setting): trial.number for trial in earlier}
    new = [key for key in map(_key, settings) if key not in numbers]
    numbers |= {key: number for number, key in enumerate(new, max(numbers.values(), default=0) + 1)}

    def new_trial(setting: Setting, seed: int) -> Trial:
        number = numbers[_key(setting)]
        return Trial(_folder_name(number, setting, seed), number, setting, seed)

    return [kept.get((_key(each), seed)) or new_trial(each, seed) for seed in seeds for each in settings]


def lines_by_name(texts: Mapping[str, str]) -> dict[str, list[str]]:
    """Keeps what counts of these files, which is not their folders, blank lines or lines of comment."""
    lines: dict[str, list[str]] = {}
    for path, text in sorted(texts.items()):
        code = (line.rstrip() for line in text.split("\n") if line.strip()[:1] not in ("", "#"))
        lines.setdefault(Path(path).name, []).extend(code)
    return lines


def _key(setting: Setting) -> frozenset[tuple[str, str]]:
    return frozenset(setting.items())


def _shortened(setting: Setting) -> Setting:
    """Drops the configurable's name where the parameter's own says enough."""
    short = {name: name.rpartition(".")[2] for name in setting}
    uses = Counter(short.values())
    return {short[name] if uses[short[name]] == 1 else name: value for name, value in setting.items()}


def _folder_name(number: int, setting: Setting, seed: int) -> str:
    """The number keeps apart settings that read the same once they are made safe and short."""
    pairs = (f"{_safe(name)}={_safe(value)[:_VALUE_LENGTH]}" for name, value in _shortened(setting).items())
    return "-".join(filter(None, [f"{number:03}", "-".join(pairs)[:_SETTING_LENGTH], f"seed={seed}"]))


def _safe(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9_.+-]+", text)) or "empty"


def _changes(prefix: str, before: Iterable[str], now: Iterable[str]) -> list[str]:
    _, _, *lines = [*difflib.unified_diff([*before], [*now], n=0)] or ["", ""]  # two lines name the files
    return [" ".join(filter(None, [line[0], prefix, line[1:]])) for line in lines if line[0] in "+-"]
