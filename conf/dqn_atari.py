"""DQN on Atari with the usual preprocessing. Needs: pip install ale-py opencv-python-headless

It is sized for a GPU. Replay takes 2.1 GB, as each 84x84 frame is held once and stacked when it is sampled.
"""

from gymnasium.wrappers import AtariPreprocessing

import alf_async as alf
from alf_async.algorithms import DqnAlgorithm
from alf_async.transformers import FrameStacker, RewardClipping

alf.config(
    "create_environment",
    env_name="ale_py:ALE/Pong-v5",
    env_kwargs={"frameskip": 1},  # the wrapper skips frames
    wrappers=[AtariPreprocessing],
)

alf.config(
    "TrainerConfig",
    algorithm_ctor=DqnAlgorithm,
    data_transformer_ctor=[FrameStacker, RewardClipping],
    async_unroll=True,
    num_env_steps=2_000_000,
    initial_collect_steps=20_000,
    replay_buffer_length=300_000,
    priority_replay=True,
    mini_batch_size=32,
    experience_budget_gb=4,
    # One update for every four steps. The unroller waits when the queue is full.
    unroll_length=32,
    num_updates_per_train_iter=8,
    unroll_queue_size=128,
)

alf.config("ImageEncoder", output_size=512)

alf.config(
    "DqnAlgorithm",
    hidden_sizes=(256,),
    learning_rate=1e-4,
    huber_delta=1.0,
    target_update_tau=1.0,
    target_update_period=1000,  # updates
    final_epsilon=0.01,
    epsilon_decay_steps=200_000,
)
