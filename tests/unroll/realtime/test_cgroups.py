import math

import pytest
import torch
from internal.config import TrainerConfig
from internal.training import core_split
from internal.unroll import cpu_quota, memory_left


def tree(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder, folder / "membership"


def test_the_tightest_level_of_version_2_counts(tmp_path):
    files = {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}
    files |= {"a/memory.max": 1000, "a/memory.current": 600, "a/memory.stat": "inactive_file 100"}
    paths = tree(tmp_path, "0::/a/b", files)
    assert (cpu_quota(*paths), memory_left(*paths)) == (1.5, 500)


@pytest.mark.parametrize("level", ["", "slurm/job/"], ids=["only the top is mounted", "nested"])
def test_version_1(tmp_path, level):
    cpu, memory = f"cpu,cpuacct/{level}cpu.cfs", f"memory/{level}memory"
    files = {f"{cpu}_quota_us": 50_000, f"{cpu}_period_us": 100_000, f"{memory}.stat": "cache 0"}
    files |= {f"{memory}.limit_in_bytes": 900, f"{memory}.usage_in_bytes": 200}
    paths = tree(tmp_path, "4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm/job/step\n0::/", files)
    assert (cpu_quota(*paths), memory_left(*paths)) == (0.5, 700)


def test_without_limits_or_cgroups_nothing_is_limited(tmp_path):
    paths = tree(tmp_path, "1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000})
    assert cpu_quota(*paths) == memory_left(*paths) == cpu_quota(tmp_path, tmp_path / "absent") == math.inf


@pytest.mark.parametrize(("quota", "threads", "warns"), [(math.inf, 8, False), (4, 3, False), (1.5, 1, True)])
def test_a_quota_sizes_the_learner_and_one_that_can_stall_the_clock_is_warned_of(
    monkeypatch, caplog, quota, threads, warns
):
    monkeypatch.setattr(core_split, "cpu_quota", lambda: quota)
    monkeypatch.setattr(core_split, "usable_cores", lambda: list(range(64)))
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    core_split.CoreSplit(TrainerConfig(async_unroll=True)).limit_threads(is_real_time=True)
    assert (chosen, "CPU quota" in caplog.text) == ([threads], warns)
