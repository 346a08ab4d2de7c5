"""Knows the types of messages, builds messages, and reads numbers, scans and images out of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.spaces import Array
from alf_async.core.validation import nearest

_DTYPES = {"byte": "int8", "char": "uint8"}  # The other basic types have NumPy's names.
# Each encoding has its type, its channels, and those of them that are red, green and blue.
_PICTURES = {
    **{
        name: ("u1", len(name) - 1, [name.index(each) for each in "rgb"])
        for name in ("rgb8", "bgr8", "rgba8", "bgra8")
    },
    "mono8": ("u1", 1, [0, 0, 0]),
}
_DEPTHS = {"16UC1": ("u2", 0.001), "mono16": ("u2", 0.001), "32FC1": ("f4", 1.0)}  # with metres for each unit


class MessageTypes:
    """Holds ROS 2's standard types, and a user's own from files such as my_package/msg/Grip.msg."""

    def __init__(self, files: Sequence[str]) -> None:
        self.store = get_typestore(Stores.ROS2_JAZZY)
        for path in map(from_start, files):
            if path.parent.name != "msg" or not path.is_file():
                raise ConfError(f"Ros2Env.message_files has {path}, which is no file PACKAGE/msg/NAME.msg.")
            try:
                name = f"{path.parent.parent.name}/msg/{path.stem}"
                self.store.register(get_types_from_msg(path.read_text("utf-8-sig"), name))
            except (TypesysError, UnicodeError) as error:
                raise ConfError(f"{path} is no definition of a message: {error}") from None

    def full_name(self, name: str) -> str:
        """Takes `sensor_msgs/msg/Imu`, `sensor_msgs/Imu`, or `Imu` if only one package has that."""
        forms = {
            full: (full, full.replace("/msg/", "/"), full.rpartition("/")[2]) for full in self.store.fielddefs
        }
        found = [full for full in forms if name in forms[full]]
        if len(found) != 1:
            hint = nearest(name, found or [form for each in forms.values() for form in each])
            raise ConfError(f"The type {name!r} is not known. Give your own in Ros2Env.message_files.{hint}")
        return found[0]

    def fields(self, name: str) -> dict[str, Any]:
        return dict(self.store.fielddefs[self.full_name(name)][1])

    def numbers(self, name: str, prefix: str = "") -> Iterator[tuple[str, int | None]]:
        """Yields the path of each field of numbers, with their count, or None if that may vary."""
        for field, (node, detail) in self.fields(name).items():
            if node == Nodetype.NAME and field not in ("header", "layout"):
                yield from self.numbers(detail, f"{prefix}{field}.")
            elif node == Nodetype.BASE and detail[0] != "string":
                yield prefix + field, 1
            elif node in (Nodetype.ARRAY, Nodetype.SEQUENCE) and _dtype(detail[0]):
                yield prefix + field, detail[1] if node == Nodetype.ARRAY else None

    def build(self, name: str, values: Mapping[str, Any]) -> Any:
        """A key of `values` is a field or a path with dots. Whatever it leaves out is zero or empty."""
        fields, nested = self.fields(name), dict[str, Any]()
        for path, value in values.items():
            field, _, rest = path.partition(".")
            if field not in fields:
                raise ConfError(f"{name} has no field {field!r}. It has {', '.join(fields)}.")
            nested[field] = {**nested.get(field, {}), rest: value} if rest else value
        built = {field: self._value(kind, nested.get(field)) for field, kind in fields.items()}
        return self.store.types[name](**built)

    def _value(self, kind: tuple[Nodetype, Any], value: Any) -> Any:
        node, detail = kind
        if node == Nodetype.NAME:
            return self.build(detail, value or {})
        if node == Nodetype.BASE:
            dtype = _dtype(kind)
            return _numbers(0 if value is None else value, dtype).item() if dtype else value or ""
        kind, length = detail
        if value is None:
            value = [0 if _dtype(kind) else None] * (length if node == Nodetype.ARRAY else 0)
        return (
            _numbers(value, dtype) if (dtype := _dtype(kind)) else [self._value(kind, each) for each in value]
        )


def _dtype(kind: tuple[Nodetype, Any]) -> str | None:
    node, detail = kind
    return _DTYPES.get(detail[0], detail[0]) if node == Nodetype.BASE and detail[0] != "string" else None


def _numbers(values: Any, dtype: str) -> Array:
    return np.asarray(values if dtype.startswith("float") else np.rint(values)).astype(dtype)


def nearest_ranges(scan: Any, sectors: int) -> Array:
    """Returns the nearest echo in each sector. REP 117 has -inf for too near, and +inf or NaN for no echo."""
    if len(ranges := scan.ranges) < sectors:
        raise ValueError(f"has {len(ranges)} beams, fewer than its shape of {sectors}")
    is_echo = (ranges >= scan.range_min) & (ranges <= scan.range_max)
    ranges = np.where(is_echo, ranges, np.where(ranges == -np.inf, scan.range_min, scan.range_max))
    return np.minimum.reduceat(ranges, np.arange(sectors) * len(ranges) // sectors).astype(np.float32)


def pixels(image: Any, shape: Sequence[int]) -> Array:
    """Returns RGB for a shape [height, width, 3], or metres for [height, width], from the nearest pixels."""
    if image.encoding not in (known := _PICTURES if len(shape) == 3 else _DEPTHS):
        raise ValueError(
            f"has the encoding {image.encoding}, and a shape of {tuple(shape)} takes {', '.join(known)}"
        )
    dtype, channels, order = _PICTURES.get(image.encoding) or (_DEPTHS[image.encoding][0], 1, [0])
    lines = image.data.reshape(image.height, image.step)[:, : image.width * channels * int(dtype[1])]
    rows, columns = (
        (np.arange(new) * 2 + 1) * old // (2 * new)
        for new, old in zip(shape, (image.height, image.width), strict=False)
    )
    values = np.ascontiguousarray(lines[rows]).view("<>"[bool(image.is_bigendian)] + dtype)
    values = values.reshape(shape[0], image.width, channels)[:, columns][:, :, order]
    if len(shape) == 3:
        return values
    return np.nan_to_num(values[:, :, 0] * np.float32(_DEPTHS[image.encoding][1]), posinf=0, neginf=0)
