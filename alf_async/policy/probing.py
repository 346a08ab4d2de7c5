"""Tries a policy before the plant has moved, and so on observations that are made up."""

import copy
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from alf_async.core.errors import AlfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import bounds, space_nest
from alf_async.policy.call import PolicyCall, probe
from alf_async.policy.policy import Policy

_SAMPLES = 6
# What a policy raises for a value, as opposed to a shape or a name.
_FOR_A_VALUE = (ValueError, AssertionError, ArithmeticError, IndexError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]


class Probed(NamedTuple):
    state_specs: Nest  # of ArraySpec, for what it records
    info_specs: Nest
    observation: Nest | None  # a batch on which it ran


def probe_until_accepted(policy: Policy, layout: Layout, size: int, greedy: bool) -> Probed:
    """A policy may refuse some observations, as one with an action mask does if nothing is allowed."""
    errors = []
    for rows in _made_up_rows(layout, size):
        try:
            return Probed(*probe(policy, layout.time_step(rows), greedy), layout.view(rows, "observation"))
        except AlfError:
            raise
        except Exception as error:
            errors.append(error)
    if faults := [error for error in errors if not isinstance(error, _FOR_A_VALUE)]:
        raise faults[0]
    logging.getLogger("alf_async").warning(
        "The policy refuses made-up observations (%.200r), so it is first tried on a real one. It acts "
        "through torch, and the `info` of its AlgStep is not recorded.",
        errors[0],
    )
    call = PolicyCall(policy, layout.time_step(rows), greedy, torch.device("cpu"))
    return Probed(call.specs("recorded state", policy.recorded_state(call.initial_state())), (), None)


def _made_up_rows(layout: Layout, size: int) -> Iterator[Rows]:
    """Near 0, near 1, and then at random."""
    yield (rows := layout.example(size))
    leaves, columns = space_nest(copy.deepcopy(layout.observation_space)), layout.view(rows, "observation")
    map_nest(lambda leaf, column: np.copyto(column, np.clip(1, *bounds(leaf)), "unsafe"), leaves, columns)
    yield rows
    map_nest(lambda leaf: leaf.seed(0), leaves)
    for _ in range(_SAMPLES):
        map_nest(lambda leaf, column: np.copyto(column, leaf.sample(), "unsafe"), leaves, columns)
        yield rows
