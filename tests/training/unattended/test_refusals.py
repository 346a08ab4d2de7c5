"""Sizes past any real use, and what newcomers bring along."""

import sys
import types

import pytest
import torch
from fakes import Plant
from internal.config import Conf, ConfTexts, read_settings
from internal.core import Layout
from internal.training import build_agent, load_run_conf, with_defaults
from internal.unroll import probe

from alf_async import ConfError
from alf_async.training.learners.learner import require_a_fit_device

BASE = "include 'sac_pendulum'\n"
MACRO_BOMB = "M0 = 1\n" + "".join(f"M{n + 1} = [%M{n}, %M{n}]\n" for n in range(24))
KWARGS = "create_environment.env_kwargs = "


def load(tmp_path, text, name="conf.gin"):
    (tmp_path / name).write_text(text)
    return load_run_conf(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "TrainerConfig.mini_batch_size = 1e12",
        "TrainerConfig.num_env_steps = 1e30",
        "TrainerConfig.num_unrollers = 1e5",
        "TrainerConfig.learner_threads = 1e9",
        "TrainerConfig.unroll_step_interval = 1e300",
        "TrainerConfig.unroll_step_interval = 1e-300",
        "create_environment.num_parallel_environments = 5000\ncreate_environment.env_processes = True",
        "SacAlgorithm.actor_hidden_sizes = [1e9]",
        f"SacAlgorithm.actor_hidden_sizes = {[8] * 101}",
        "FrameStacker.stack_size = 1e9",
        KWARGS + "[" * 5000 + "]" * 5000,
        MACRO_BOMB + KWARGS + "{'a': %M24}",
        "M0 = 1\n" + "".join(f"M{n + 1} = %M{n}\n" for n in range(2000)) + KWARGS + "{'a': %M2000}",
        "#" * 3_000_000,
    ],
    ids=lambda text: text[:40],
)
def test_a_size_past_any_use_is_refused_with_the_limit(tmp_path, text):
    with pytest.raises(ConfError, match=r"limit|is over 2,000,000 bytes"):
        load(tmp_path, BASE + text)


@pytest.mark.parametrize("algorithm", ["Sac", "Xqc", "Td3", "Ppo"])
@pytest.mark.parametrize("part", ["actor", "critic"])
def test_a_network_that_cannot_fit_is_refused_before_it_is_made(tmp_path, monkeypatch, algorithm, part):
    monkeypatch.setattr("alf_async.unroll.realtime.memory.available_memory", lambda: 10**7)
    text = f"{BASE}TrainerConfig.algorithm_ctor = @{algorithm}Algorithm\n"
    config = load(tmp_path, f"{text}{algorithm}Algorithm.{part}_hidden_sizes = [1000, 1000]").trainer
    with pytest.raises(ConfError, match="narrower hidden layers"):
        build_agent(config, Plant.observation_space, Plant.action_space, 1)


@pytest.mark.parametrize(("files", "each"), [(300, 1), (30, 2)])
def test_includes_without_end_are_refused(tmp_path, files, each):
    for number in range(files):
        (tmp_path / f"{number}.gin").write_text(f"include '{number + 1}.gin'\n" * each)
    (tmp_path / f"{files}.gin").touch()
    with pytest.raises(ConfError, match="limit"):
        load_run_conf(tmp_path / "0.gin")


def test_a_list_that_holds_itself_is_refused_and_a_report_expands_no_bomb(tmp_path):
    text = (
        "import alf_async as alf\nx = []\nx.append(x)\nalf.config('create_environment', env_kwargs={'a': x})"
    )
    with pytest.raises(ConfError, match="limit"):
        load(tmp_path, text, "conf.py")
    assert [*read_settings(Conf("a.gin", (), ConfTexts({"a.gin": MACRO_BOMB})))] == ["other code"]


@pytest.mark.parametrize(
    ("name", "text", "way"),
    [
        ("conf.py", "import alf", "coming_from_alf"),
        ("conf.gin", "import alf.algorithms.sac_algorithm", "coming_from_alf"),
        ("conf.py", "import gym", "shimmy"),
    ],
)
def test_an_import_from_elsewhere_is_pointed_to_the_way_over(tmp_path, monkeypatch, name, text, way):
    monkeypatch.setitem(sys.modules, "gym", None)
    with pytest.raises(ConfError, match=way):
        load(tmp_path, text, name)


def test_an_env_of_the_old_gym_is_named(tmp_path, monkeypatch):
    with pytest.raises(ConfError, match="old `gym` package"):
        Layout(type("Box", (), {"__module__": "gym.spaces.box"})(), Plant.action_space).empty()
    monkeypatch.setitem(sys.modules, "gym.envs", types.SimpleNamespace(registry={"OldArm-v0": None}))
    with pytest.raises(ConfError, match="registered with the old `gym` package"):
        load(tmp_path, BASE + "create_environment.env_name = 'OldArm-v0'").open_env()


def test_a_name_that_is_imported_only_for_type_checking_is_no_obstacle(tmp_path):
    head = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    text = (
        "import dataclasses, alf_async as alf\n"
        "@alf.configurable\ndef make(bus: Bus | None = None, port: int = 1) -> Arm: return port\n"
        "@alf.configurable\n@dataclasses.dataclass\nclass Rig:\n    bus: Bus = None\n    port: int = 1\n"
        "alf.import_config('sac_pendulum')\n"
        "alf.config({'make.port': 2.0, 'Rig.port': 3.0})\n"
        "assert repr((make(), Rig().port)) == '(2, 3)'\n"
    )
    assert load(tmp_path, head + text, "conf.py").trainer.async_unroll


def test_a_device_that_cannot_run_the_conf_is_refused(tmp_path):
    with pytest.raises(ConfError, match="'meta', which torch cannot use"):
        load(tmp_path, BASE + "TrainerConfig.device = 'meta'")
    for name in ("sac_pendulum", "ppo_cart_pole"):
        config = load_run_conf(name).trainer
        layout = Layout(*(spaces := (Plant.observation_space, Plant.action_space)))
        agent = build_agent(config, *spaces, 1)
        layout = Layout(*spaces, {}, *probe(agent.policy, layout.time_step(layout.example(1)), False))
        with pytest.raises(ConfError, match="cannot run this conf"):
            require_a_fit_device(agent, with_defaults(config, agent.algorithm), layout, torch.device("meta"))
