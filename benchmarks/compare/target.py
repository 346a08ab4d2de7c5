"""What a target is made of: trials to run, checks to judge by, and tables."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from compare.contenders import NAMES, OURS
from compare.figures import Figures, number
from compare.results import Results
from compare.stage import Stage

_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


class Trial(NamedTuple):
    """One start of one contender. `measure(stage, contender, cases)` yields each case's figures."""

    contender: str
    cases: Sequence[str]
    measure: Callable[[Stage, str, Sequence[str]], Iterator[Figures]]


class Check(NamedTuple):
    """A figure of ours against its limit. Either is NaN if the runs for it are missing."""

    what: str
    measured: float
    relation: Literal["at most", "at least", "under"]
    limit: float

    @property
    def verdict(self) -> str:
        if math.isnan(self.measured) or math.isnan(self.limit):
            return "not measured"
        return "holds" if _RELATIONS[self.relation](self.measured, self.limit) else "missed"

    def cells(self) -> list[str]:
        needed = "" if math.isnan(self.limit) else f"{self.relation} {number(self.limit)}"
        return [self.what, number(self.measured), needed, self.verdict]


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    trials: Sequence[Trial]
    checks: Callable[[Results], list[Check]]
    tables: Callable[[Results], list[str]]
    plot: Callable[[Results, Path], None] | None = None

    def verdict(self, results: Results) -> str:
        """A failed run of ours misses the target, whatever the other runs gave."""
        verdicts = {check.verdict for check in self.checks(results)}
        if "missed" in verdicts or results.failures("*", OURS):
            return "missed"
        return "holds" if verdicts == {"holds"} else "not measured"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def figures_table(
    results: Results, trials: Sequence[Trial], cases: Mapping[str, str], columns: Mapping[str, str]
) -> str:
    """A row for each case and contender. `cases` and `columns` give the labels of cases and of figures."""
    rows = []
    for case, label in cases.items():
        contenders = [trial.contender for trial in trials if case in trial.cases]
        for contender in sorted(contenders, key=list(NAMES).index):
            runs, failures = len(results.records(case, contender)), results.failures(case, contender)
            status = (
                f"{runs - len(failures)}; {len(failures)} failed: {failures[0]}" if failures else f"{runs}"
            )
            cells = [str(results.spread(case, contender, figure)) for figure in columns]
            rows.append([label, NAMES[contender], *cells, status])
            label = ""
    return markdown_table(["", "", *columns.values(), "Runs"], rows)


def ratio_check(results: Results, what: str, case: str, peer: str, figure: str, at_least: float) -> Check:
    ratio = results.median(case, OURS, figure) / results.median(case, peer, figure)
    return Check(what, ratio, "at least", at_least)
