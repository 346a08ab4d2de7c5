"""Measures the live page in a real browser, and an arm that learns from marks and a classifier.

It needs an idle machine, with Chromium and the extras `watch` and `dev`. `marks` needs gym-hil instead of a
browser. Prints Markdown tables, and exits 1 if a target is missed.
"""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from hands import episode_ends, test_ends
from head_start import heading, parts_parser, row, run_parts
from probes import HERE, output_of, start_training
from report_speed import make_run

from alf_async.core.marks import Mark
from alf_async.runs.episodes import RecordedRun
from alf_async.runs.marks import StoredMarks
from alf_async.tools.control import ask

sys.path.append(str(HERE.parent / "tests"))

_SECONDS, _ROUNDS, _SLOW_VIEWERS = 8, 4, 10
_VIEWS = "No page", "Viewed from elsewhere", "A browser on the same cores"
_AGES = """const [seconds, done] = arguments, ages = [];
new MutationObserver(() => ages.push([Date.now() / 1000, Number(driver.dataset.time)]))
    .observe(driver, {attributes: true});
setTimeout(() => done(ages), 1000 * seconds);"""


@contextlib.contextmanager
def page_of(root_dir: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "alf_async.watch", f"--root_dir={root_dir}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(line.strip() for line in server.stdout if line.startswith("http"))
        finally:
            server.kill()


def browser(profile: Path) -> Any:
    from browsers import chromium

    return chromium(profile)


def wait_for(driver: Any, selector: str) -> None:
    while not driver.execute_script("return document.querySelector(arguments[0])", selector):
        time.sleep(0.02)


def stalled_viewer(link: str) -> socket.socket:
    """It asks for the largest file, and never reads."""
    viewer = socket.create_connection(((parts := urlsplit(link)).hostname, parts.port))
    viewer.sendall(f"GET {parts.path}plotly.js HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    return viewer


def view_from_afar(link: str) -> float:
    """Makes the page's requests at its pace, and leaves out the drawing. Returns when it began."""
    parts, version = urlsplit(link), 0
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:

        def get(path: str) -> bytes:
            connection.request("GET", parts.path + path)
            return connection.getresponse().read()

        get("overview")
        began = time.time()
        for turn in range(1, _SECONDS + 1):
            while time.time() < began + turn:
                version = json.loads(get(f"now?after={version}"))["version"]
            get("overview")
    return began


def clock(output: Path, seeds: list[int]) -> bool:
    """One run at 1 kHz is left alone, viewed from elsewhere and viewed on its own cores, in turns."""
    run, spans, delays = output / f"clock-{time.time_ns()}", {name: [] for name in _VIEWS}, []
    output.mkdir(parents=True, exist_ok=True)
    settings = {
        "create_environment.env_name": "Pendulum-v1",
        "unroll_step_interval": 0.001,
        "num_env_steps": 0,
    }
    training = start_training(str(HERE / "plant_minutes.gin"), run, settings | {"random_seed": seeds[0]})
    alone, afar, near = spans.values()
    with browser(output / "profile") as driver:
        time.sleep(40)  # until the update is compiled
        for _ in range(_ROUNDS):
            time.sleep(3)  # until the run has seen that nobody watches
            alone.append(time.time())
            time.sleep(_SECONDS)
            with page_of(run) as link, contextlib.ExitStack() as viewers:
                for _ in range(_SLOW_VIEWERS):
                    viewers.enter_context(stalled_viewer(link))
                afar.append(view_from_afar(link))
                driver.get(link)
                wait_for(driver, "#returns .trace")
                near.append(time.time())
                shown_at, newest = np.array(driver.execute_async_script(_AGES, _SECONDS)).T
                # Each step shows with the first view that is as new.
                steps = np.arange(newest[0], newest[-1], 0.001)
                delays += (shown_at[newest.searchsorted(steps)] - steps).tolist()
            driver.get("about:blank")
    ask(run, "stop", 60)
    training.wait()
    rows = np.concatenate(list(RecordedRun(run).chunks()))
    heading("At 1 kHz", "Ticks over 100 µs late in each turn", "Missed ticks", "p99 lateness, µs")
    late = {}
    for name, own in spans.items():
        turns = [rows[(start < rows["time"]) & (rows["time"] < start + _SECONDS)] for start in own]
        late[name] = [int((turn["lateness"] > 1e-4).sum()) for turn in turns]
        p99 = [np.quantile(turn["lateness"], 0.99) * 1e6 for turn in turns]
        row(name, late[name], [turn["missed_ticks"].sum() for turn in turns], p99)
    median, p99, worst = np.quantile(delays, [0.5, 0.99, 1])
    print(
        f"\nA step shows after {median:.2f} s, 99% of them within {p99:.2f} s, and all within {worst:.2f} s."
    )
    return p99 <= 0.3 and np.median(late[_VIEWS[1]]) <= max(late[_VIEWS[0]])


def million(output: Path, seeds: list[int]) -> bool:
    """From opening the link of a new watch command to the drawn curve, with the browser's cache empty."""
    if not (run := output / "million").exists():
        make_run(run, 1_000_000, 17)
    seconds = []
    for _ in seeds:
        with page_of(run) as link, browser(output / f"profile-{time.time_ns()}") as driver:
            time.sleep(2)  # until the browser has settled
            began = time.monotonic()
            driver.get(link)
            wait_for(driver, "#returns .trace")
            seconds.append(time.monotonic() - began)
    print(f"\nA run of a million steps opens in {np.round(seconds, 2).tolist()} s.")
    return max(seconds) <= 2


def marks(output: Path, seeds: list[int]) -> bool:
    """While the arm trains, the script marks only the classifier's false successes, as failures."""
    conf, shares = str(HERE / "panda_marked.gin"), []
    heading(
        "Seed",
        "False positives",
        "Recognised",
        "Its marks",
        "Corrected",
        "Takeovers",
        "Test, %",
        "Steps of a success",
    )
    for seed in seeds:
        shown, run, classifier = (output / f"{name}-{seed}" for name in ("shown", "marks", "success"))
        params = [
            "make_panda.patience=0",
            f"make_marked_panda.marked_folder='{shown}'",
            f"TrainerConfig.random_seed={100 + seed}",
        ]
        output_of(
            "collect",
            f"--conf={conf}",
            f"--root_dir={shown}",
            "--num_episodes=28",
            *(f"--conf_param={each}" for each in params),
        )
        verdict = output_of("learn_reward", str(shown), f"--out={classifier}")
        settings = {"random_seed": seed, "prior_data": str(shown), "reward_from": str(classifier)}
        training, corrected = start_training(conf, run, settings), 0
        while training.poll() is None:
            time.sleep(1)
            for end in StoredMarks(run).ends():
                if end["mark"] == Mark.RECOGNISED and not end["env_info/is_lifted"]:
                    ask(run, "failure", 60, end={"source": 0, "time": float(end["time"])})
                    corrected += 1
        unhidden = "make_marked_panda.is_hidden=False", "create_environment.info_keys=['is_success']"
        test = test_ends(
            run, 50, "TrainerConfig.unroll_step_interval=0", "make_panda.patience=100", *unhidden
        )
        ends, won = episode_ends(run), test["env_info/is_success"] > 0
        shares.append(won.mean())
        found = re.findall(r"(?:False positives|Recognised) +(\d+ of [\d,]+)", verdict)
        counts = [
            (ends["mark"] == Mark.RECOGNISED).sum(),
            corrected,
            ends["intervened"].sum(),
            100 * won.mean(),
        ]
        row(str(seed), *found, *(f"{each:.0f}" for each in [*counts, test["episode_length"][won].mean()]))
    return min(shares) >= 0.8


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clock, million, marks)}
    flags = parts_parser(__doc__, parts, Path("runs/watch")).parse_args()
    sys.exit(run_parts(parts, flags.parts, flags.output.absolute(), flags.seeds))
