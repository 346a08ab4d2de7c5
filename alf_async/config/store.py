"""Decides which binding wins, checks it, writes it to gin's store and remembers where it came from."""

import dataclasses
import enum
import itertools
import sys
from typing import Any, NamedTuple

import gin
from gin.config import ConfigurableReference

from alf_async.config import registry
from alf_async.config.errors import (
    MOST_MACRO_USES,
    LocatedError,
    TooLarge,
    located,
    require_modest,
    require_shallow,
    value_budget,
)
from alf_async.config.gin_syntax import Call, Macro, Reference, leaves, map_leaves
from alf_async.core.errors import ConfError
from alf_async.core.validation import checked, nearest


class Priority(enum.IntEnum):
    """Decides between two bindings of one parameter. The higher priority wins."""

    NORMAL = 0  # Of two such bindings, the last one wins.
    FIXED = 1  # `pre_config` and `mutable=False` give this priority. The first such binding wins.
    OVERRIDE = 2  # The command line gives this priority. The last such binding wins.


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One value that a conf gives to a parameter or a macro, and the place where it does so."""

    name: str  # `scope/Configurable.parameter`, or a macro's name
    value: Any
    origin: str
    priority: Priority = Priority.NORMAL
    order: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, -self.order if self.priority is Priority.FIXED else self.order


class Key(NamedTuple):
    """A parameter of a configurable in one scope, as gin's store names it."""

    scope: str
    selector: str
    parameter: str


def look_up(name: str) -> tuple[Key, registry.Entry]:
    """Resolve `scope/Configurable.parameter`, or raise ConfError with the nearest valid name."""
    scope, _, unscoped = name.rpartition("/")
    configurable, _, parameter = unscoped.rpartition(".")
    if not configurable:
        fix = _nearest_setting_or_macro(parameter, macros=set())
        raise ConfError(f"{name!r} needs the form 'Configurable.parameter'.{fix}")
    entry = registry.find(configurable)
    entry.annotation(parameter)
    return Key(scope, entry.selector, parameter), entry


class Store:
    """The bindings of the conf in force."""

    def __init__(self) -> None:
        # Code declares these when it is imported, so they outlive any one conf.
        self.declared_scopes: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self.loading = False
        self._bindings: list[Binding] = []  # It includes those that have lost to others.
        self._provisional: list[Binding] = []  # These may depend on what the conf defines later.
        self._winners: dict[Key, Binding] = {}
        self._macros: dict[str, Binding] = {}
        self._used_macros: set[str] = set()
        self._supplied: set[tuple[str, str]] = set()
        self._sizes: dict[str, tuple[int, int]] = {}

    def define_macro(self, macro: Binding) -> None:
        self._bindings.append(macro)
        self._sizes = {}
        if macro.name not in self._macros or macro.rank > self._macros[macro.name].rank:
            self._macros[macro.name] = macro

    def bind(self, binding: Binding) -> None:
        """Check a binding and put it in force. One with a macro waits for the macro's last value."""
        with located(binding.origin):
            require_modest(binding.value)
        if any(isinstance(leaf, Macro) for leaf in leaves(binding.value)):
            with located(binding.origin):
                look_up(binding.name)
            self.bind_ahead(binding)
        else:
            self._bindings.append(binding)
            self._place(binding)
            self.settle()

    def bind_ahead(self, binding: Binding) -> None:
        """Take a binding whose configurable, references or macros the conf may define further down."""
        with located(binding.origin):
            require_modest(binding.value)
        self._bindings.append(binding)
        self._provisional.append(binding)
        if len(self._provisional) > MOST_MACRO_USES:
            raise TooLarge(
                f"Over {MOST_MACRO_USES} settings use macros or are overrides, which is the limit."
            )
        self.settle()

    def settle(self, name: tuple[str, str] | None = None) -> None:
        """Puts in force those provisional bindings for which everything is defined by now.

        `name` is the selector and parameter that is about to be read. If a binding of it cannot be put in
        force, that raises.
        """
        for binding in self._provisional:
            key = None
            try:
                key, _ = look_up(binding.name)
                self._place(binding)
            except ConfError:
                if key and key[1:] == name:
                    raise

    def finish(self) -> None:
        """Make the checks that need the whole conf."""
        for binding in self._provisional:
            self._place(binding)
        self._provisional.clear()
        for key, binding in self._winners.items():
            with located(binding.origin):
                self._check_complete(key, binding)
        self._check_macros_are_used()
        self._check_scopes_are_entered()

    def note_supplied(self, selector: str, parameter: str) -> None:
        """Notes that a call is about to take this parameter's bound or default value."""
        if self.loading or self._provisional:
            self.settle((selector, parameter))
        if self.loading:
            self._supplied.add((selector, parameter))

    def was_supplied(self, key: Key) -> bool:
        """Tells whether a call made while this conf loads has already taken the parameter's value."""
        return self.loading and (key.selector, key.parameter) in self._supplied

    def origin(self, key: Key) -> str | None:
        """Returns the place that set the value which `key` has in its scope."""
        for scope in reversed(_enclosing_scopes(key.scope)):
            if winner := self._winners.get(key._replace(scope=scope)):
                return winner.origin
        return None

    def macro_value(self, name: str) -> Any:
        self._used_macros.add(name)
        return self._resolved(Macro(name))

    def _place(self, binding: Binding) -> None:
        """Checks a binding and writes it to gin's store, unless a stronger one is there."""
        with located(binding.origin):
            key, entry = look_up(binding.name)
            value = self._resolved(binding.value)
        if value is not registry.REQUIRED:
            with located(self._blamed(binding)):
                value = checked(f"{entry.name}.{key.parameter}", value, entry.annotation(key.parameter))
        if self._is_outranked(key, binding):
            return
        # gin prefers the narrowest scope, so weaker bindings in narrower scopes have to go.
        for scope in registry.scopes_binding(key.selector, key.parameter):
            rival_key = key._replace(scope=scope)
            rival = self._winners.get(rival_key)
            priority = rival.priority if rival else Priority.NORMAL
            if key.scope in _enclosing_scopes(scope) and priority < binding.priority:
                registry.unbind(*rival_key)
                self._winners.pop(rival_key, None)
        gin.bind_parameter(key, value)
        self._winners[key] = binding

    def _is_outranked(self, key: Key, binding: Binding) -> bool:
        for scope in _enclosing_scopes(key.scope):
            rival = self._winners.get(key._replace(scope=scope))
            if (
                rival
                and rival.rank > binding.rank
                and (scope == key.scope or rival.priority > binding.priority)
            ):
                return True
        return False

    def _blamed(self, binding: Binding) -> str:
        """Returns the binding's origin, followed by those of the macros that gave it its value."""
        names = dict.fromkeys(leaf.name for leaf in leaves(binding.value) if isinstance(leaf, Macro))
        macros = [f"%{name} (from {self._macros[name].origin})" for name in names if name in self._macros]
        return f"{binding.origin}: with {', '.join(macros)}" if macros else binding.origin

    def _size(self, value: Any, expanding: tuple[str, ...] = ()) -> tuple[int, int]:
        """Counts the values and the levels that `value` would have with its macros written out.

        It does not write them out, since that could exhaust the memory. A macro counts as a level.
        """
        if type(value) in (list, tuple, dict):
            parts = [
                self._size(item, expanding) for item in (value.items() if type(value) is dict else value)
            ]
            levels = max((levels for _, levels in parts), default=0) + (type(value) is not dict)
            return 1 + sum(count for count, _ in parts), levels
        if not isinstance(value, Macro) or value.name in expanding or value.name not in self._macros:
            return 1, 0
        if value.name not in self._sizes:
            require_shallow(len(expanding), "Macros")
            count, levels = self._size(self._macros[value.name].value, (*expanding, value.name))
            self._sizes[value.name] = count, levels + 1
        return self._sizes[value.name]

    def _resolved(self, value: Any, expanding: tuple[str, ...] = ()) -> Any:
        """Returns `value` with its macros written out and its references looked up."""
        if not expanding:
            try:
                count, levels = self._size(value)
            except RecursionError:
                count, levels = 0, sys.maxsize
            require_shallow(levels, "Macros and brackets")
            value_budget().spend(count)

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Reference):
                return _resolved_reference(leaf)
            if not isinstance(leaf, Macro):
                return leaf
            if leaf.name in expanding:
                circle = " -> ".join(f"%{name}" for name in (*expanding, leaf.name))
                raise ConfError(f"Macros refer to each other in a circle: {circle}. Give one a value.")
            if macro := self._macros.get(leaf.name):
                with located(macro.origin):
                    return self._resolved(macro.value, (*expanding, leaf.name))
            return self._constant(leaf.name)

        return map_leaves(resolve, value)

    def _constant(self, name: str) -> Any:
        matches = [value for full, value in registry.constants().items() if f".{full}".endswith(f".{name}")]
        if len(matches) > 1:
            raise ConfError(f"%{name} is ambiguous. Put its module in front.")
        if not matches:
            fix = nearest(name, self._macros) or f" Define it with a line such as: {name} = 1"
            raise ConfError(f"The macro %{name} is not defined.{fix}")
        return matches[0]

    def _check_complete(self, key: Key, binding: Binding) -> None:
        value = gin.query_parameter(f"{key.scope}/{key.selector}.{key.parameter}".lstrip("/"))
        if value is registry.REQUIRED:
            raise ConfError(f"{binding.name} is marked as required. Give it a value.")
        for call in leaves(value):
            if isinstance(call, Call) and (missing := _missing_arguments(call.name)):
                raise ConfError(
                    f"{call} is called without a value for {', '.join(missing)}."
                    f" To pass it on uncalled, drop the parentheses: @{call.name}"
                )

    def _leaves_of_kind(self, kind: type) -> list[Any]:
        # Bindings that lost count too: an override must not turn the rest of the conf into an error.
        return [
            leaf for binding in self._bindings for leaf in leaves(binding.value) if isinstance(leaf, kind)
        ]

    def _check_macros_are_used(self) -> None:
        used = self._used_macros | {macro.name for macro in self._leaves_of_kind(Macro)}
        for name, macro in self._macros.items():
            if name not in used:
                fix = _nearest_setting_or_macro(name, used) or f" Use it as %{name}, or remove it."
                raise LocatedError(
                    f"{macro.origin}: {name!r} has no dot, so it defines a macro, and nothing uses it.{fix}"
                )

    def _check_scopes_are_entered(self) -> None:
        referenced = {
            reference.scoped_name.rpartition("/")[0] for reference in self._leaves_of_kind(Reference)
        }
        entered = {scope for path in referenced for scope in _enclosing_scopes(path)} | {""}
        for key, binding in self._winners.items():
            # Code can enter a declared scope anywhere along the path.
            path = "/".join(part for part in key.scope.split("/") if part not in self.declared_scopes)
            if key.scope not in entered and path not in entered:
                fix = nearest(key.scope, entered | self.declared_scopes) or (
                    f" Refer to something as @{key.scope}/Name or, if your code enters the scope itself,"
                    f" call alf_async.config.declare_scope({key.scope!r})."
                )
                raise LocatedError(f"{binding.origin}: Nothing runs in the scope {key.scope!r}.{fix}")


def _enclosing_scopes(scope: str) -> list[str]:
    """Lists a scope after all those around it: 'a/b' gives '', 'a' and 'a/b'."""
    parts = scope.split("/") if scope else []
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]


def _resolved_reference(reference: Reference) -> Any:
    registry.find(reference.scoped_name.rpartition("/")[2])
    target = ConfigurableReference(reference.scoped_name, evaluate=False).scoped_configurable_fn
    return Call(reference.scoped_name, target) if reference.is_call else target


def _missing_arguments(scoped_name: str) -> list[str]:
    """Lists the required parameters of a configurable that no binding sets, in any scope."""
    entry = registry.find(scoped_name.rpartition("/")[2])
    return [
        name
        for name, parameter in entry.parameters.items()
        if parameter.default is registry.REQUIRED
        and not any(registry.scopes_binding(selector, name) for selector in entry.lineage)
    ]


def _nearest_setting_or_macro(word: str, macros: set[str]) -> str:
    """Suggest the `Configurable.parameter` or the macro that a name without a dot was meant to be."""
    settings = [(name, f"{entry.name}.{name}") for entry in registry.entries() for name in entry.parameters]
    # The macros come last, so that a macro wins where only the case differs.
    settings += [(name, name) for name in macros]
    hint = nearest(word.rpartition("/")[2], [name for name, _ in settings])
    meant = [repr(setting) for name, setting in settings if repr(name) in hint]
    return f" Did you mean {' or '.join(meant)}?" if meant else ""


STORE = Store()
