"""Small configurables for the tests of the conf system."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal

import gin

from alf_async import configurable
from alf_async.config import Range

PositiveInt, PositiveFloat = Annotated[int, Range(above=0)], Annotated[float, Range(above=0)]


@configurable
@dataclasses.dataclass(frozen=True)
class Kitchen:
    guests: PositiveInt = 2
    minutes: PositiveFloat = 1.0
    vegan: bool = False
    dish: str = "soup"
    heat: Literal["gas", "induction"] = "gas"
    shelves: tuple[PositiveInt, ...] = (1,)
    oven_ctor: Callable[..., Any] | None = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


@configurable
class Oven:
    def __init__(self, degrees: PositiveInt = 180, fan: bool = False):
        self.degrees, self.fan = degrees, fan


@configurable
def bake(dough, crust: str = "thin"):
    return dough, crust


@configurable("headcount")
def count_guests(result=4):
    return result


@gin.configurable
def plain_toaster(slices: PositiveInt = 2, oven=None):
    return slices, oven
