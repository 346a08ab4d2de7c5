"""The raw results: FOLDER/TARGET/CASE.CONTENDER.REPEAT.json, each with its figures or its failure."""

import json
from pathlib import Path
from typing import Any

from compare.figures import Spread

FORMAT = 1


class Results:
    """Those of one target."""

    def __init__(self, output: Path, target: str) -> None:
        self.output, self.folder = output, output / target

    def path(self, case: str, contender: str, repeat: int) -> Path:
        return self.folder / f"{case}.{contender}.{repeat}.json"

    def save(self, case: str, contender: str, repeat: int, **record: Any) -> None:
        path = self.path(case, contender, repeat)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False) + "\n")
        draft.replace(path)

    def forget(self, case: str, contender: str) -> None:
        for path in self.folder.glob(f"{case}.{contender}.*.json"):
            path.unlink()

    def records(self, case: str = "*", contender: str = "*") -> list[dict[str, Any]]:
        return [_read(path) for path in sorted(self.folder.glob(f"{case}.{contender}.*.json"))]

    def spread(self, case: str, contender: str, figure: str) -> Spread:
        runs = [record.get("figures", {}) for record in self.records(case, contender)]
        return Spread.of([figures[figure] for figures in runs if figure in figures])

    def median(self, case: str, contender: str, figure: str) -> float:
        return self.spread(case, contender, figure).median

    def failures(self, case: str, contender: str) -> list[str]:
        return [record["failure"] for record in self.records(case, contender) if "failure" in record]


class UnreadableResult(Exception):
    pass


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text())
        is_newer = record["format"] > FORMAT
    except (ValueError, LookupError, TypeError):
        raise UnreadableResult(f"{path} is not a result of this command. Delete it.") from None
    if is_newer:
        raise UnreadableResult(f"{path} is from a newer version of this command. Choose another --output.")
    return record
