import signal

import pytest
import torch
from run_files import LAST, stored_rows, stored_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_command_carries_on(runs):
    first = runs.train(num_env_steps=120).finish()
    updates = first.summary["updates"]
    second = runs.train(num_env_steps=200, initial_collect_steps=130).finish()
    assert (second.steps, second.summary["env_steps"], second.summary["replay_steps"]) == (80, 200, 200)
    assert second.log.actions()[0] == updates > 0
    assert second.summary["updates"] > updates
    assert "us since the resume" in second.output and "since the resume" not in first.output
    rows = stored_rows(runs.root_dir)
    returns = rows["episode_return"][rows["step_type"] == LAST]
    assert second.summary["mean_return"] == pytest.approx(returns.mean())
    steps = [event.step for event in EventAccumulator(str(runs.root_dir)).Reload().Scalars("return/mean")]
    assert steps == sorted(steps)
    assert {120, 200} <= set(steps)
    noise = rows["observation"][:, 2]
    assert len(set(noise)) == len(noise)  # the env's seed was a new one

    third = runs.train(num_env_steps=200).finish()
    assert "is complete" in third.output
    assert not third.log.events()


def test_after_a_kill_of_everything_and_a_damaged_checkpoint(runs):
    first = runs.train(checkpoint_interval=0.1, unroll_step_interval=0.01).wait_for_steps(250)
    first.kill()
    newest = max((runs.root_dir / "checkpoints").glob("step-*.pt"))
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    stored = stored_steps(runs.root_dir)
    assert stored >= first.steps - 100

    second = runs.train(num_env_steps=stored + 30).finish()
    assert f"{newest.name} is damaged" in second.output
    assert (second.steps, second.summary["replay_steps"]) == (30, stored + 30)
    assert second.log.actions()[0] > 0
    ends = (stored_rows(runs.root_dir)["step_type"] == LAST).sum()
    assert second.summary["episodes"] == ends


def test_a_resume_waits_until_the_killed_runs_env_is_closed(runs):
    first = runs.train(env={"fault": "slow@close"}).wait_for_steps(5)
    first.process.kill()
    first.process.wait()
    second = runs.train(async_unroll=False, num_iterations=1).finish()
    assert second.log.times("open")[0] >= first.log.times("close")[0] + 8


def test_a_conf_that_does_not_fit_is_refused_and_so_is_a_second_trainer(runs):
    first = runs.train(async_unroll=False).wait_for_steps(5)
    second = runs.train().finish(2)
    assert "Another trainer" in second.output
    assert not second.log.events()
    first.signal(signal.SIGTERM).finish(143)

    before = contents(runs.root_dir)
    other_network = runs.train("CountingAlgorithm.size = 2", async_unroll=False).finish(2)
    assert "algorithm.ballast: [1] in the run, [2] in the conf" in other_network.output
    other_env = runs.train(
        "create_environment.env_name = 'Pendulum-v1'",
        "create_environment.env_kwargs = {}",
        async_unroll=False,
    )
    assert "action: Box of float32 with shape (1,) from -1000000.0" in other_env.finish(2).output
    assert contents(runs.root_dir) == before


def test_optimizers_and_statistics_survive_and_experience_can_be_switched_off(runs):
    lines = [
        "TrainerConfig.algorithm_ctor = @SacAlgorithm",
        "TrainerConfig.data_transformer_ctor = @ObservationNormalizer",
    ]
    settings = {"async_unroll": False, "unroll_step_interval": 0, "save_experience": False}
    runs.train(*lines, num_env_steps=30, **settings).finish()
    second = runs.train(*lines, "SacAlgorithm.learning_rate = 0.0123", num_env_steps=50, **settings).finish()
    assert (second.steps, second.summary["replay_steps"]) == (20, 20)
    assert not (runs.root_dir / "experience").exists()

    checkpoint = torch.load(runs.root_dir / "checkpoints" / "step-000000000050.pt", weights_only=True)
    optimizers = checkpoint["optimizers"].values()
    assert (
        max(state["step"] for each in optimizers for state in each["state"].values())
        == second.summary["updates"]
    )
    assert 0.0123 in {group["lr"] for each in optimizers for group in each["param_groups"]}
    [count] = [
        value for key, value in checkpoint["agent"].items() if "transformers" in key and "count" in key
    ]
    assert round(float(count)) == 50


@pytest.mark.cuda
def test_a_run_on_the_gpu_resumes_with_its_unroller_there_too(runs):
    sac = "TrainerConfig.algorithm_ctor = @SacAlgorithm"
    first = runs.train(sac, num_env_steps=600).finish()
    assert "learning on cuda" in first.output
    updates = first.summary["updates"]
    second = runs.train(sac, num_env_steps=1200, unroll_device="cuda").finish()
    assert second.summary["updates"] > updates > 0
    events = EventAccumulator(str(runs.root_dir)).Reload()
    for process in ("trainer", "unroller_0"):
        assert max(event.value for event in events.Scalars(f"gpu_memory_mb/{process}")) > 0
