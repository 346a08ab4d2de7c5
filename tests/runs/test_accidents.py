"""A stored run meets an accident, or comes from somebody else."""

import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from commands import call, report_page
from folders import FIXTURES, ROOT
from gymnasium import spaces
from internal.config import Conf
from internal.core import Layout
from internal.saved import EventFile, RunState, StoredExperience, event_paths, open_run
from internal.training import learner_for
from internal.unroll import UnrollOptions
from run_files import amend_checkpoint, checkpoint_paths, newest_checkpoint
from runs.recordings import record

from alf_async import ConfError

AROUND_A_GAP = 5  # transitions into and out of a row, and three more whose frame stack holds it


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURES / "runs_v1/sac", tmp_path / "run"))


def resumed(root_dir):
    run = open_run(root_dir)
    config, layout = run.run_conf.trainer, run.stored_layout()
    agent = run.agent(layout.observation_space, layout.action_space).requires_grad_(True)
    learner, state = learner_for(agent, config, layout), RunState(root_dir, config)
    state.restore(agent, learner, layout, UnrollOptions())
    state.refill_replay()
    return state, learner.replay_steps


def edited(change):
    return lambda path: np.save(path, change(np.load(path)))


def with_value(column, value):
    def change(rows):
        rows[column][5] = value
        return rows

    return edited(change)


@pytest.mark.parametrize(
    ("accident", "lost", "told"),
    [
        (edited(lambda rows: rows), 0, ""),
        (edited(lambda rows: rows[:-3]), 3, "lacks 3 steps in or after 00000000-0.npy"),
        (edited(lambda rows: rows[["time", "reward"]]), None, "00000000-0.npy lacks a column"),
        (with_value("observation", np.nan), AROUND_A_GAP, "00000000-0.npy is nan"),
        (with_value("reward", 1e30), AROUND_A_GAP, "00000000-0.npy is 1e+30"),
        (with_value("discount", -7), AROUND_A_GAP, "00000000-0.npy is -7"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), 1, "00000000-0.npy is cut short"),
        (lambda path: path.write_bytes(b""), None, "00000000-0.npy is not a readable file"),
        (lambda path: path.unlink(), None, "experience lacks"),
        (lambda path: path.with_name("manifest.json").unlink(), 0, "manifest.json cannot be read"),
        (lambda path: path.with_name("manifest.json").write_text("[]"), 0, "manifest.json cannot be read"),
    ],
)
def test_it_is_whole_or_the_loss_is_named_with_its_file(stored, caplog, accident, lost, told):
    whole = resumed(stored)[1]
    accident(stored / "experience/00000000-0.npy")
    assert resumed(stored)[1] == (0 if lost is None else whole - lost)
    assert told in caplog.text and bool(caplog.text) == bool(told)


def test_a_missing_file_between_others_is_named(tmp_path, caplog):
    layout = Layout(spaces.Box(0, 1), spaces.Discrete(2))
    record(tmp_path, [layout.empty(1)] * 3, layout)
    (tmp_path / "experience/00000001-0.npy").unlink()
    StoredExperience(tmp_path).tell_of_missing_files(0)
    assert "lacks 00000001-*.npy" in caplog.text


def test_a_clock_that_was_wrong_neither_counts_episodes_twice_nor_reorders_curves(stored, monkeypatch):
    episodes = resumed(stored)[0].counters.episodes
    rows = np.load(path := stored / "experience/00000000-0.npy")
    rows["time"] += 1e9
    np.save(path, rows)
    assert resumed(stored)[0].counters.episodes == episodes > 0
    for step, now in enumerate([2 * 10**18, 9 * 10**9]):
        before = event_paths(stored)
        monkeypatch.setattr("time.time_ns", lambda now=now: now)
        EventFile(stored, step).close()
        assert event_paths(stored)[:-1] == before


def test_the_docs_recipe_reads_hundreds_of_keys(tmp_path):
    keys = spaces.Dict({f"joint_{index}_temperature": spaces.Box(0, 1) for index in range(600)})
    layout = Layout(keys, spaces.Discrete(2))
    record(tmp_path, [layout.empty(3)], layout)
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/storage.md").read_text(), re.DOTALL)
    names = {"root_dir": tmp_path}
    exec(code.replace('"observation"', '"observation/joint_7_temperature"'), names)
    assert len(names["rows"]) == 3


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])
def test_a_kill_during_the_last_close_loses_no_learning(runs, is_async):
    settings = {"num_env_steps": 200, "async_unroll": is_async}
    first = runs.train(env={"fault": "slow@close"}, **settings)
    first.wait_for(lambda: "close" in first.log.events(), "the close")
    first.wait_for(lambda: max(checkpoint_paths(runs.root_dir)) > 190, "a save of the last steps")
    first.signal(signal.SIGKILL).kill()
    assert time.monotonic() - first.log.times("close")[0] < 8, "the save waited for the slow close"
    assert newest_checkpoint(runs.root_dir)["counters"]["updates"] > 10
    second = runs.train(**settings).finish()
    assert (second.summary["status"], second.summary["env_steps"]) == ("done", 200)
    assert "lost" not in second.output


@pytest.mark.parametrize("way", ["dots", "absolute", "link", "no copy"])
def test_nothing_is_read_from_outside_the_folder(stored, tmp_path, way):
    (outside := tmp_path / "notes.gin").write_text("PRIVATE")
    manifest = json.loads((path := stored / "conf_001/manifest.json").read_text())
    (stored / "conf_001/link.gin").symlink_to(outside)
    if way == "no copy":
        manifest["path"] = str(outside)
    else:
        manifest["copies"]["/x.gin"] = {"dots": "../../notes.gin", "link": "link.gin"}.get(way, str(outside))
    path.write_text(json.dumps(manifest))
    assert "PRIVATE" not in report_page(stored, tmp_path)
    with pytest.raises(ConfError, match="damaged"):
        Conf.load_saved(stored)


@pytest.mark.parametrize(
    "pattern", ["checkpoints", "checkpoints/step-*", "experience", "experience/*.npy", "events.*"]
)
def test_a_link_out_of_the_folder_is_refused_by_name(stored, tmp_path, pattern):
    EventFile(stored, 0).close()
    link = next(stored.glob(pattern))
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    with pytest.raises(ConfError, match=f"{link} is a link"):
        report_page(stored, tmp_path)
    if "checkpoints" in pattern:
        with pytest.raises(ConfError, match="is a link"):
            open_run(stored)
    else:
        assert resumed(stored)[1] == 40, "its own run goes on"


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data[:40] + bytes(len(data) - 40)])
def test_the_report_names_a_damaged_file_of_events(stored, tmp_path, damage):
    EventFile(stored, 0).close()
    path = event_paths(stored)[-1]
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path.name} cannot be read" in report_page(stored, tmp_path)


def test_a_wild_reward_does_not_keep_the_best_checkpoint_for_ever(stored):
    state, bests = resumed(stored)[0], []
    state.counters.best_checkpoint_return = None
    for score in (1e30, -5.0, 1e30, -9.0, 3.0):
        state.counters.recent_returns = [score]
        state.counters.own_episodes = [{"return": score, "info": {}, "helped": False}]
        state.save()
        state.checkpoints.wait()
        bests += state.checkpoints.read_chosen("best")["counters"]["recent_returns"]
    assert bests == [1e30, -5, -5, -5, 3]


def test_an_include_without_a_copy_is_not_looked_for(stored, tmp_path):
    (tmp_path / "notes.gin").write_text("PRIVATE")
    (stored / "conf_001/sac.gin").write_text(f"include '{tmp_path}/notes.gin'")
    with pytest.raises(ConfError, match="has no copy"):
        open_run(stored)
    amend_checkpoint(stored, policy_conf="import os")
    with pytest.raises(ConfError, match="import or include"):
        call("export", root_dir=stored, policy_file=tmp_path / "policy.pt2")


def test_a_policy_of_built_in_parts_is_exported_without_running_the_conf(runs):
    (runs.folder / "mine.py").write_text(
        "import pathlib, numpy as np, alf_async as alf\n"
        "from alf_async.transformers import FrameStacker\n"
        "pathlib.Path('ran').touch()\n"
        "alf.import_config('xqc_pendulum')\n"
        "alf.config('XqcAlgorithm', actor_hidden_sizes=[4 + 4])\n"
        "alf.config('TrainerConfig', data_transformer_ctor=[FrameStacker], num_env_steps=6,\n"
        "    initial_collect_steps=3, mini_batch_size=4,\n"
        "    async_unroll=False, unroll_max_action_change=np.full(1, 0.25), compile_updates=False)\n"
    )
    runs.command("--conf=mine.py", "--root_dir=root").finish()
    (runs.folder / "ran").unlink()
    runs.start([sys.executable, "-m", "alf_async.export", "--root_dir=root", "--policy_file=p.pt2"]).finish()
    assert (runs.folder / "p.pt2").exists() and not (runs.folder / "ran").exists()
    run = open_run(runs.root_dir, needs_env=False)
    assert run.run_conf.options().max_action_change == 0.25
