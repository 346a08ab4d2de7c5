"""Which runs a sweep has, what they are called, and how that differs from the last time."""

import difflib
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from alf_async.config.settings_text import SEED, differing
from alf_async.tools.sweep.search import Setting, bindings, require_few_enough

_VALUE_LENGTH, _SETTING_LENGTH = 32, 120  # in a folder's name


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
