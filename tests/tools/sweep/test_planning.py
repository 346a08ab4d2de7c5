"""All that a sweep decides before a run starts. No process is started here."""

import fcntl
import importlib.util
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from folders import FIXTURES

from alf_async.tools.sweep import folder, shares
from alf_async.tools.sweep.shares import Share, divide

FIXTURE = FIXTURES / "sweep_v1"
GAMMAS, SIZES = "SacAlgorithm.gamma=[0.9, 0.98]", "SacAlgorithm.actor_hidden_sizes=[(32,), (64, 64)]"
STORED = {"search": [GAMMAS], "seeds": "2"}  # how the fixture was made


@pytest.fixture
def stored(tmp_path):
    """A sweep of two settings and two seeds, whose runs are all done."""
    return shutil.copytree(FIXTURE, tmp_path / "copy")


@pytest.fixture
def resume(sweep, stored):
    return lambda **flags: sweep(stored / "small.gin", stored, **STORED | flags)


def commands(output):
    return [shlex.split(line) for line in output.splitlines() if " -m alf_async.train " in line]


def edit_summary(run_dir, **changes):
    path = run_dir / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_dry_run_prints_each_command_and_writes_nothing(sweep, tmp_path):
    root, fixed = tmp_path / "a sweep", "TrainerConfig.num_env_steps=50"
    code, output = sweep(
        "sac_pendulum", root, search=[GAMMAS, SIZES], conf_param=[fixed], seeds="2", dry_run=True
    )
    assert (code, len(commands(output)), root.exists()) == (0, 8, False)
    assert commands(output)[-1][3:] == [
        *("--conf", "sac_pendulum", "--root_dir", f"{root}/004-gamma=0.98-actor_hidden_sizes=64_64-seed=2"),
        *("--conf_param", fixed, "--conf_param", "SacAlgorithm.gamma=0.98"),
        *("--conf_param", "SacAlgorithm.actor_hidden_sizes=(64, 64)"),
        *("--conf_param", "TrainerConfig.random_seed=2"),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"search": ["SacAlgorithm.gama=[0.9]"]}, "Did you mean 'gamma'?"),
        ({"search": [SIZES, "SacAlgorithm.gamma=[0.9, 1.5]"]}, "gamma must be"),
        ({"search": ["TrainerConfig.algorithm_ctor=[@SacAlgorithm, @Td3Algoritm]"]}, "'Td3Algorithm'?"),
        ({"search": ["TrainerConfig.mini_batch_length=integers(1, 3)"]}, "needs two rows"),
        ({"search": ["create_environment.env_name=['Pendulum', 'Pendlum-v1']"]}, "'Pendulum-v1'?"),
        ({"search": ["create_environment.env_name=['no_such_module:Arm-v0']"]}, "cannot be imported"),
        ({"search": ["TrainerConfig.num_env_steps=[10, 0]"]}, "would never end"),
        ({"search": [GAMMAS, GAMMAS]}, "searched twice"),
        ({"search": [GAMMAS], "conf_param": ["SacAlgorithm.gamma = 1"]}, "in both"),
        ({"search": ["TrainerConfig.random_seed=[1, 2]"]}, "--seeds"),
        (
            {"conf_param": ["TrainerConfig.unroll_cores=[0, 1]"], "seeds": "2", "max_parallel": 2},
            "unroll_cores",
        ),
    ],
)
def test_a_mistake_in_any_trial_is_refused_before_anything_is_made(sweep, tmp_path, flags, message):
    code, output = sweep("sac_pendulum", tmp_path / "root", **flags)
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert message in output


def test_recording_without_its_extra_is_refused_before_any_run(sweep, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    code, output = sweep(
        "sac_pendulum", tmp_path, conf_param=["TrainerConfig.record_interval=5"], dry_run=True
    )
    assert code == 2 and 'pip install ".[viz]"' in output


def test_a_parameter_of_an_algorithm_that_is_not_trained_gets_a_warning(sweep, tmp_path):
    search = ["TrainerConfig.algorithm_ctor=[@SacAlgorithm, @Td3Algorithm, @DqnAlgorithm]", GAMMAS]
    code, output = sweep("sac_pendulum", tmp_path, search=search, dry_run=True)
    assert (code, "SacAlgorithm.gamma is searched, but 4 of the 6 runs" in output) == (0, True)


def test_a_macro_can_be_searched(sweep, tmp_path):
    flags = {"conf_param": ["SacAlgorithm.gamma=%GAMMA"], "dry_run": True}
    code, output = sweep("sac_pendulum", tmp_path, search=["GAMMA=[0.5, 0.9]"], **flags)
    assert (code, len(commands(output)), "another algorithm" in output) == (0, 2, False)
    assert "gamma must be" in sweep("sac_pendulum", tmp_path, search=["GAMMA=[0.5, 9]"], **flags)[1]


def test_the_env_and_cores_of_a_ray_node_are_not_looked_for_here(sweep, tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra ray")
    remote = [
        "create_environment.env_name='only_on_the_robot:Arm-v0'",
        "TrainerConfig.unroll_ray_address='127.0.0.1:1'",
        "TrainerConfig.unroll_cores=[3]",
    ]
    search = ["TrainerConfig.unroll_nodes=['robot_a', 'robot_b']"]
    code, output = sweep(
        "sac_pendulum", tmp_path, conf_param=remote, search=search, max_parallel=2, dry_run=True
    )
    assert (code, len(commands(output)), "each open" in output) == (0, 2, False)


def test_a_folder_that_is_no_sweeps_is_refused(sweep, stored):
    (stored / "sweep.json").unlink()
    for path, message in [
        (stored, "belong to no sweep"),
        (stored / "001-gamma=0.9-seed=1", "belong to no sweep"),
        (stored / "small.gin", "it is a file"),
    ]:
        code, output = sweep("sac_pendulum", path)
        assert (code, message in output) == (2, True)


@pytest.mark.parametrize(
    ("changes", "message"), [({"version": 2}, "Upgrade alf_async"), ({"conf_lines": 3}, "is damaged")]
)
def test_a_newer_or_damaged_sweep_is_refused(resume, stored, changes, message):
    path = stored / "sweep.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    code, output = resume()
    assert (code, message in output) == (2, True)


def test_format_1_opens_and_ranks_by_the_mean_over_seeds(resume, stored):
    for run_dir, value in zip(sorted(stored.glob("0*")), [-100, -500, -210, -190], strict=True):
        edit_summary(run_dir, mean_return=value)
    code, output = resume()
    assert (code, list(stored.glob("*/output.log"))) == (0, [])
    assert [line.split() for line in output.splitlines() if "gamma=" in line] == [
        ["1", "-200.0", "14.1", "2", "of", "2", "2", "gamma=0.98"],
        ["2", "-300.0", "282.8", "2", "of", "2", "1", "gamma=0.9"],
    ]
    assert output.endswith(f"python -m alf_async.report {stored} --out report.html\n")
    assert (stored / "sweep.json").read_text().count("seed=") == 4

    for run_dir, value in zip(sorted(stored.glob("0*")), [4, 4, 3, 3], strict=True):
        edit_summary(run_dir, eval_return=value)
    output = resume()[1]
    assert output.index("evaluation") < output.index("gamma=0.9\n") < output.index("gamma=0.98\n")


def test_a_wider_search_adds_runs_and_unfinished_ones_resume(resume, stored):
    edit_summary(stored / "002-gamma=0.98-seed=2", status="stopped")
    code, output = resume(search=["SacAlgorithm.gamma=[0.5, 9.8e-1, 0.9]"], dry_run=True)
    assert code == 0
    assert [Path(command[6]).name for command in commands(output)] == [
        "003-gamma=0.5-seed=1",
        "003-gamma=0.5-seed=2",
        "002-gamma=0.98-seed=2",
    ]


def test_the_last_run_of_a_resumed_sweep_gets_the_same_share_of_cores(resume, stored, monkeypatch):
    monkeypatch.setattr(shares, "usable_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(shares, "_physical_core", lambda core: core)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    edit_summary(stored / "002-gamma=0.98-seed=2", status="stopped")
    assert "1 at a time.\n# Share 1: cores 0,1\n" in resume(max_parallel=2, dry_run=True)[1]


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (
            {"search": ["SacAlgorithm.gamma=[0.9]"]},
            f"- --search {GAMMAS}\n  + --search SacAlgorithm.gamma=[0.9]",
        ),
        ({"search": [GAMMAS, SIZES]}, f"+ --search {SIZES}"),
        ({"seeds": "1"}, "- --seeds [1, 2]\n  + --seeds [1]"),
        ({"conf_param": ["SacAlgorithm.num_critics = 3"]}, "+ --conf_param SacAlgorithm.num_critics=3"),
    ],
)
def test_another_sweep_is_refused_with_the_difference(resume, stored, flags, difference):
    code, output = resume(**flags)
    assert (code, difference in output) == (2, True)
    assert (stored / "sweep.json").read_text() == (FIXTURE / "sweep.json").read_text()


def test_a_setting_that_never_took_a_step_may_be_dropped(resume, stored):
    for run_dir in stored.glob("002-*"):
        edit_summary(run_dir, status="failed", env_steps=0)
    assert resume(search=["SacAlgorithm.gamma=[0.9]"])[0] == 0


def test_an_edited_conf_needs_consent_unless_only_comments_changed(resume, stored):
    conf = stored / "small.gin"
    conf.write_text(f"# A note\n\n{conf.read_text()}")
    assert resume()[0] == 0
    conf.write_text(conf.read_text().replace("num_env_steps = 200", "num_env_steps = 400"))
    code, output = resume()
    assert (code, "+ small.gin: TrainerConfig.num_env_steps = 400" in output) == (2, True)
    code, output = resume(allow_changed_conf=True, dry_run=True)
    assert (code, len(commands(output))) == (0, 4)


def test_a_resume_waits_for_the_env_of_a_killed_sweep_but_not_for_ever(resume, stored, monkeypatch):
    with (stored / "002-gamma=0.98-seed=1/.env_lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with monkeypatch.context() as patch:
            patch.setattr(folder, "CLOSING_SECONDS", 0)
            code, output = resume()
            assert (code, "A process is still using" in output) == (2, True)
        monkeypatch.setattr(folder.time, "sleep", lambda _: lock.close())
        code, output = resume()
        assert (code, "Waiting for 002-gamma=0.98-seed=1 to stop." in output) == (0, True)


def test_shares_get_equal_and_separate_cores_and_take_turns_at_the_gpus():
    assert divide(3, range(8), ["a", "b"]) == [Share([0, 1], "a"), Share([2, 3], "b"), Share([4, 5], "a")]
    assert divide(3, [4, 6], []) == [Share([4], None), Share([6], None), Share([4], None)]


def test_hyperthreads_stay_together_and_all_gpus_are_used_unless_some_are_named(monkeypatch):
    monkeypatch.setattr(shares, "usable_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(shares, "_physical_core", lambda core: core % 2)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert shares.machine_shares(2) == [Share([0, 2], "0"), Share([1, 3], "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert shares.machine_shares(1) == [Share([0, 1, 2, 3], None)]


@pytest.mark.parametrize(
    ("cores", "flags", "one_plant", "few_cores"),
    [
        (2, {}, True, True),
        (4, {}, True, False),
        (2, {"max_parallel": 1}, False, False),
        (2, {"conf_param": ["TrainerConfig.unroll_step_interval=0"]}, False, False),
        (3, {"search": ["create_environment.env_kwargs=[{'g': 9}, {'g': 10}]"]}, False, True),
    ],
)
def test_parallel_real_time_runs_get_warnings(
    sweep, tmp_path, monkeypatch, cores, flags, one_plant, few_cores
):
    monkeypatch.setattr(shares, "usable_cores", lambda: list(range(cores)))
    _, output = sweep(
        "sac_pendulum", tmp_path, **{"search": [GAMMAS], "max_parallel": 2, "dry_run": True} | flags
    )
    assert ("each open Pendulum-v1" in output, "need 4 cores" in output) == (one_plant, few_cores)
