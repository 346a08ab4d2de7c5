"""Checks a device setting."""

import torch

from alf_async.core.errors import ConfError


def find_device(name: str, setting: str) -> torch.device:
    """The name 'auto' stands for CUDA if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        (one := torch.ones(1, device=name)).add(one).item()  # some devices hold tensors, and compute nothing
        return one.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise ConfError(
            f"{setting} is {name!r}, which torch cannot use here: {reason}. Try 'cpu'.", setting=setting
        ) from None
