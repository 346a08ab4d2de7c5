import html
import json
import random
import re
import shutil
import signal
import sys

import pytest
import torch
from commands import report_page
from fakes import wait_until
from folders import FIXTURES
from hypothesis import given
from hypothesis import strategies as st
from run_files import amend_checkpoint, newest_checkpoint

from alf_async import ConfError
from alf_async.tools.sweep.plan import parse_axes
from alf_async.tools.sweep.population import choose_parents, inherit, perturbed

RATES = "PpoAlgorithm.learning_rate=[1e-4, 1e-3]"

GAMMAS = "SacAlgorithm.gamma=[0.9, 0.98]"  # the search of the stored sweep
# The env's reward is shaped by a searched setting, which leads away from the true measure.
CONF = """
import gymnasium as gym
import alf_async as alf
import fake_policies, fakes

class Shaped(gym.Wrapper):
    def step(self, action):
        observation, _, *ends, _ = self.env.step(action)
        return observation, self.shaping, *ends, {"measure": 10 - self.shaping}

@alf.configurable
def make_plant(shaping: float = 0.0):
    env = Shaped(fakes.Plant(episode=5))
    env.shaping = shaping
    return env

alf.config("create_environment", env_factory=make_plant, info_keys=["measure"])
alf.config("TrainerConfig", algorithm_ctor=fake_policies.CountingAlgorithm, initial_collect_steps=5)
alf.config("TrainerConfig", mini_batch_size=4, num_env_steps=40)
"""


@given(
    st.lists(st.none() | st.floats(-100, 100), min_size=2, max_size=20),
    st.sets(st.integers(0, 19)),
    st.randoms(),
)
def test_only_the_worst_and_the_failed_are_replaced_and_only_by_the_best(values, failed, generator):
    scores, failed = dict(enumerate(values)), {name for name in failed if name < len(values)}
    parents, count = choose_parents(scores, failed, 0.05, generator), max(len(values) // 4, 1)
    known = sorted(score for name, score in scores.items() if score is not None and name not in failed)
    assert not parents.keys() & parents.values() and (failed <= parents.keys() or not known)
    assert all(scores[parent] >= known[-count:][0] for parent in parents.values())
    for name in parents.keys() - failed:
        assert scores[name] <= known[:count][-1] and scores[name] < scores[parents[name]]


@pytest.mark.parametrize(("worst", "parents"), [(-106.0, {"b": "a"}), (-104.0, {})])
def test_a_small_gap_replaces_nobody(worst, parents):
    assert choose_parents({"a": -100.0, "b": worst}, (), 0.05, random.Random(0)) == parents


@pytest.mark.parametrize(
    ("search", "value", "outcomes"),
    [
        ("log_uniform(1e-6, 0.1)", "0.001", {"0.0008", "0.00125"}),
        ("[1e-8, 1e-3]", "0.001", {"0.0008"}),
        ("[0, 0.5, 1]", "0", {"0.1"}),
        ("uniform(0.9, 0.999)", "0.995", {"0.9851", "0.999"}),
        ("integers(1, 4)", "2", {"1", "3"}),
        ("[64, 128]", "64", {"64", "128"}),
        ("['pink', 'white']", "'pink'", {"'pink'", "'white'"}),
        ("[0.5]", "0.5", {"0.5"}),
    ],
)
def test_a_setting_moves_a_little_and_stays_within_its_search(search, value, outcomes):
    axes = parse_axes([f"X.y={search}"])
    assert {perturbed({"X.y": value}, axes, random.Random(seed))["X.y"] for seed in range(30)} == outcomes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"search": [RATES, "PpoAlgorithm.recurrent=[None, 'gru']"]}, "recurrent changes the shape"),
        ({"search": ["ImageEncoder.output_size=integers(8, 9)"]}, "output_size changes the shape"),
        ({"search": ["TrainerConfig.self_play_pool=[1, 2]"]}, "self_play_pool changes the shape"),
        ({"search": []}, "at least two"),
        ({"search": ["TrainerConfig.num_env_steps=[500, 600]"]}, "one TrainerConfig.num_env_steps"),
        ({"pbt_interval": 10**9}, "must be below"),
        ({"pbt_info_key": "score"}, "info_keys"),
    ],
)
def test_what_cannot_be_a_population_is_refused(sweep, tmp_path, flags, words):
    code, output = sweep(
        "ppo_cart_pole", tmp_path / "sweep", **{"search": [RATES], "pbt_interval": 100, **flags}
    )
    assert (code, words in output, (tmp_path / "sweep").exists()) == (2, True, False)


def test_a_member_takes_networks_and_optimizers_and_keeps_its_own_count(tmp_path):
    member = shutil.copytree(FIXTURES / "runs_v1/sac", tmp_path / "member")
    before, parent = newest_checkpoint(member), newest_checkpoint(member)
    parent["agent"]["algorithm.log_temperature"] += 1
    parent["optimizers"]["actor"]["state"][0]["exp_avg"] += 1
    parent["counters"] |= {"transitions": 10**6, "recent_returns": [1e6], "recent_lengths": [5]}
    amend_checkpoint(shutil.copytree(member, tmp_path / "parent"), **parent)
    inherit(member, tmp_path / "parent")
    after = newest_checkpoint(member)
    torch.testing.assert_close(after["agent"], parent["agent"])
    torch.testing.assert_close(after["optimizers"]["actor"]["state"], parent["optimizers"]["actor"]["state"])
    forgotten = {
        "recent_returns": [],
        "recent_lengths": [],
        "recent_ends": [],
        "own_episodes": [],
        "floor": {},
    }
    assert after["counters"] == before["counters"] | forgotten
    with pytest.raises(ConfError, match="changes the shape"):
        inherit(member, FIXTURES / "runs_v1/td3")


def test_format_1_is_read_and_drawn(sweep, tmp_path):
    root = shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep")
    text = (FIXTURES / "lineage_v1/lineage.json").read_text()
    (root / "lineage.json").write_text(text)
    page = html.unescape(report_page(root, tmp_path))
    assert "X.rate = 0.064" in page and re.search(r"<text[^>]*>'pink'</text>", page)
    for damaged in (text[:99], text.replace('{"a": "b"}', '{"a": "../c"}'), text.replace("1.0", '"1"')):
        (root / "lineage.json").write_text(damaged)
        code, output = sweep(
            root / "small.gin", root, search=[GAMMAS], seeds="2", pbt_interval=100, dry_run=True
        )
        assert (code, "lineage.json is damaged" in output) == (2, True)


def test_a_refusal_at_an_exchange_is_a_failure_since_the_members_have_moved(sweep, tmp_path, monkeypatch):
    def refuse(*_):
        raise ConfError("A searched setting changes the shape of a network")

    def finish(run, share):
        run.share, run.state = share, "done"

    monkeypatch.setattr("alf_async.tools.sweep.trial_run.TrialRun.start", finish)
    monkeypatch.setattr("alf_async.tools.sweep.population.Population._conclude_round", refuse)
    code, output = sweep("ppo_cart_pole", tmp_path / "sweep", search=[RATES], pbt_interval=100)
    assert (code, "changes the shape" in output) == (1, True)


def test_a_population_on_one_slot_is_ranked_by_info_and_survives_a_kill(runs, sweep):
    (conf := runs.folder / "shaped.py").write_text(CONF)
    flags = [f"--conf={conf}", f"--root_dir={runs.root_dir}", "--search=make_plant.shaping=[1.0, 6.0]"]
    command = [sys.executable, "-m", "alf_async.sweep", *flags, "--pbt_interval=20", "--pbt_info_key=measure"]
    first = runs.start(command)
    wait_until(lambda: "up to step 40" in first.output, "the exchange")
    first.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    assert "by info['measure']" in runs.start(command).finish().output

    [exchange] = json.loads((runs.root_dir / "lineage.json").read_text())["rounds"]
    better, worse = sorted(runs.root_dir.glob("00*"))
    assert exchange["scores"] == {better.name: 9, worse.name: 4}
    assert exchange["parents"] == {worse.name: better.name}
    summaries = [json.loads((each / "summary.json").read_text()) for each in (better, worse)]
    assert [(each["env_steps"], each["info"]["measure"]) for each in summaries] == [(40, 9), (40, 8.5)]
    assert "make_plant.shaping = 1.5" in report_page(runs.root_dir, runs.folder)
    for changed in ({}, {"pbt_interval": 10}):
        code, output = sweep(conf, runs.root_dir, search=["make_plant.shaping=[1.0, 6.0]"], **changed)
        assert code == 2 and "--pbt_interval 20" in output
