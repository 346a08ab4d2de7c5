"""Who runs. Each module says how its contender is set up, and why."""

import sys

OURS = "ours"
NAMES = {
    OURS: "alf_async",
    "torchrl": "TorchRL",
    "queue": "Queue unroller",
    "sb3": "Stable-Baselines3",
    "rltools": "RLtools",
    "sample_factory": "Sample Factory",
    "plain_loop": "Plain torch loop",
    "products": "Its products alone, in torch",
    "compiled_products": "Its products alone, in our kernels",
    "bare_env": "The env alone",
    "empty_loop": "Empty loop",
    "busy_empty_loop": "Empty loop, other cores busy",
}
PACKAGES = {
    OURS: "alf_async",
    "torchrl": "torchrl",
    "sb3": "stable_baselines3",
    "rltools": "rltools",
    "sample_factory": "sample_factory",
}

_MODULES = {"torchrl": "torchrl_collector", "queue": "queue_unroller", "rltools": "rltools_sac"}


def peer_command(peer: str, env: str, device: str) -> list[str]:
    """The env decides the work: SAC on Idle, acting alone on CartPole, and sampling on Cameras."""
    return [sys.executable, "-m", f"{__name__}.{_MODULES.get(peer, peer)}", env, device]
