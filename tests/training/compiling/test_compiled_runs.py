"""When a real run compiles its updates, what it says of that, and what the plant sees meanwhile."""

import shutil
import signal

import pytest
import torch
from run_files import stored_rows

pytestmark = pytest.mark.system

SLOW_TO_COMPILE = """
import pathlib, time
import alf_async as alf
from alf_async.algorithms import SacAlgorithm

@alf.configurable
class Unvouched(SacAlgorithm):
    def _update_actor(self, *arguments):
        return super()._update_actor(*arguments)

@alf.configurable
class SlowToCompile(SacAlgorithm):
    compiled_methods = SacAlgorithm.compiled_methods

    def _update_actor(self, *arguments):
        pathlib.Path("compiling").touch()
        while not pathlib.Path("go_on").exists():
            time.sleep(0.01)
        return super()._update_actor(*arguments)
"""


def train_own(runs, name, **settings):
    (runs.folder / "own_algorithms.py").write_text(SLOW_TO_COMPILE)
    return runs.train("import own_algorithms", f"TrainerConfig.algorithm_ctor = @{name}", **settings)


def wait_until_compiling(runs, run):
    return run.wait_for((runs.folder / "compiling").exists, "it compiled")


def test_a_seeded_run_repeats_exactly_and_learns_what_an_eager_one_does(runs):
    def weights(mode):
        settings = {"async_unroll": False, "unroll_step_interval": 0, "mini_batch_length": 3}
        lines = ["TrainerConfig.algorithm_ctor = @XqcAlgorithm"]
        run = runs.train(
            *lines, compile_updates=mode, num_env_steps=25, mini_batch_size=16, **settings
        ).finish()
        assert run.output.count("Updates are compiled") == bool(mode) and "not compiled" not in run.output
        newest = max(runs.root_dir.glob("checkpoints/*.pt"), key=lambda path: path.stat().st_mtime)
        state = torch.load(newest, weights_only=False)["agent"]
        shutil.rmtree(runs.root_dir)
        return state

    compiled = weights("auto")
    torch.testing.assert_close(weights("auto"), compiled, rtol=0, atol=0)
    torch.testing.assert_close(weights(False), compiled, rtol=1e-2, atol=1e-3)


def test_the_warm_up_goes_on_while_it_compiles_and_a_stop_does_not_wait(runs):
    run = wait_until_compiling(runs, train_own(runs, "SlowToCompile", initial_collect_steps=1000))
    run.wait_for_steps(run.steps + 50).signal(signal.SIGINT)
    run.wait_for(lambda: "safe_stop" in run.log.events(), "the plant stopped")
    (runs.folder / "go_on").touch()
    assert run.finish(130).summary["dropped_steps"] == 0


@pytest.mark.parametrize(
    "settings", [{"async_unroll": False}, {"unroll_queue_size": 100}, {"initial_collect_steps": 10}]
)
def test_where_compiling_would_cost_ticks_rows_or_updates_the_plant_waits_for_it(runs, settings):
    settings = {"initial_collect_steps": 1000, "num_env_steps": 20} | settings
    run = wait_until_compiling(runs, train_own(runs, "SlowToCompile", **settings))
    assert run.steps == 0
    (runs.folder / "go_on").touch()
    assert run.finish().output.count("Updates are compiled") == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [("Unvouched", "does not declare compiled_methods"), ("CountingAlgorithm", "has no compiled_methods")],
)
def test_a_run_that_stays_eager_says_why_once(runs, name, reason):
    output = train_own(runs, name, num_env_steps=30).finish().output
    assert output.count("Updates are not compiled") == output.count(reason) == 1


def test_a_short_queue_is_emptied_before_it_fills(runs):
    """It holds 20 ms, so taking the rows every 0.1 s would drop more steps than it keeps."""
    settings = {"unroll_step_interval": 0.005, "unroll_queue_size": 4, "unroll_length": 0}
    run = runs.train(num_env_steps=300, max_updates_per_env_step=1e6, **settings).finish()
    assert run.summary["dropped_steps"] < 100
    # Weights go out after rows have come in, and only if there was learning in between.
    assert len(set(stored_rows(run.root_dir)["policy_version"])) > 2 * 300 * 0.005 / 0.1
