"""The env alone, with actions that were drawn beforehand: the floor for a free-running step."""

import itertools
import sys

from compare.envs import stamped_env

if __name__ == "__main__":
    env = stamped_env(sys.argv[1])
    env.reset()
    for action in itertools.cycle([env.action_space.sample().item() for _ in range(997)]):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
