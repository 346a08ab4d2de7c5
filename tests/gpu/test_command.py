"""`make test-gpu`, as far as it goes without a GPU."""

import re
import subprocess
import sys

import pytest
from folders import ROOT, python_path
from gpu import run

pytestmark = pytest.mark.system

EXTRAS = "av hypothesis matplotlib minari mujoco onnx onnxruntime pandas pettingzoo PIL pygame ray timm"


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """It has no GPU and no extra. Only a process that is given our PYTHONPATH makes the file `started`."""
    lines = f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS.split()}))\n"
    (tmp_path / "sitecustomize.py").write_text(f"{lines}open({str(tmp_path / 'started')!r}, 'w').close()\n")
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_without_a_gpu_it_fails_and_installs_nothing(tmp_path):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"BIN={tmp_path}/nowhere", "MAKE=false"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "finds no GPU" in done.stderr


def test_the_tests_are_found_without_an_extra_and_a_skip_fails(tmp_path):
    done = run.pytest("--share=1/2", *run.files_with_cuda_tests())
    assert done.returncode == 1 and (tmp_path / "started").exists(), done.stdout
    [count] = re.findall(r"^\d+ deselected, (\d+) errors in", done.stdout, re.MULTILINE)
    assert len(re.findall("^No test may skip here.*needs CUDA", done.stdout, re.MULTILINE)) == int(count) > 20


@pytest.mark.parametrize("failing", [None, "--share=1/2", "--capture=no"])
def test_every_share_runs_before_the_rates_and_any_failure_counts(failing, monkeypatch, capsys):
    def pretend(option, *files):
        return subprocess.CompletedProcess([], int(option == failing), f"{option} {run.RATES in files}")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "a GPU")
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr(run, "pytest", pretend)
    with pytest.raises(SystemExit) as ending:
        run.main()
    *shares, rates = re.findall(r"--\S+ (?:True|False)", capsys.readouterr().out)
    assert (sorted(shares), rates) == (["--share=0/2 False", "--share=1/2 False"], "--capture=no True")
    assert ending.value.code == bool(failing)
