"""Seeding for code that takes no generator."""

import random

import numpy as np


def seed_global_generators(seed: int) -> None:
    """Many envs draw from `random` or `np.random` rather than from their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
