"""Prints XQC's updates a second in a real async run at 100 Hz, with sampling, storing and sending weights."""

import re

import pytest

SIZES = {
    "default": [],
    "paper's": [
        "XqcAlgorithm.critic_hidden_sizes = (512, 512, 512, 512)",
        "XqcAlgorithm.actor_hidden_sizes = (256, 256, 256, 256)",
        "XqcAlgorithm.num_bins = 101",
        "TrainerConfig.mini_batch_size = 256",
    ],
}
CASES = [("cuda", size, as_graph) for size in SIZES for as_graph in (False, True)]


@pytest.mark.parametrize(("device", "size", "as_graph"), [*CASES, ("cpu", "paper's", False)])
def test_the_rate_is_measured(runs, device, size, as_graph):
    settling, seconds = (50, 4.0) if device == "cuda" else (1, 0.1)
    conf = [
        "import gpu.plants",
        "create_environment.env_factory = @Noise",
        "create_environment.safe_action = 0",
        "TrainerConfig.algorithm_ctor = @XqcAlgorithm",
        "TrainerConfig.async_unroll = True",
        "TrainerConfig.unroll_step_interval = 0.01",
        "TrainerConfig.num_env_steps = 10000",
        "TrainerConfig.initial_collect_steps = 20",
        "TrainerConfig.max_updates_per_env_step = 1e6",
        f"TrainerConfig.device = {device!r}",
        f"TrainerConfig.compile_updates = {as_graph}",
        "TrainerConfig.observers = [@Stopwatch]",
        f"Stopwatch.settling = {settling}",
        f"Stopwatch.seconds = {seconds}",
    ]
    (runs.folder / "rate.gin").write_text("\n".join([*conf, *SIZES[size]]))
    output = runs.command("--conf=rate.gin", f"--root_dir={runs.root_dir}").finish().output
    assert f"learning on {device}" in output and "not compiled" not in output
    assert ("are compiled" in output) == as_graph
    [rate] = map(float, re.findall(r"updates a second: (\S+)", output))
    print(f"\nXQC at the {size} size, {'as a graph' if as_graph else 'eager'}: {rate:,.0f} updates a second")
