"""Nests: dicts and tuples, to any depth, whose leaves are arrays, tensors or spaces."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Nest: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]


def map_nest(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Applies `function` to each leaf of `nest` and to the leaves at the same place in `others`."""
    return map_with_path(lambda path, leaf: function(leaf, *(pick(other, path) for other in others)), nest)


def map_with_path(function: Callable[[Path, Any], Any], nest: Nest, path: Path = ()) -> Nest:
    if isinstance(nest, Mapping):
        return {key: map_with_path(function, child, (*path, key)) for key, child in nest.items()}
    if isinstance(nest, tuple):
        children = [map_with_path(function, child, (*path, index)) for index, child in enumerate(nest)]
        return type(nest)(*children) if hasattr(nest, "_fields") else tuple(children)
    return function(path, nest)


def leaves_with_paths(nest: Nest, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(nest, Mapping | tuple):
        for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from leaves_with_paths(child, (*path, key))
    else:
        yield path, nest


def leaves(nest: Nest) -> list[Any]:
    if isinstance(nest, tuple):
        return [leaf for child in nest for leaf in leaves(child)]
    return leaves(tuple(nest.values())) if isinstance(nest, Mapping) else [nest]


def pick(nest: Nest, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def path_name(root: str, path: Path) -> str:
    """Returns the name of a leaf, such as `observation/arm/0`."""
    return "/".join([root, *map(str, path)])
