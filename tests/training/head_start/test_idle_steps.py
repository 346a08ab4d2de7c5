"""Steps of a collection in which nobody was at the controls."""

import json

import numpy as np
import pytest
from commands import export_dataset
from internal.saved import with_idle
from training.head_start.cues import build, episodes, layout_of, store
from training.head_start.test_learning import Spy

from alf_async import ConfError
from alf_async.algorithms import Progress

BASED, PERSON = layout_of(has_base=True), 14


def collection(folder, is_marked, calm=11, base="None", driven=(2, 5)):
    """A person drives at these ages. An unmarked one is as the first release stored it."""
    rows = episodes(BASED, 4, act=lambda cue: calm + 0 * cue)
    rows["intervened"], rows["base_action"] = np.isin(rows["observation"][:, 1], driven), calm
    rows["prev_action"][rows["intervened"]] = PERSON
    store(folder, BASED, with_idle(rows, base == "None") if is_marked else rows)
    summary = {"is_collection": True, "unroll_settings": {"TrainerConfig.base_policy": base}}
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def imitated_and_judged(folder):
    """The actions that the actor and the critics are shown, in pretraining and after it."""
    agent, learner = build(Spy, layout_of(), prior_data=str(folder), pretrain_updates=3)
    list(learner.pretrain())
    learner.add(episodes(layout_of(), 1, act=lambda cue: PERSON + 0 * cue))
    agent.set_progress(0, Progress(5, 0, 0.0))
    list(learner.train(1))
    assert len(agent.algorithm.shown) == 4
    return [
        {action for batch in batches for action in batch.action.flatten().tolist()}
        for batches in (agent.algorithm.shown, agent.algorithm.critic_batches)
    ]


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("route", ["run", "minari", "lerobot"])
def test_they_reach_the_critics_and_are_not_imitated(tmp_path, monkeypatch, is_marked, route):
    folder = collection(tmp_path / "shown", is_marked)
    if route == "minari":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        folder = export_dataset(folder, dataset_id="cue-v0")
    elif route == "lerobot":
        folder = export_dataset(folder, lerobot_dir=tmp_path / "dataset", task="Follow the cue.", fps=100)
    assert imitated_and_judged(folder) == [{PERSON}, {11, PERSON}]


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_controller_is_imitated_though_it_never_varies(tmp_path, is_marked):
    assert imitated_and_judged(collection(tmp_path / "shown", is_marked, base="push"))[0] == {11, PERSON}


def test_an_unmarked_file_of_a_person_is_known_after_a_launch_with_a_controller(tmp_path):
    assert imitated_and_judged(collection(tmp_path / "shown", False, calm=10, base="push"))[0] == {PERSON}


def test_pretraining_on_nothing_else_is_refused(tmp_path):
    with pytest.raises(ConfError, match="Nobody was at the controls"):
        imitated_and_judged(collection(tmp_path / "shown", True, driven=()))
