import pytest
import torch


def require_device(name):
    """Skips without CUDA. "lazy" needs no hardware, yet refuses mixed devices as CUDA does."""
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if name == "lazy":
        try:
            torch.zeros(1, device="lazy")
        except RuntimeError:
            pytest.importorskip("torch._lazy.ts_backend").init()
