"""RLtools' SAC in C++ with MKL, on one thread and with our networks. Each update includes an env step."""

import sys

import gymnasium as gym
from rltools import SAC

from compare.stamps import own_stamps

if __name__ == "__main__":
    name, _, width, batch = sys.argv[1:]
    sizes = {f"{part}_HIDDEN_DIM": int(width) for part in ("ACTOR", "CRITIC")}
    sizes |= {f"{part}_BATCH_SIZE": int(batch) for part in ("ACTOR", "CRITIC")}
    module = SAC(
        lambda: gym.make(
            "compare.envs:Stamped-v0", max_episode_steps=1000, disable_env_checker=True, name=name
        ),
        enable_evaluation=False,
        interface_name=f"compare_{width}_{batch}",
        STEP_LIMIT=200_000,
        **sizes,
    )
    state = module.State(0)
    for _ in range(int(batch)):  # its warm-up
        state.step()
    while not state.step():
        own_stamps("updates").add_now()
