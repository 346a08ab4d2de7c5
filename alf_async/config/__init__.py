"""Confs: `.gin` and `.py` files that set the parameters of configurables, on one gin store."""

from alf_async.config.decorator import configurable

__all__ = ["configurable"]
