"""Reads signatures and annotations, even if they hold names that are imported only for type checking."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):  # there, reading an annotation evaluates it
    from annotationlib import Format, get_annotations

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def own_annotations(cls: type) -> dict[str, Any]:
        return get_annotations(cls, format=Format.FORWARDREF)

else:
    signature, own_annotations = inspect.signature, inspect.get_annotations


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in signature(function).parameters
    except (TypeError, ValueError):  # native code, without a signature
        return False


__all__ = ["has_parameter", "own_annotations", "signature"]
