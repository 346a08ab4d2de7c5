"""The command, and its page as a real browser shows it."""

import csv
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from browsers import chromium
from commands import Runs
from PIL import Image
from tools.report.made_up import Folder, Plant, trial

from alf_async import report
from alf_async.tools.report import history, page

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")  # users would see them

MARKUP = "_<img src=x onerror=document.title=1>&amp; $\\frac{ $ {{7*7}}"
# The labels of each figure that lie outside it, or would be under 11 pixels high.
UNREADABLE = """
return [...document.querySelectorAll("figure text")].filter(text => {
    const box = text.getBoundingClientRect(), frame = text.closest("svg").getBoundingClientRect();
    return box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 2
        || box.bottom > frame.bottom + 2
        || parseFloat(text.style.fontSize) * frame.width / text.closest("svg").viewBox.baseVal.width < 11;
}).map(text => text.textContent)
"""


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, path):
        self.driver.get(path.as_uri())
        self.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (400, 1280):  # a phone and a laptop
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            assert self.run(UNREADABLE) == []
            assert self.run("return document.documentElement.scrollWidth") <= width
        assert self.texts("script, img, link, iframe, [src]") == []
        assert self.run("return performance.getEntriesByType('resource')") == []
        assert self.driver.get_log("browser") == []  # which would have whatever the content policy blocked
        return self

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
        return self.run(script, selector)

    def labels(self, figure):
        return set(self.texts(f'figure[aria-label="{figure}"] text'))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield Browser(driver)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
        with patch("signal.signal"), pytest.raises(SystemExit) as exit:
            report.run_to_exit(report.main)
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A real run of two envs, its page from while it went on, and the modules that making it imported."""
    runs = Runs(tmp_path_factory.mktemp("real"))
    try:
        run = runs.train("create_environment.num_parallel_environments = 2", unroll_step_interval=0.02)
        run.wait_for(
            lambda: (runs.root_dir / "summary.json").exists() and run.summary["episodes"] > 2, "episodes"
        )
        arguments = [sys.executable, "-X", "importtime", "-m", "alf_async.report"]
        arguments += ["--root_dir", runs.root_dir]
        made = subprocess.run(arguments, cwd=runs.folder, capture_output=True, text=True, check=True)
        run.signal(signal.SIGINT).finish(130)
        yield (
            run,
            runs.folder / "report.html",
            {line.split("|")[-1].strip() for line in made.stderr.split("\n")},
        )
    finally:
        runs.kill_all()


@pytest.mark.system
def test_a_run_in_progress_in_a_browser(real, browser):
    browser.open(real[1])
    assert browser.texts(".status") == ["running"]
    assert browser.texts(".verdict strong")[0] in (
        "The 50 Hz clock is holding.",
        "The 50 Hz clock is not holding.",
    )
    for figure, labels in {
        "Learning curve": {"Env steps", "Wall time (s)", "Return (reward per episode)", "Episodes"},
        "Timeline": {"Env steps", "Lateness (log scale)", "Missed if over 10 ms", "Resumes: 0"},
        "Lateness": {"Lateness (log scale)", "Ticks at least this late (%)", "10 ms"},
        "Where a tick's time goes": {"env.step", "Policy", "Share of a step's time (%)"},
        "Policy lag and queue fill": {"Policy lag (weight versions)", "Queue fill (% of capacity)"},
    }.items():
        assert labels <= browser.labels(figure)
    assert "TrainerConfig.unroll_step_interval = 0.02" in browser.texts("pre")[0]


def test_the_command_does_not_import_torch(real):
    assert "matplotlib" in real[2] and "torch" not in real[2]


def test_the_rows_of_a_real_run_add_up_to_its_summary(real):
    summary, run = real[0].summary, Folder(real[0].root_dir).load()
    assert (run.rows.steps, run.rows.missed.total) == (real[0].steps, summary["missed_ticks"])
    assert run.rows.envs_per_unroller == summary["envs_per_unroller"] == 2
    assert run.lateness.quantile(0.99) == pytest.approx(summary["lateness_p99"], rel=0.05, abs=1e-7)
    assert run.rate == pytest.approx(summary["rate"])
    assert run.history.last(history.RETURN) == pytest.approx(summary["mean_return"])
    assert run.seconds == pytest.approx(summary["seconds"], rel=0.5) and run.notes == []
    assert all(len(run.history[tag].steps) for tag in history._TAGS - {history.EVALUATION})


def test_a_sweep_in_a_browser_with_users_text_as_text(tmp_path, command, browser, monkeypatch):
    monkeypatch.setattr(page, "MOST_RUNS_DRAWN", 2)
    sweep = tmp_path / "sweep"
    for seed in (1, 2):
        trial(sweep / f"{seed}{MARKUP}", f"TrainerConfig.random_seed={seed}", pay=seed, name=f"{MARKUP}.gin")
    trial(sweep / "other", "A.note='</pre><script>\\n日本'", pay=0, name="@SUM(1).gin", missed_ticks=50)
    Folder(sweep / "failed").summary(status="failed", cause=f"</pre>{MARKUP}", env_steps=0)
    (sweep / "not_started").mkdir()

    code, output = command(sweep, "--out=new/page.html", "--png=curves.png", "--csv=curves.csv")
    assert (code, output) == (0, "4 runs in 2 groups.\nWrote new/page.html, curves.png, curves.csv.\n")
    browser.open(tmp_path / "new/page.html")
    assert {f"1. {MARKUP} (2 runs)", "Env steps", "Wall time (s)"} <= browser.labels("Learning curves")
    assert browser.texts("section td") == [
        *(f"1. {MARKUP}", "2", "15 ± 63.5", "2 of 2"),
        *("2. @SUM(1)", "1", "0", "0 of 1"),
    ]
    assert browser.texts("summary") == [f"1{MARKUP}", f"2{MARKUP}", "failed", "other"]
    assert browser.texts(".cause") == [f"</pre>{MARKUP}"]
    assert "A.note='</pre><script>\\n日本'" in browser.texts("pre")
    with (tmp_path / "curves.csv").open(newline="", encoding="utf-8") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {MARKUP, "'@SUM(1)"}
    with Image.open(tmp_path / "curves.png") as image:
        plot = np.asarray(image.convert("RGB"))[: image.height * 3 // 4]
    assert all((plot == color).all(axis=-1).any() for color in [(0, 0x72, 0xB2), (0xE6, 0x9F, 0)])


def test_the_timeline_marks_what_happened(tmp_path, command, browser):
    plant = Plant(episode=1000).tick(30, missed=1).tick(9, arrives=False).tick(11).reset().tick(25).restart()
    folder = (
        Folder(tmp_path / "run").segment(plant.tick(25).take()).segment(Plant(episode=99).tick(20).take(), 90)
    )
    folder.summary(env_steps=120, missed_ticks=30, dropped_steps=10)
    assert command(folder.path)[1].startswith("The 100 Hz clock did not hold.")
    browser.open(tmp_path / "report.html")
    lanes = {
        "Missed ticks: 30",
        "Dropped steps: 10",
        "Resets: 4",
        "Resumes: 1",
        "Pauses: 1",
        "Unroller restarts: 1",
    }
    assert lanes <= browser.labels("Timeline")
    marks = browser.run(
        "return [...document.querySelectorAll('[aria-label=Timeline] [id^=LineCollection]')]"
        ".map(lane => lane.querySelectorAll('path').length)"
    )
    assert marks == [30, 1, 4, 1, 1, 1]
    [text] = browser.texts("body")
    assert "No episode has ended" in text and "There are no TensorBoard events" in text


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda folder: folder.conf(), "No step was taken"),
        (lambda folder: folder.summary(env_steps=9), "No tick is on record"),
        (
            lambda folder: folder.summary(env_steps=1, rate_asked=None).segment(Plant().tick().take()),
            "no deadline",
        ),
    ],
)
def test_next_to_nothing_still_makes_a_page(tmp_path, command, make, said):
    assert command(make(Folder(tmp_path / "run")).path, "--csv=a.csv")[0] == 0
    assert said in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Name a run's folder"),
        (["run", "nowhere"], "nowhere is not a folder"),
        (["run/experience"], "There is no run in"),
        (["run", "--out=run/summary.json"], "Name a file that ends in .html"),
        (["run", "--csv=run/summary.json/a.csv"], "is no folder that you may write to"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, command, arguments, said):
    trial(tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    code, output = command(*arguments)
    assert code == 2 and said in output
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_a_missing_extra_gives_its_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, output = command(".")
    assert code == 2 and 'pip install ".[viz]"' in output
