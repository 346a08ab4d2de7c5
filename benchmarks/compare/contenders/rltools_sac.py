"""RLtools' SAC in C++ with MKL, on one thread and with our networks. Each update includes an env step."""

import sys

from rltools import SAC

from compare.envs import stamped_env
from compare.stamps import own_stamps

if __name__ == "__main__":
    name, _, width, batch = sys.argv[1:]
    sizes = {f"{part}_HIDDEN_DIM": int(width) for part in ("ACTOR", "CRITIC")}
    sizes |= {f"{part}_BATCH_SIZE": int(batch) for part in ("ACTOR", "CRITIC")}
    module = SAC(
        lambda: stamped_env(name),
        enable_evaluation=False,
        interface_name=f"compare_{width}_{batch}",
        STEP_LIMIT=200_000,
        EPISODE_STEP_LIMIT=1000,
        **sizes,
    )
    state = module.State(0)
    for _ in range(int(batch)):  # its warm-up
        state.step()
    while not state.step():
        own_stamps("updates").add_now()
