"""A graph keeps its gradients to itself. This refuses a method that shares them with its caller."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm
from alf_async.core.nest import Nest, leaves
from alf_async.training.compiling.state import NotCompilableError


def require_whole_steps(algorithm: OffPolicyAlgorithm, method: str, run: Callable[[], Nest]) -> Nest:
    """Returns `run()`. Check two calls: the first meets the caller's gradients, and the second its own."""
    weights: list[torch.Tensor] = [weight for weight in algorithm.parameters() if weight.requires_grad]
    left = {
        each: (each.grad, each.grad._version) for each in weights if each.grad is not None and each.grad.any()
    }
    uncleared: set[torch.Tensor] = set()
    reached: set[torch.Tensor] = set()
    stepped: set[torch.Tensor] = set()

    def before_adding(weight: torch.Tensor, _: torch.Tensor) -> None:
        gradient, version = left[weight]
        if weight.grad is gradient and gradient._version == version:
            uncleared.add(weight)
        elif weight not in reached:  # torch.autograd.grad comes here too, and adds nothing.
            uncleared.discard(weight)

    def before_stepping(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        stepped.update(own := _of(optimizer))
        if not own & reached and any(weight.grad is left[weight][0] for weight in own & left.keys()):
            raise NotCompilableError(
                f"{method} uses gradients that it has not computed. Call backward() in it"
            )

    with contextlib.ExitStack() as hooks:
        for weight in weights:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(reached.add))
        for weight in left:
            hooks.enter_context(weight.register_hook(partial(before_adding, weight)))
        for optimizer in algorithm.optimizers.values():
            hooks.enter_context(optimizer.register_step_pre_hook(before_stepping))
        result = run()
    # Of what `update` returns, the trainer only reads the values.
    if method != "update" and any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in leaves(result)):
        raise NotCompilableError(
            f"{method} returns a tensor that needs gradients. Call backward() in it, and detach its results"
        )
    if any(reached & _of(optimizer) - stepped for optimizer in algorithm.optimizers.values()):
        raise NotCompilableError(
            f"{method} leaves gradients for an optimizer that it does not step. Freeze those weights in it"
        )
    if uncleared & reached & stepped:
        raise NotCompilableError(
            f"{method} adds to gradients from before its call. Call zero_grad() in it, before backward()"
        )
    return result


def _of(optimizer: Any) -> set[torch.Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
