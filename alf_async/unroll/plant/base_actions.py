"""The base policy: a controller that answers every row first, so that the learner only has to correct it."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import space_nest
from alf_async.core.steps import StepType
from alf_async.core.validation import has_parameter
from alf_async.unroll.plant.actions import nest_reader, row_reader
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.gate import nest_writer


class Base(abc.ABC):
    """Any kind of `base_policy`, in a form that can be sent to an unroller."""

    depends_on_timing = False  # if so, its stored actions cannot be computed again to compare them

    @abc.abstractmethod
    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        """Returns a controller for one env. Each call of it gives the action for what `row` then holds."""

    def on_plant(self, layout: Layout, row: Rows, calm_command: Nest) -> Callable[[], Nest]:
        """Returns a controller for a live env. `calm_command` holds views of that env's calm command."""
        return self(layout, row)


class CallableBase(Base):
    """A function of the observation, or a class of such callables."""

    def __init__(self, given: Callable[..., Any]) -> None:
        self._given = given

    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        act = kind = self._given
        while isinstance(kind, functools.partial):
            kind = kind.func
        if isinstance(kind, type):
            act = act()
        elif hasattr(act, "reset"):  # it has a state, which envs cannot share
            act = copy.deepcopy(act)
        reset, step_type = getattr(act, "reset", None), row["step_type"]
        read_observation = row_reader(layout, row, 0, "observation")
        is_told = "committed" in layout.env_info and has_parameter(act, "committed")
        told = {"committed": layout.view(row, "env_info")["committed"]} if is_told else {}

        def control() -> Nest:
            if reset and step_type.item() == StepType.FIRST:
                reset()
            return act(read_observation(), **(told and map_nest(lambda column: column[0].copy(), told)))

        return control


class CalmBase(Base):
    """Stands in where there is no controller, so that the plant is sent the calm command."""

    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        return nest_reader(space_nest(layout.action_space), Calm(layout, 1).commands(slice(None)), 0)

    def on_plant(self, layout: Layout, row: Rows, calm_command: Nest) -> Callable[[], Nest]:
        return nest_reader(space_nest(layout.action_space), calm_command, 0)


def as_base(given: Any) -> Base:
    return given if isinstance(given, Base) else CallableBase(given)


class BaseActions:
    """Fills the column `base_action`, checked and clipped like a policy's actions, if there is a base."""

    def __init__(self, base: Any, layout: Layout, rows: Rows, calm: Calm | None = None) -> None:
        each_row = [] if base is None else [rows[index : index + 1] for index in range(len(rows))]
        make = as_base(base)
        self._envs = [
            (
                row["sequence"],
                make.on_plant(layout, row, calm.commands(slice(index, index + 1)))
                if calm
                else make(layout, row),
                nest_writer("base_policy's action", layout, row, "base_action"),
            )
            for index, row in enumerate(each_row)
        ]
        self._answered: list[int | None] = [None] * len(each_row)  # sequence numbers

    def update(self) -> None:
        """Asks the base about each new row. It sees a row only once, since it may count or integrate."""
        for index, (sequence, control, write) in enumerate(self._envs):
            if (number := sequence.item()) != self._answered[index]:
                self._answered[index] = number
                write(control())

    def forget_sequences(self) -> None:
        """Makes the next rows count as new.

        Stored rows need this, as their numbers restart at each resume.
        """
        self._answered = [None] * len(self._envs)
