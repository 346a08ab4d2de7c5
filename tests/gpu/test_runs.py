"""Real runs with compiled updates, which on a GPU are CUDA graphs."""

import numpy as np
import pytest
from internal.saved import newest_checkpoint
from training.head_start.cues import episodes, layout_of, store

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])

CUE = ["import training.head_start.cues", "create_environment.env_name = 'Cue-v0'"]
SETTINGS = {"initial_collect_steps": 20, "mini_batch_size": 32, "random_seed": 1, "compile_updates": True}


@pytest.fixture
def train(runs, device):
    """Returns a finished run of a small XQC. On Cue, `cues` and `commands` are what its motor has noted."""

    def run(*lines, device=device, compiles=True, **settings):
        (log := runs.folder / "motor").write_text("")
        conf = [
            "TrainerConfig.algorithm_ctor = @XqcAlgorithm",
            "XqcAlgorithm.actor_hidden_sizes = (32,)",
            "XqcAlgorithm.critic_hidden_sizes = (32,)",
            *lines,
            *[f"create_environment.env_kwargs = { {'log': str(log)} }"] * (CUE[0] in lines),
            *(f"TrainerConfig.{key} = {value!r}" for key, value in (SETTINGS | settings).items()),
            f"TrainerConfig.device = {device!r}",
        ]
        (runs.folder / "run.gin").write_text("\n".join(conf))
        done = runs.command("--conf=run.gin", f"--root_dir={runs.root_dir}").finish()
        assert f"learning on {device}" in done.output
        assert ("are compiled" in done.output) == compiles, done.output
        assert done.output.count("not compiled") == (not compiles), done.output
        done.cues, done.commands = np.reshape([*map(float, log.read_text().split())], (-1, 2)).T
        return done

    return run


def error_of(run):
    """The best command is 12 + the cue. One that ignores the cue is 1 off or more."""
    return np.abs(run.commands - 12 - run.cues).mean()


def test_a_run_learns_and_its_checkpoint_resumes_on_a_machine_without_a_gpu(train, monkeypatch):
    conf = [*CUE, "XqcAlgorithm.initial_reach = 1.0", "XqcAlgorithm.gamma = 0.0"]
    conf += ["XqcAlgorithm.learning_rate = 3e-3", "XqcAlgorithm.initial_temperature = 0.1"]
    settings = {"initial_collect_steps": 200, "mini_batch_size": 64, "max_updates_per_env_step": 2.0}
    settings |= {"async_unroll": True, "unroll_step_interval": 0.005}
    # It ends after a number of updates, so that what it learns does not depend on the machine's speed.
    first = train(*conf, **settings, num_iterations=500).summary
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    second = train(*conf, device="cpu", num_env_steps=first["env_steps"] + 30)
    assert len(second.commands) == 30 and error_of(second) < 0.5
    assert second.summary["updates"] > first["updates"] == 1000


def test_cameras_and_mixed_actions(train, runs):
    conf = ["import training.cameras.eyes", "create_environment.env_name = 'TwoCameras-v0'"]
    conf += ["TrainerConfig.data_transformer_ctor = @FrameStacker", "ImageEncoder.output_size = 8"]
    updates = train(*conf, num_env_steps=30, mini_batch_size=4).summary["updates"]
    states = newest_checkpoint(runs.root_dir)["optimizers"]["critic"]["state"].values()
    kernels = [state for state in states if state["exp_avg"].ndim == 4]
    assert len(kernels) >= 2
    assert all(state["step"] == updates > 10 and state["exp_avg"].any() for state in kernels)


def test_pretraining_makes_the_first_commands_good(train, tmp_path):
    shown = store(tmp_path / "shown", layout_of(), episodes(layout_of(), 8))
    run = train(*CUE, prior_data=shown, pretrain_updates=150, num_env_steps=60, imitation_steps=40)
    assert error_of(run) < 0.35


def test_a_residual_corrects_its_base_within_its_scale(train):
    conf = [*CUE, "TrainerConfig.base_policy = @controller"]
    run = train(*conf, base_episodes=4, residual_scale=0.1, num_env_steps=60)
    corrections = np.abs(run.commands - 12 - 0.5 * run.cues)
    assert corrections[:20].max() == 0 < corrections.max() <= 0.2 + 1e-5


def test_self_play_fills_its_pool_with_versions_of_what_is_learned(train, runs):
    conf = ["import gpu.plants", "create_environment.env_factory = @Pennies"]
    train(*conf, self_play_pool=2, self_play_interval=25, num_env_steps=60)
    weights = newest_checkpoint(runs.root_dir)["agent"]
    versions = [
        value for key, value in weights.items() if key.startswith("pool.") and "actor.0.weight" in key
    ]
    assert weights["pool.added"] == 2 and len({value.numpy().tobytes() for value in versions}) == 3


def test_a_run_goes_on_after_a_failed_capture(train):
    conf = [*CUE, "import gpu.plants", "XqcAlgorithm.encoder_ctor = @Branching"]
    assert train(*conf, compiles=False, num_env_steps=40).summary["updates"] > 30
