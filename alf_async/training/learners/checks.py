"""Checks what an algorithm hands to the trainer, so that a mistake is named where it is made."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from alf_async.algorithms.algorithm import Algorithm, Metrics, Update
from alf_async.core.errors import ConfError


def checked_update(algorithm: Algorithm, update: Any) -> Update:
    """Checks what `update` returned."""
    method = f"{type(algorithm).__name__}.update"
    if not isinstance(update, Update):
        raise ConfError(
            f"{method} returned {type(update).__name__}. It must return Update(metrics), "
            "with Update from alf_async.algorithms."
        )
    _check_metrics(method, update.metrics)
    return update


def checked_steps(algorithm: Algorithm, steps: Any) -> Iterator[Metrics]:
    """Checks what `learn` yields."""
    method = f"{type(algorithm).__name__}.learn"
    if not isinstance(steps, Iterator):
        raise ConfError(
            f"{method} returned {type(steps).__name__}. It must yield its metrics after each gradient step."
        )
    for metrics in steps:
        _check_metrics(method, metrics)
        yield metrics


def _check_metrics(method: str, metrics: Any) -> None:
    if not isinstance(metrics, Mapping):
        raise ConfError(
            f"{method} gave {type(metrics).__name__} as its metrics. "
            'Give a dict of scalars by name, such as {"loss": loss.detach()}, or {} for none.'
        )
    for name, value in metrics.items():
        shape = getattr(value, "shape", None)  # not the value itself, for which a GPU would have to finish
        if shape is None and not isinstance(value, Real):
            raise ConfError(
                f"{method} gave the metric {name!r} as {type(value).__name__}. "
                "Give a scalar tensor or a number."
            )
        if shape and math.prod(shape) != 1:
            raise ConfError(
                f"{method} gave the metric {name!r} with the shape {tuple(shape)}. "
                "Reduce it to a scalar, for instance with .mean()."
            )
