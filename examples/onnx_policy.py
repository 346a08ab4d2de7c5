"""Acts in a gymnasium env with an exported policy. It needs only onnxruntime, numpy and gymnasium.

    python -m alf_async.export --root_dir runs/pendulum --policy_file policy.onnx
    python examples/onnx_policy.py policy.onnx Pendulum-v1

It steps as fast as it can. On a plant, keep to the `step_interval` in the file's metadata.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime
from gymnasium import spaces

Arrays = dict[str, np.ndarray]


def flatten(space: gym.Space, value: Any, name: str = "observation") -> Arrays:
    """Names each leaf by its path, as in observation/arm/0."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {name: np.asarray(value, space.dtype)}
    arrays: Arrays = {}
    for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        arrays |= flatten(child, value[key], f"{name}/{key}")
    return arrays


def unflatten(space: gym.Space, arrays: Arrays, name: str = "action") -> Any:
    if isinstance(space, spaces.Dict):
        return {key: unflatten(child, arrays, f"{name}/{key}") for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten(child, arrays, f"{name}/{index}") for index, child in enumerate(space))
    return arrays[name].item() if isinstance(space, spaces.Discrete) else arrays[name]


def play_episode(session: onnxruntime.InferenceSession, env: gym.Env, seed: int | None) -> float:
    names = [output.name for output in session.get_outputs()]
    observation, _ = env.reset(seed=seed)
    state: Arrays = {}  # without one, the policy begins an episode
    episode_return = 0.0
    while True:
        inputs = flatten(env.observation_space, observation) | state
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        state = {name.removeprefix("next_"): outputs[name] for name in names if name.startswith("next_")}
        observation, reward, terminated, truncated, _ = env.step(unflatten(env.action_space, outputs))
        episode_return += float(reward)
        if terminated or truncated:
            return episode_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy_file")
    parser.add_argument("env_name")
    parser.add_argument("--num_episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, help="Of the env's first reset.")
    flags = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # or it warns of each state input, for having a default
    session = onnxruntime.InferenceSession(flags.policy_file, options)
    returns = []
    with gym.make(flags.env_name) as env:
        for episode in range(flags.num_episodes):
            returns.append(play_episode(session, env, None if episode else flags.seed))
            print(f"Episode {episode + 1}: return {returns[-1]:,.1f}")
    print(f"Mean return: {np.mean(returns):,.1f}")


if __name__ == "__main__":
    main()
