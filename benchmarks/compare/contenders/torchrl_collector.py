"""TorchRL's async collector, set up as in its own `sac-async.py`.

One collector process is started in the background and writes into a shared replay buffer, and the learner
samples from that, with `SACLoss` where it trains. The networks have our sizes, and the cameras' encoder
is the very same class. Nothing is compiled, for either side.

Where there is a choice, it gets the easier job. It has no clock, so the env lends it ours. Weights are sent
once a second, not after each update. It saves nothing to disk. With no learner there is no replay buffer
either, and batches are only received. Handing over a batch holds up the collector, so batches are as long as
the learner can bear: 200 steps, as in the collector's docs, or one second of the cameras.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from compare.envs import Cameras, Paced, bare_env, stamped_env
from compare.stamps import own_stamps

_FRAMES_PER_BATCH = {"Idle": 200, "Cameras": 50, "CartPole": 1000}
_REPLAY_STEPS = {"Idle": 1_000_000, "Cameras": 1000}
_WEIGHTS_SECONDS = 1.0

_mlp = partial(MLP, activation_class=nn.ReLU)


class CameraEncoder(nn.Module):
    def __init__(self) -> None:
        from alf_async.networks import make_encoder

        super().__init__()
        self.encoder = make_encoder(Cameras.observation_space)

    def forward(self, front: torch.Tensor, wrist: torch.Tensor) -> torch.Tensor:
        return self.encoder({"front": front, "wrist": wrist}).reshape(*front.shape[:-3], -1)


def make_env(name: str, stamped: bool = True) -> EnvBase:
    env = Paced(stamped_env(name)) if stamped else bare_env(name)
    return GymWrapper(env, categorical_action_encoding=True, device="cpu")


def make_actor(name: str, env: EnvBase) -> ProbabilisticActor:
    sampling = partial(ProbabilisticActor, default_interaction_type=InteractionType.RANDOM)
    if name == "CartPole":
        module = TensorDictModule(_mlp(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
        return sampling(module, ["logits"], distribution_class=torch.distributions.Categorical)
    if name == "Cameras":
        cameras = CameraEncoder()
        inputs, first = (
            cameras.encoder.output_size,
            [TensorDictModule(cameras, ["front", "wrist"], ["features"])],
        )
    else:
        inputs, first = env.observation_spec["observation"].shape[0], []
    head = nn.Sequential(
        _mlp(inputs, 2 * env.action_spec.shape[0], num_cells=[256, 256]), NormalParamExtractor()
    )
    module = TensorDictModule(head, ["features" if first else "observation"], ["loc", "scale"])
    if first:
        module = TensorDictSequential(*first, module)
    return sampling(module, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)


def make_sac_update(actor: ProbabilisticActor, env: EnvBase, device: str) -> Callable[[TensorDictBase], None]:
    inputs = env.observation_spec["observation"].shape[0] + env.action_spec.shape[0]
    critic = ValueOperator(_mlp(inputs, 1, num_cells=[256, 256]), in_keys=["action", "observation"])
    loss = SACLoss(actor, critic.to(device), num_qvalue_nets=2, loss_function="l2").to(device)
    loss.make_value_estimator(gamma=0.99)
    targets, optimizer = SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), 3e-4)

    def update(batch: TensorDictBase) -> None:
        losses = loss(batch)
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()

    return update


def main(name: str, device: str) -> None:
    env = make_env(name, stamped=False)
    acting = make_actor(name, env)
    make_collector = partial(
        Collector,
        partial(make_env, name),
        acting,
        num_collectors=1,
        sync=False,
        frames_per_batch=_FRAMES_PER_BATCH[name],
        auto_register_policy_transforms=False,
    )
    if name == "CartPole":
        for _ in make_collector():
            pass

    replay = TensorDictReplayBuffer(
        storage=LazyTensorStorage(_REPLAY_STEPS[name]), batch_size=256, shared=True
    )
    collector = make_collector(replay_buffer=replay, extend_buffer=True)
    collector.start()
    actor = make_actor(name, env).to(device)
    update = make_sac_update(actor, env, device) if name == "Idle" else None
    while not replay.write_count:
        time.sleep(0.01)
    updates, sent_at = own_stamps("updates"), 0.0
    while True:
        batch = replay.sample().to(device)
        updates.add_now()
        if update:
            update(batch)
        if time.monotonic() > sent_at + _WEIGHTS_SECONDS:
            collector.update_policy_weights_(TensorDict.from_module(actor).data.cpu())
            sent_at = time.monotonic()


if __name__ == "__main__":
    main(*sys.argv[1:])
