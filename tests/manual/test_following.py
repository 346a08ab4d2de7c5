"""The tutorial and the guides, followed from top to bottom as a reader does."""

import sys

import pytest
from folders import ROOT
from manual.pages import DOCS, blocks

# Each page, the modules that it has the reader install, and something that its commands must print.
GUIDES = {
    "tutorial": ([], ["Brakes on.", "no episode has ended", "stopped safely", "Return: "]),
    "guides/robot": (["mujoco"], ["runs/simulator", "Mean return", "cart.onnx"]),
    "guides/game": (["vizdoom"], ["ticks missed", "doom.mp4"]),
    "guides/demonstrations": (["gym_hil"], ["panda.mp4", "datasets/panda"]),
    "guides/several_agents": (["mpe2"], ["follow_the_ball", "match.mp4", "agent.pt2"]),
    "guides/head_start": ([], ["runs/shown"]),
    "guides/own_logs": ([], ["that it was not shown", "Done."]),
    "guides/slow_policy": ([], ["runs/slow_planner"]),
}
SHORTENED = {
    "alf_async.train": [
        f"--conf_param=TrainerConfig.{each}" for each in ("num_env_steps=50", "initial_collect_steps=20")
    ],
    "alf_async.check": ["--seconds=1"],
    **{f"alf_async.{command}": ["--num_episodes=1"] for command in ("play", "match", "collect")},
}
SHORTENED_FOR = {
    **{
        ("guides/own_logs", f"alf_async.{name}"): ["--conf_param=TrainerConfig.pretrain_updates=20"]
        for name in ("pretrain", "train")
    },
    # This guide exports whole episodes, which last up to 100 steps.
    ("guides/demonstrations", "alf_async.train"): ["--conf_param=TrainerConfig.num_env_steps=110"],
    # An untrained policy is not played, and a rollout of these has up to 512 steps.
    ("guides/several_agents", "alf_async.train"): ["--conf_param=TrainerConfig.num_env_steps=1600"],
}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("length", ["shortened", pytest.param("whole", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GUIDES)
def test_its_commands_work(runs, name, length):
    modules, expected = GUIDES[name]
    for module in modules:
        pytest.importorskip(module)
    (runs.folder / "examples").symlink_to(ROOT / "examples")
    printed = ""
    for block in blocks(DOCS / f"{name}.md"):
        if block.file_name:
            (runs.folder / block.file_name).write_text(block.text)
        for words, code in block.commands():
            module = words[1] if words[0] == "-m" else None
            if module == "venv":
                continue
            more = [*SHORTENED.get(module, []), *SHORTENED_FOR.get((name, module), [])]
            run = runs.start([sys.executable, *words, *(more if length == "shortened" else [])])
            got = run.process.wait()
            is_busy = module == "alf_async.check" and "DOES NOT HOLD" in run.output  # beside other tests
            assert got == (1 if is_busy else code), run.output
            printed += run.output
    assert [text for text in expected if text not in printed] == [], printed
