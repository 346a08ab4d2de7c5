"""What was written against a release goes on working: its confs, its examples and the runs that it stored.

The fixtures are copies of what the release shipped or wrote. Never change them.
"""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from folders import FIXTURES
from internal.config import load_conf
from internal.training import load_run_conf

SHIPPED = FIXTURES / "confs_v1"
CONFS = [
    *SHIPPED.glob("conf/*.*"),
    SHIPPED / "examples/custom_algorithm.py",
    SHIPPED / "examples/device_env.gin",
]
# A conf may write any tail of these.
SELECTORS = (FIXTURES / "selectors_v1.txt").read_text().split()


@pytest.fixture(autouse=True)
def no_conf_left_behind(tmp_path):
    yield
    (tmp_path / "empty.gin").touch()
    load_conf(tmp_path / "empty.gin")


@pytest.mark.parametrize("conf", sorted(CONFS), ids=lambda conf: conf.name)
def test_a_released_conf_loads(conf):
    assert load_run_conf(conf).trainer.num_env_steps > 0


@pytest.mark.parametrize("name", ["own_training_loop.py", "sb3_sac.py"])
def test_a_released_program_finds_what_it_imports(name):
    assert callable(runpy.run_path(str(SHIPPED / "examples" / name))["main"])


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_configurable_keeps_its_qualified_name(selector):
    conf = SHIPPED / "conf/sac_pendulum.gin"
    [named] = load_run_conf(conf, [f"create_environment.wrappers = [@{selector}]"]).environment.wrappers
    assert callable(named)


@pytest.mark.parametrize("name", ["dqn", "recall", "qualified"])
def test_a_stored_run_plays_exports_and_resumes(name, runs):
    shutil.copytree(FIXTURES / "runs_v1" / name, runs.root_dir)
    root_dir, stored = f"--root_dir={runs.root_dir}", json.loads((runs.root_dir / "summary.json").read_text())

    played = runs.start([sys.executable, "-m", "alf_async.play", root_dir, "--num_episodes=2"]).finish()
    assert f"as of step {stored['env_steps']}" in played.output
    assert "over 2 episodes" in played.output

    runs.start([sys.executable, "-m", "alf_async.export", root_dir, "--policy_file=policy.pt2"]).finish()
    program = torch.export.load(runs.folder / "policy.pt2")
    action, _ = program.module()(*program.example_inputs[0])
    assert action.isfinite().all()

    conf, steps = runs.root_dir / f"conf_001/{name}.gin", stored["env_steps"] + 40
    more = f"--conf_param=TrainerConfig.num_env_steps={steps}"
    resumed = runs.command(f"--conf={conf}", root_dir, more).finish()
    summary = resumed.summary
    assert ("Updates are compiled" in resumed.output) == (name not in ("ppo", "recall"))
    assert summary["env_steps"] == steps
    assert summary["updates"] > stored["updates"]


@pytest.mark.parametrize("name", ["stepping", "guarded"])
def test_a_run_with_limits_gives_the_motor_what_it_gave_and_resumes(name, runs):
    """These have checkpoints of format 2. One policy takes steps, and one has a base and a fallback."""
    root_dir = f"--root_dir={shutil.copytree(FIXTURES / 'runs_v2' / name, runs.root_dir)}"
    runs.start([sys.executable, "-m", "alf_async.play", root_dir, "--num_episodes=1"]).finish()
    given = np.loadtxt(runs.root_dir / "played_commands.txt")
    assert np.loadtxt(runs.folder / "motor") == pytest.approx(given, abs=1e-4)

    stored = json.loads((runs.root_dir / "summary.json").read_text())
    conf, more = runs.root_dir / f"conf_001/{name}.py", "--conf_param=TrainerConfig.num_env_steps=80"
    summary = runs.command(f"--conf={conf}", root_dir, more).finish().summary
    assert summary["env_steps"] == 80 and summary["updates"] > stored["updates"]
    assert summary["violations"]["current"] >= stored["violations"]["current"] > 0
