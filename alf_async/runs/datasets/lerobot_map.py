"""Says which of a LeRobot dataset's features holds each of the env's values.

LeRobot's conventions decide that for exports, and for reading wherever the user's map is silent.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, black_and_white, bounds, has_channels_last, is_image, space_nest
from alf_async.core.validation import nearest
from alf_async.runs.datasets.lerobot_files import (
    PICTURE_KINDS,
    Frame,
    LeRobotFiles,
    picture_facts,
    shows_depth,
)

REWARD, DONE, TRUNCATED, SUCCESS = "next.reward", "next.done", "next.truncated", "next.success"
IS_IDLE = "complementary_info.is_idle"  # Our exports add it, to say that nobody was at the controls.
JOINED = {"observation": "observation.state", "action": "action"}  # Several leaves share each of these.
SETTING = "TrainerConfig.prior_data_features"
NAMES = "names/"  # A key that begins with this lists a feature's elements in the env's order.

Reader: TypeAlias = Callable[[Frame], Any]
_PART = re.compile(r"(?P<feature>.*?)(\[(?P<start>-?\d+)?(?P<colon>:)?(?P<stop>-?\d+)?\])?", re.DOTALL)
_PER_METRE = {"m": 1, "mm": 1000}


class Leaf(NamedTuple):
    """One array of the env's observation or action, and its place among a dataset's features."""

    name: str  # its path, such as observation/arm/q
    space: Any
    own_feature: str  # the feature that holds it when it is not joined with others

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def key(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def column(self) -> str:
        """The column of the rows that holds it. An action is in the row that its step leads to."""
        return f"prev_{self.name}" if self.group == "action" else self.name

    @property
    def is_video(self) -> bool:
        return self.group == "observation" and _is_rgb(self.space)

    @property
    def is_joined(self) -> bool:
        """Tells whether it shares a feature with the other leaves of its group.

        Images do not, and LeRobot's policies read `observation.environment_state` apart from the robot's own
        state.
        """
        is_apart = is_image(self.space) or self.name == "observation/environment_state"
        return self.group == "action" or not is_apart

    @property
    def has_channels_first(self) -> bool:
        return is_image(self.space) and len(self.shape) == 3 and not has_channels_last(self.space)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def element_names(self) -> list[str]:
        return [f"{self.name}.{index}" for index in range(int(np.prod(self.shape)))]


def leaves_of(layout: Layout) -> list[Leaf]:
    """Lists the leaves of the observation and of the action, without those of size 0."""
    found = []
    for group, space in [("observation", layout.observation_space), ("action", layout.action_space)]:
        parts = {path: leaf for path, leaf in leaves_with_paths(space_nest(space)) if 0 not in leaf.shape}
        cameras = Counter(path[-1:] for path, leaf in parts.items() if _is_rgb(leaf))
        for path, leaf in parts.items():
            feature = ".".join([group, *map(str, path)]) if path else f"{group}.values"
            if group == "observation" and _is_rgb(leaf):
                keys = path[-1:] if cameras[path[-1:]] == 1 else path
                feature = f"observation.images.{'.'.join(map(str, keys))}" if path else "observation.image"
            found.append(Leaf(path_name(group, path), leaf, feature.replace("/", "_")))
    return found


def _is_rgb(leaf: Any) -> bool:
    if not (is_image(leaf) and leaf.dtype == np.uint8 and len(leaf.shape) == 3):
        return False
    return leaf.shape[2 if has_channels_last(leaf) else 0] == 3


class FeatureMap:
    """Makes `readers`, which take each leaf, the reward, the termination and `info` from a frame.

    What the user's map leaves out follows LeRobot's names. `differences` lists what does not fit the env.
    """

    def __init__(
        self, files: LeRobotFiles, given: Mapping[str, Any], leaves: list[Leaf], info: Mapping[str, Any]
    ) -> None:
        self._files, self._given, self._leaves = files, given, leaves
        self.readers: dict[str, Reader] = {}
        self.differences: list[str] = []
        self.by_position: set[str] = set()  # the features that may be read with no regard to their names
        infos = {f"info/{key}": spec.shape for key, spec in info.items()}
        known = [*(leaf.name for leaf in leaves), "reward", "terminated", *infos]
        for name, source in given.items():
            if name.startswith(NAMES):
                self._choose_elements(name.removeprefix(NAMES), source)
            elif name not in known:
                keys = f"Its keys are {known}, and {NAMES}FEATURE."
                raise ConfError(f"{SETTING} has the key {name!r}. {keys}" + nearest(name, known))
            elif not (isinstance(source, str) or callable(source)):
                raise ConfError(f"{SETTING} has {source!r} for {name!r}. Give a feature or a function.")
        for leaf in leaves:
            self._follow_names_of(leaf)
            if source := given.get(leaf.name) or self._own_feature(leaf):
                self._add(leaf.name, source, leaf.shape, leaf)
            elif places := self._places_by_name(leaf):
                self._add_part(leaf.name, JOINED[leaf.group], places, leaf.shape, leaf)
            elif self._is_alone(leaf):
                self._add(leaf.name, JOINED[leaf.group], leaf.shape, leaf)
            else:
                self.differences.append(f"{leaf.name}: no feature is known to hold it")
        has = files.features.__contains__
        usual = {"reward": has(REWARD) and REWARD, "terminated": next(filter(has, [DONE, SUCCESS]), None)}
        for name, shape in {"reward": (), "terminated": (), **infos}.items():
            if source := given.get(name) or usual.get(name):
                self._add(name, source, shape)
        if has(DONE) and has(TRUNCATED) and not given.get("terminated"):
            self.readers["terminated"] = lambda frame: frame[DONE].item() and not frame[TRUNCATED].item()

    def _choose_elements(self, feature: str, names: Any) -> None:
        files = self._files
        self._require_feature(feature, feature)
        if not isinstance(names, list | tuple) or not names or not {*names} <= {*files.names[feature]}:
            raise ConfError(
                f"{SETTING} has {names!r} for {NAMES + feature!r}. Give a list of the names that its "
                f"elements have in {files.folder}: {files.names[feature] or 'they have none'}."
            )
        files.choose_elements(feature, names)

    def _follow_names_of(self, leaf: Leaf) -> None:
        """A vector whose space names its elements takes those of the joined feature, in its own order."""
        feature, names = JOINED[leaf.group], getattr(leaf.space, "names", None)
        is_mapped = leaf.name in self._given or NAMES + feature in self._given
        stored = self._files.names.get(feature, [])
        # Names that are only numbered, as in our own exports, tell of no order.
        if (
            names
            and not is_mapped
            and not all(name.rstrip("]")[-1:].isdigit() and name not in names for name in stored)
        ):
            if missing := [name for name in names if name not in stored]:
                self.differences.append(
                    f"{leaf.name}: {feature} lacks {missing}. To take it in its stored order, map it"
                )
            else:
                self._files.choose_elements(feature, names)

    def _require_feature(self, feature: str, source: str) -> None:
        if feature not in self._files.features:
            raise ConfError(
                f"{SETTING} names {source!r}, which {self._files.folder} does not have."
                + nearest(source.partition("[")[0], list(self._files.features))
            )

    def _own_feature(self, leaf: Leaf) -> str | None:
        features = self._files.features
        if leaf.own_feature in features and leaf.own_feature != JOINED[leaf.group]:
            return leaf.own_feature
        if leaf.is_joined or not is_image(leaf.space):
            return None
        cameras = [name for name, feature in features.items() if feature["dtype"] in PICTURE_KINDS]
        if (named := f"observation.images.{leaf.key}") in cameras:
            return named
        is_only_pair = len(cameras) == 1 == sum(is_image(each.space) for each in self._leaves)
        return cameras[0] if is_only_pair else None

    def _places_by_name(self, leaf: Leaf) -> list[int]:
        """Finds the leaf's indices in its group's joined feature, by the names of the elements.

        They are those that our exports name after the leaf, or else the one element that has its key.
        """
        names = self._files.names.get(JOINED[leaf.group], [])
        own = [at for at, name in enumerate(names) if re.fullmatch(rf"{re.escape(leaf.name)}\.\d+", name)]
        if own:
            return sorted(own, key=lambda at: int(names[at].rpartition(".")[2]))
        has_namesake = sum((each.group, each.key) == (leaf.group, leaf.key) for each in self._leaves) > 1
        is_named = leaf.key in names and math.prod(leaf.shape) == 1 and not has_namesake
        return [names.index(leaf.key)] if is_named else []

    def _is_alone(self, leaf: Leaf) -> bool:
        """Tells whether the leaf is the only one left for its group's joined feature.

        The order of several leaves would be a guess, and a wrong one would go unnoticed.
        """
        others = [each for each in self._leaves if each.group == leaf.group and each is not leaf]
        is_alone = not any(each.is_joined and each.name not in self._given for each in others)
        return JOINED[leaf.group] in self._files.features and leaf.is_joined and is_alone

    def _add(self, name: str, source: Any, shape: tuple[int, ...], leaf: Leaf | None = None) -> None:
        if callable(source):
            self.by_position |= self._files.features.keys()
            is_for_image = leaf is not None and is_image(leaf.space)
            self.readers[name] = (lambda frame: _as_image(source(frame), leaf)) if is_for_image else source
            return
        part: Any = _PART.fullmatch(source)
        self._require_feature(part["feature"], source)
        self.by_position.add(part["feature"])
        start, stop = (int(part[end]) if part[end] else None for end in ("start", "stop"))
        index = slice(start, stop if part["colon"] or start is None else start + 1 or None)
        self._add_part(name, part["feature"], index, shape, leaf)

    def _add_part(
        self, name: str, feature: str, index: slice | list[int], shape: tuple[int, ...], leaf: Leaf | None
    ) -> None:
        convert: Callable[[Array], Array] = np.asarray
        if leaf and self._files.features[feature]["dtype"] in PICTURE_KINDS:
            convert = self._picture_converter(feature, leaf)
        found = convert(np.broadcast_to(np.uint8(0), self._files.shape_of(feature))[index]).shape
        is_flat = len(found) == 1 and found[0] == math.prod(shape)
        if not (is_flat or found in (shape, (*shape, 1))):
            self.differences.append(f"{name}: shape {found} in the dataset's {feature}, {shape} in the env")
        self.readers[name] = lambda frame: convert(frame[feature][index]).reshape(shape)

    def _picture_converter(self, feature: str, leaf: Leaf) -> Callable[[Array], Array]:
        facts, space = self._files.features[feature], leaf.space
        is_metres, is_video = self._files.metres[feature] is not None, facts["dtype"] == "video"
        if not (is_metres or (shows_depth(facts) and space.dtype != np.uint8)):
            return (lambda picture: _as_image(picture, leaf)) if is_image(space) else np.asarray
        recorded = picture_facts(facts).get("depth_unit")
        unit = _depth_unit(space, recorded)
        if is_video and not is_metres:
            self.differences.append(f"{leaf.name}: the depth video {feature} does not state a 12-bit scale")
        elif is_video and not unit:
            self.differences.append(
                f"{leaf.name}: the depth video {feature} gives metres, and the env's unit cannot be told "
                f"from {space!s:.200}"
            )

        def convert(depth: Array) -> Array:
            stored = "m" if is_video else recorded or ("m" if depth.dtype.kind == "f" else "mm")
            if depth.dtype == np.uint8 or not unit or stored not in _PER_METRE:
                return _as_image(depth, leaf)
            depth = _with_axes_of(leaf, depth) * np.float32(_PER_METRE[unit] / _PER_METRE[stored])
            return depth if space.dtype.kind == "f" else depth.round().clip(max=np.iinfo(space.dtype).max)

        return convert


def _depth_unit(space: Any, recorded: str | None) -> str | None:
    """Returns the env's unit of depth, if its space shows it. Integers are millimetres, as in LeRobot."""
    farthest = float(bounds(space)[1].max())
    if space.dtype.kind != "f":
        return "mm" if farthest > 255 else None
    if farthest > 1e6:  # That stands for no bound, and LeRobot takes floats for metres.
        return None if recorded == "mm" else "m"
    # A depth that goes up to 1 or to 255 is likely a share of a range that only the env knows.
    return "m" if 1 < farthest <= 100 else "mm" if farthest > 1000 else None


def _with_axes_of(leaf: Leaf, picture: Array) -> Array:
    is_turned = leaf.has_channels_first and picture.ndim == 3 and picture.shape != leaf.shape
    return picture.transpose(2, 0, 1) if is_turned else picture


def _as_image(picture: Any, leaf: Any) -> Array:
    """Gives a picture of [height, width, channels] the axes of the leaf's space, and bytes its range."""
    picture = _with_axes_of(leaf, np.asarray(picture))
    if picture.dtype != np.uint8 or leaf.space.dtype.kind != "f":
        return picture
    black, white = black_and_white(leaf.space)
    return black + picture * ((white - black) / 255)
