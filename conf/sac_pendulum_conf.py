"""sac_pendulum.gin as a Python conf: SAC learns Pendulum while the unroller steps it at 100 Hz."""

import alf_async as alf
from alf_async.algorithms import SacAlgorithm

hidden_sizes = (64, 64)

alf.config("create_environment", env_name="Pendulum-v1")

alf.config(
    "TrainerConfig",
    algorithm_ctor=SacAlgorithm,
    async_unroll=True,
    unroll_step_interval=1 / 100,  # seconds
    num_env_steps=6000,
    initial_collect_steps=1000,
    mini_batch_size=128,
    mini_batch_length=3,  # 2-step returns
)

alf.config(
    "SacAlgorithm",
    actor_hidden_sizes=hidden_sizes,
    critic_hidden_sizes=hidden_sizes,
    critic_layer_norm=True,
    gamma=0.98,
    learning_rate=2e-3,
    final_learning_rate=2e-4,
    initial_temperature=1.0,
    target_update_tau=0.02,
)
