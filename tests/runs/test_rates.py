"""Each launch's steps keep their own rate, in prior data and in exports."""

import json
import shutil

import numpy as np
import pytest
from commands import export_dataset
from folders import FIXTURES
from internal.saved import ExperienceWriter, StoredExperience
from training.head_start import cues
from training.head_start.test_other_runs import messages  # noqa: F401
from training.learners.test_learners import OffPolicySpy

from alf_async import ConfError

LAYOUT = cues.layout_of()


def launch(root, episodes, interval, is_stored=True):
    """Adds episodes of 5 steps. Earlier releases stored no interval, but only how late each step was."""
    rows = cues.episodes(LAYOUT, episodes)
    if not is_stored:
        is_step = rows["step_type"] != 0
        rows["lateness"] = is_step * np.random.default_rng(0).uniform(0, interval / 3, len(rows))
        rows["step_time"][1:] = (interval + np.diff(rows["lateness"])) * (is_step[1:] & is_step[:-1])
    root.mkdir(exist_ok=True)
    writer = ExperienceWriter(StoredExperience(root), LAYOUT, 10**9, None, interval if is_stored else None)
    writer.add(rows, 0)
    writer.close()
    return root


@pytest.fixture(params=[(True, True), (False, True), (False, False)], ids=["new", "resumed", "old"])
def mixed(request, tmp_path):
    launch(tmp_path / "run", 4, 0.005, request.param[0])
    return launch(tmp_path / "run", 2, 0.02, request.param[1])


@pytest.mark.parametrize("through_minari", [False, True])
def test_prior_data_is_told_of_the_rate_of_an_earlier_launch(mixed, caplog, monkeypatch, through_minari):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(mixed.parent / "minari"))
    folder = export_dataset(mixed, dataset_id="mixed-v0") if through_minari else mixed
    cues.build(OffPolicySpy, LAYOUT, prior_data=str(folder), unroll_step_interval=0.02)
    assert f"a part of {folder} were taken at 200 Hz (0.005 s), and these are taken at 50 Hz" in caplog.text
    assert caplog.text.count("were taken") == 1


def test_a_lerobot_export_holds_the_steps_of_one_rate(mixed, caplog):
    def exported(name, fps=None, last=None):
        out = export_dataset(mixed, lerobot_dir=mixed.parent / name, fps=fps, last=last)
        info = json.loads((out / "meta/info.json").read_text())
        return info["total_frames"], info["fps"]

    for fps in (None, 30):
        with pytest.raises(ConfError, match=r"at 200 Hz and at 50 Hz.*--fps"):
            exported("refused", fps)
    assert exported("newest", last=2) == exported("slow", 50) == (10, 50)
    assert "at 200 Hz are left out" in caplog.text
    assert exported("fast", 200) == (20, 200)


def test_a_released_run_keeps_its_rate_when_it_goes_on_at_another(tmp_path):
    root = shutil.copytree(FIXTURES / "runs_v1/qualified", tmp_path / "run")
    before = StoredExperience(root)
    writer = ExperienceWriter(before, before.layout(), 10**9, None, 0.5)
    writer.add(before.layout().empty(2), 0)
    writer.close()
    after = StoredExperience(root)
    expected = [0.01] * len(before.paths) + [0.5]
    assert [after.step_interval(path) for path in after.paths] == pytest.approx(expected, rel=1e-3)
