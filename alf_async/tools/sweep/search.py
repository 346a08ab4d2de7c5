"""From the texts of --search and --seeds to the settings and seeds to try."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gin.config_parser import BindingStatement

from alf_async.config import gin_syntax
from alf_async.core.errors import ConfError

Setting = dict[str, str]  # each searched parameter's value, as gin text

MOST_RUNS = 10_000
_FORMS = "a list such as [0.9, 0.99], uniform(low, high), log_uniform(low, high) or integers(low, high)"
_RANGE_STEPS = 1000  # draws are rounded, to be readable, but leave at least this many values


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
