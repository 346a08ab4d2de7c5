"""Turns gymnasium spaces into nests of fixed-size arrays, compares and stores them, and recognises images."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_nest, path_name

Space: TypeAlias = spaces.Space[Any]
Array: TypeAlias = NDArray[Any]

NO_BOUND = 1e9  # a bound or range this large stands for "no limit", as does the largest value of a dtype
_SHOWN_DIFFERENCES = 8
FROM_GYM = (
    "alf_async takes envs of its successor, gymnasium. Port it, or `pip install shimmy` and let an "
    "env_factory return shimmy.GymV21CompatibilityV0(env=old_env), or GymV26CompatibilityV0 from gym 0.26 on."
)


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one leaf of one step, without a batch dimension."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def space_nest(space: Space, name: str = "space", path: Path = ()) -> Nest:
    """Turns Dict and Tuple spaces into plain dicts and tuples of the leaf spaces, in the space's order."""
    if isinstance(space, spaces.Dict):
        return {key: space_nest(child, name, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(space_nest(child, name, (*path, index)) for index, child in enumerate(space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    refuse_old_gym(space)
    raise ConfError(
        f"The env's {path_name(name, path)} is {space!r}, which is not an array of fixed size. Wrap the env "
        "so that it uses gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
    )


def refuse_old_gym(thing: object) -> None:
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(thing).__mro__):
        raise ConfError(f"The env is made with the old `gym` package. {FROM_GYM}")


def space_specs(space: Space, name: str = "space") -> Nest:
    return map_nest(
        lambda leaf: ArraySpec(tuple(leaf.shape), np.dtype(leaf.dtype).newbyteorder("=")),
        space_nest(space, name),
    )


def bounds(leaf: Space) -> tuple[Array, Array]:
    """The lowest and highest value of each element of a leaf space, both inclusive."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.Discrete):
        return np.asarray(leaf.start), np.asarray(leaf.start + (leaf.n - 1))
    if isinstance(leaf, spaces.MultiDiscrete):
        return leaf.start, leaf.start + (leaf.nvec - 1)
    assert isinstance(leaf, spaces.MultiBinary)
    return np.zeros(leaf.shape, leaf.dtype), np.ones(leaf.shape, leaf.dtype)


def in_order_of(model: Space | None, space: Space) -> Space:
    """Returns `space`, with the entries of its Dicts in the order that they have in `model`."""
    ordered: Any = copy.copy(space)
    if isinstance(space, spaces.Dict) and isinstance(model, spaces.Dict):
        keys = keys_in_order(model.spaces, space.spaces)
        ordered.spaces = {key: in_order_of(model.spaces.get(key), space[key]) for key in keys}
    elif isinstance(space, spaces.Tuple) and isinstance(model, spaces.Tuple) and len(space) == len(model):
        ordered.spaces = tuple(map(in_order_of, model.spaces, space.spaces))
    else:
        return space
    return cast(Space, ordered)


def keys_in_order(model: Collection[Any], keys: Collection[Any]) -> list[Any]:
    """Orders `keys` as in `model`. New keys take the places of those that are gone, or else come last."""
    new = [key for key in keys if key not in model]
    placed = [key if key in keys else new.pop(0) for key in model if key in keys or new]
    return placed + new


# Comparing spaces


def describe_spaces(observation_space: Space, action_space: Space) -> dict[str, str]:
    """Returns a line of text for each leaf, in order.

    Unlike `==` on spaces, it is exact and can be stored.
    """
    return {
        path_name(name, path): _describe_leaf(leaf)
        for name, space in [("observation", observation_space), ("action", action_space)]
        for path, leaf in leaves_with_paths(space_nest(space, name))
    }


def _describe_leaf(leaf: Space) -> str:
    low, high = (
        bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
        for bound in bounds(leaf)
    )
    return f"{_kind(leaf)} of {leaf.dtype} with shape {leaf.shape} from {low} to {high}"


def _kind(leaf: Space) -> str:
    kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return next(kind.__name__ for kind in kinds if isinstance(leaf, kind))


def differences(old: dict[str, str], new: dict[str, str], old_name: str, new_name: str) -> list[str]:
    """Returns a line for each entry on which two descriptions disagree, up to a limit."""
    lines = [
        f"{key}: {old.get(key, 'absent'):.300} in {old_name}, {new.get(key, 'absent'):.300} in {new_name}"
        for key in {**old, **new}
        if _binding(key, old.get(key)) != _binding(key, new.get(key))
    ]
    hidden = len(lines) - _SHOWN_DIFFERENCES
    return [*lines[:_SHOWN_DIFFERENCES], f"and {hidden} more"] if hidden > 0 else lines


def _binding(key: str, description: str | None) -> str | None:
    """Returns the part of an entry's description that must match.

    The bounds of a float observation are left out: a calibration may move them, and readings overshoot them
    anyway.
    """
    is_reading = key.startswith("observation") and str(description).startswith("Box of float")
    return str(description).partition(" from ")[0] if is_reading else description


def require_same_spaces(first: Any, other: Any) -> None:
    """Raises ConfError unless two objects have the same `observation_space` and `action_space`."""
    old, new = (describe_spaces(env.observation_space, env.action_space) for env in (first, other))
    if lines := differences(old, new, "the first env", "another"):
        raise ConfError("All envs must have the same spaces, and these differ:\n" + "\n".join(lines))
    if list(old) != list(new):  # their rows would be taken for each other's, byte by byte
        raise ConfError(
            f"All envs must list their entries in the same order, and the first has {list(old)!r:.300} where "
            f"another has {list(new)!r:.300}. Do not build a Dict space from a set."
        )


# Storing spaces


def encode_space(space: Space) -> dict[str, Any]:
    """Returns plain values for JSON, from which `decode_space` builds an equal space."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "items": [[key, encode_space(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "items": [encode_space(child) for child in space.spaces]}
    low, high = map(_encode_bound, bounds(space))
    return {"kind": _kind(space), "dtype": str(space.dtype), "shape": space.shape, "low": low, "high": high}


def _encode_bound(bound: Array) -> Any:
    if bound.size and (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    return np.where(np.isinf(bound), bound.astype(str), bound.astype(object)).tolist()  # JSON has no inf


def decode_space(encoded: dict[str, Any]) -> Space:
    kind = encoded["kind"]
    if kind == "Dict":
        return spaces.Dict([(key, decode_space(child)) for key, child in encoded["items"]])
    if kind == "Tuple":
        return spaces.Tuple(map(decode_space, encoded["items"]))
    shape, dtype = tuple(encoded["shape"]), encoded["dtype"]
    low, high = (np.full(shape, np.array(encoded[name], dtype)) for name in ("low", "high"))
    if kind == "Box":
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        # Older gymnasiums take no dtype here, and then it is always int64.
        return spaces.Discrete(
            int(high - low + 1), start=int(low), **({} if dtype == "int64" else {"dtype": dtype})
        )
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


# Images


class StackedImage(spaces.Box):
    """A stack of frames that remembers where its channels are, which a deep stack's shape does not show."""

    def __init__(self, low: Array, high: Array, channels_last: bool, is_guess: bool) -> None:
        super().__init__(low, high, dtype=low.dtype.type)
        self.channels_last, self.is_guess = channels_last, is_guess


class Features(spaces.Box):
    """The space of the features that a frozen encoder has made of an image."""


def black_and_white(space: spaces.Box) -> tuple[float, float]:
    """Returns the pixel values of black and white. They are 0 and 1 where the bounds are uninformative."""
    low, high = float(space.low.min()), float(space.high.max())
    return (low, high) if 0 < high - low < 2**16 else (0.0, 1.0)


def has_channels_last(space: spaces.Box, stated: bool | None = None) -> bool:
    """Goes by what the space remembers, then by what the user `stated`, and otherwise by the shape.

    An image of [H, W] has no channels.
    """
    if isinstance(space, StackedImage):
        return space.channels_last
    if len(space.shape) < 3:
        return False
    if stated is not None:
        return stated
    # Two equal neighbours are a square picture; otherwise the channels are the shorter end.
    first, middle, last = space.shape[-3:]
    if (first == middle) != (middle == last):
        return first == middle
    return last <= first


def height_and_width(shape: Sequence[int], channels_last: bool) -> tuple[int, int]:
    return (shape[-3], shape[-2]) if channels_last else (shape[-2], shape[-1])


def is_image(space: Space, channels_last: bool | None = None) -> bool:
    """Whether convolutions suit a space better than flattening it."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4) or 0 in space.shape:
        return False
    side = min(height_and_width(space.shape, has_channels_last(space, channels_last)))
    # A small matrix of floats is more likely a table of readings than a depth picture.
    return side >= (32 if len(space.shape) == 2 and space.dtype != np.uint8 else 8)


def named_box(ranges: Mapping[str, Sequence[float]]) -> spaces.Box:
    """Returns a vector whose elements have `names`, by which a dataset's are matched. They are not stored."""
    low, high = np.array([*ranges.values()], np.float32).reshape(-1, 2).T
    box = spaces.Box(low, high)
    box.names = list(ranges)  # type: ignore[attr-defined]
    return box
