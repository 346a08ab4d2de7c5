"""What one writes in an afternoon: the plain loop in a spawned process, and a multiprocessing queue each way.

Steps and weights travel as NumPy arrays, which is far quicker than queued tensors. New weights are sent when
the last ones have been taken. The learner is our own SAC, so only the unroller differs, and it is lent our
clock through the env. It checks nothing and saves nothing.
"""

import contextlib
import multiprocessing
import queue
import sys

import numpy as np
import torch

from compare.contenders.plain_loop import make_actor, transitions
from compare.envs import Paced, bare_env, stamped_env

_REPLAY_STEPS = 1_000_000
_BATCH_SIZE = 256


def unroll(name: str, steps: multiprocessing.Queue, weights: multiprocessing.Queue) -> None:
    torch.set_num_threads(1)
    env = Paced(stamped_env(name))
    actor = make_actor(env)
    with torch.inference_mode():
        for transition in transitions(env, actor):
            steps.put(transition)
            if weights.full():
                with contextlib.suppress(queue.Empty):
                    actor.load_state_dict(
                        {key: torch.from_numpy(x) for key, x in weights.get_nowait().items()}
                    )


def learn(name: str, device: str, steps: multiprocessing.Queue, weights: multiprocessing.Queue) -> None:
    from alf_async.algorithms.algorithm import Batch, Task
    from compare.contenders.algorithms import StampedSac

    torch.set_num_threads(1)
    env, random = bare_env(name), np.random.default_rng(0)
    sac = StampedSac(Task(env.observation_space, env.action_space)).to(device)
    replay = [np.zeros((_REPLAY_STEPS, *np.shape(field)), np.float32) for field in steps.get()]
    count = 0
    while True:
        while not (count and steps.empty()):
            for column, field in zip(replay, steps.get(), strict=True):
                column[count % _REPLAY_STEPS] = field
            count += 1
        rows = random.integers(min(count, _REPLAY_STEPS), size=_BATCH_SIZE)
        observation, action, reward, terminated, next_observation = (
            torch.from_numpy(column[rows]).to(device) for column in replay
        )
        discount, weight = sac.gamma * (1 - terminated), torch.ones_like(reward)
        sac.update(Batch(observation, action, reward, discount, next_observation, weight))
        if not weights.full():
            weights.put({key: x.cpu().numpy().copy() for key, x in sac.policy.actor.state_dict().items()})


if __name__ == "__main__":
    name, device = sys.argv[1:]
    context = multiprocessing.get_context("spawn")
    steps, weights = context.Queue(10_000), context.Queue(1)
    context.Process(target=unroll, args=(name, steps, weights), daemon=True).start()
    while name == "CartPole":
        steps.get()
    learn(name, device, steps, weights)
