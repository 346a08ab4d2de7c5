"""The floor of XQC's update: its matrix products and nothing else, on one thread, over and over.

They run through torch, or with `--compiled` through the kernels that a compiled update uses.
"""

import sys

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from alf_async.algorithms import Batch, OffPolicyAlgorithm, Task, XqcAlgorithm
from alf_async.training.compiling.updates import CompiledUpdates
from compare.envs import bare_env
from compare.stamps import own_stamps

_UPDATES = 2  # Only every second one has the actor's products.


class Listing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.factors: list[list[torch.Tensor]] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.factors.append([factor.detach() for factor in args[-2:]])
        return operator(*args, **kwargs or {})


class Products(OffPolicyAlgorithm):
    compiled_methods = ("update",)

    def __init__(self, env_name: str) -> None:
        super().__init__()
        env, self.unused = bare_env(env_name), nn.Parameter(torch.zeros(1))
        xqc = XqcAlgorithm(Task(env.observation_space, env.action_space))
        size = xqc.trainer_defaults["mini_batch_size"]
        seen, action = (torch.randn(size, *each.shape) for each in (env.observation_space, env.action_space))
        with Listing() as listing:
            for _ in range(_UPDATES):
                xqc.update(Batch(seen, action, torch.zeros(size), torch.ones(size), seen, torch.ones(size)))
        # Products of the same form share their factors, so that those stay in the cache.
        shared: dict[str, list[torch.Tensor]] = {}
        self.factors = [
            shared.setdefault(str([(each.shape, each.stride()) for each in pair]), pair)
            for pair in listing.factors
        ]

    def make_optimizers(self) -> dict:
        return {}

    def update(self) -> torch.Tensor:
        firsts = [(left @ right).view(-1)[:1].clone() for left, right in self.factors]
        return torch.cat(firsts)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    products = Products(sys.argv[1])
    if "--compiled" in sys.argv:
        CompiledUpdates(products)
    while True:
        products.update()
        for _ in range(_UPDATES):
            own_stamps("updates").add_now()
