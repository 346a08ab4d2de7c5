"""Stable-Baselines3's SAC on one thread, with our networks and batch size, and otherwise its defaults.

It does 100 updates after each env step, with no clock, so that nearly all its time goes into updates.
"""

import sys

import torch
from stable_baselines3 import SAC

from compare.envs import stamped_env
from compare.stamps import own_stamps

if __name__ == "__main__":
    name, device, width, batch = sys.argv[1:]
    torch.set_num_threads(1)
    sizes = {"batch_size": int(batch), "policy_kwargs": {"net_arch": [int(width)] * 2}}
    model = SAC("MlpPolicy", stamped_env(name), gradient_steps=100, device=device, **sizes)
    model.critic.optimizer.register_step_post_hook(lambda *_: own_stamps("updates").add_now())
    model.learn(10**9)
