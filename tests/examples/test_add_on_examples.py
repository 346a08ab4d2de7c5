"""The examples and the guide that add an unroller to another trainer, run as a user runs them."""

import os
import re
import subprocess
import sys

import pytest
from folders import ROOT, python_path
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.system

EXAMPLES = ["own_training_loop.py", "sb3_sac.py"]


def run(script, *arguments, **keywords):
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def figures(result):
    found = re.search(r"Rate: (\S+) Hz\. Mean return of the last 10 episodes: (\S+)", result.stdout)
    assert found, result.stderr
    return map(float, found.groups())


def guide_code(heading):
    """The Python blocks of one section of the guide."""
    section = (ROOT / "docs/guides/own_loop.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def bare_environ(tmp_path):
    """Environment variables under which no process can import gin, absl or tensorboard."""
    for name in ("gin", "absl", "tensorboard"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    return {**os.environ, "PYTHONPATH": python_path(tmp_path)}


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_run_too_short_to_learn_reports_and_fails(example, bare_environ):
    result = run(ROOT / "examples" / example, "--steps=400", "--rate=500", env=bare_environ)
    rate, mean_return = figures(result)
    assert rate > 0
    assert mean_return < -300
    assert result.returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_full_run_learns(example):
    result = run(ROOT / "examples" / example)
    _, mean_return = figures(result)
    assert mean_return >= -300
    assert result.returncode == 0


def test_the_guide_runs_in_a_notebook(tmp_path, monkeypatch, bare_environ):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", bare_environ["PYTHONPATH"])
    cells = [*guide_code("Your own loop"), *guide_code("In a notebook"), *guide_code("Stable-Baselines3")]
    printed = []
    manager, client = start_new_kernel(cwd=tmp_path)
    try:
        for cell in cells:
            reply = client.execute_interactive(
                cell,
                timeout=120,
                output_hook=lambda message: printed.append(message["content"].get("text", "")),
            )["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "200 steps at" in "".join(printed)
    assert "(50, 3)" in "".join(printed)
    assert "300" in "".join(printed).splitlines()
