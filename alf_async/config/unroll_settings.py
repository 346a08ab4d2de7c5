"""Makes the unroller's options settings of a conf, under the names that CONF_NAMES gives them."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from alf_async.unroll.options import CONF_NAMES, UnrollOptions

Class = TypeVar("Class", bound=type)


def with_unroll_settings(configurable_name: str) -> Callable[[Class], Class]:
    """Goes below `@dataclass`, and adds a field for each option that belongs to this configurable."""

    def add_fields(cls: Class) -> Class:
        annotations = dict(cls.__annotations__)
        for field in dataclasses.fields(UnrollOptions):
            owner, _, setting = CONF_NAMES.get(field.name, "").partition(".")
            if owner == configurable_name:
                annotations[setting] = field.type
                setattr(cls, setting, field.default)
        cls.__annotations__ = annotations
        return cls

    return add_fields


def option_values(settings: object, group: Any) -> dict[str, Any]:
    """What `settings` holds for a group of options, by the options' own names."""
    names = [field.name for field in dataclasses.fields(group)]
    return {name: getattr(settings, CONF_NAMES[name].partition(".")[2]) for name in names}
