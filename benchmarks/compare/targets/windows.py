"""The kind of trial that most targets use: start a contender on one env, let it warm up, and watch it."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from compare.contenders import OURS, empty_loop, ours, peer_command
from compare.figures import Figures, steadiness
from compare.stage import Stage, TrialFailed
from compare.stamps import shared_interval
from compare.target import Trial


@dataclass(frozen=True)
class Window:
    label: str
    env: str
    rate: float  # in Hz; 0 runs free
    seconds: float
    contenders: Sequence[str]
    learns: bool = True
    our_conf: Path = ours.SAC
    our_settings: Mapping[str, Any] = field(default_factory=dict)
    updates: Literal["eager", "compiled", "compiling"] = "eager"  # ours, during the window
    peer_flags: Sequence[str] = ()

    @property
    def interval(self) -> float:
        return 1 / self.rate if self.rate else 0.0


def labels(windows: Mapping[str, Window]) -> dict[str, str]:
    return {case: window.label for case, window in windows.items()}


def trials_for(windows: Mapping[str, Window]) -> list[Trial]:
    """A peer's clock is in the env, so one start serves it for all rates. All others start for each."""
    trials: dict[tuple[str, ...], Trial] = {}
    for case, window in windows.items():
        for contender in window.contenders:
            measure = _MEASURES.get(contender, _measure_peer)
            key = (
                (contender, window.env, *window.peer_flags) if measure is _measure_peer else (contender, case)
            )
            trials.setdefault(key, Trial(contender, [], partial(measure, windows))).cases.append(case)
    return list(trials.values())


def _measure_ours(
    windows: Mapping[str, Window], stage: Stage, _: str, cases: Sequence[str]
) -> Iterator[Figures]:
    [window] = (windows[case] for case in cases)
    settings = {"unroll_step_interval": window.interval, **window.our_settings}
    settings |= {"compile_updates": window.updates != "eager"} | ({} if window.learns else ours.NO_LEARNER)
    if window.updates == "compiling":  # It then compiles from its first step on.
        settings["initial_collect_steps"] = round(window.rate * window.seconds)
    with ours.training(stage, window.our_conf, window.env, settings):
        stage.warm_up(window.learns and window.updates != "compiling")
        if window.updates == "compiling":
            time.sleep(window.seconds)  # To look at its output meanwhile would disturb the clock.
        took = re.search(r"Updates are compiled, which took ([\d.]+) s", stage.output)
        if window.updates != "eager" and not took:
            raise TrialFailed("did not compile its updates")
        if window.updates == "compiling":
            steps = stage.times("steps")
            figures = steadiness(steps[steps < steps[0] + float(took[1])], window.interval)
        else:
            figures = stage.watch(window.seconds, window.interval)
    yield figures


def _measure_peer(
    windows: Mapping[str, Window], stage: Stage, peer: str, cases: Sequence[str]
) -> Iterator[Figures]:
    first = windows[cases[0]]
    with stage.running([*peer_command(peer, first.env, stage.settings.device), *first.peer_flags]):
        stage.warm_up(first.learns and peer not in ("plain_loop", "bare_env"))
        for window in (windows[case] for case in cases):
            shared_interval(stage.folder)[0] = window.interval
            yield stage.watch(window.seconds, window.interval)


def _measure_floor(
    windows: Mapping[str, Window], stage: Stage, loop: str, cases: Sequence[str]
) -> Iterator[Figures]:
    for window in (windows[case] for case in cases):
        yield empty_loop.measure(stage, window.interval, window.seconds, busy=loop == "busy_empty_loop")


_MEASURES = {OURS: _measure_ours, "empty_loop": _measure_floor, "busy_empty_loop": _measure_floor}
