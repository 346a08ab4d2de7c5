"""Builds, connects and disconnects LeRobot's devices, without a prompt and without dropping an arm."""

import contextlib
import importlib
import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from alf_async.core.errors import ConfError
from alf_async.core.imports import require_extra
from alf_async.core.validation import has_parameter

_WARNING_SECONDS = 3.0  # in which a person can catch the arm
_CAMERA_SECONDS = 0.5  # A frame that is older stops the plant.
TORQUE_SETTING = "disable_torque_on_disconnect"

_logger = logging.getLogger("alf_async")


def build(kind: Literal["robot", "teleoperator"], given: Any) -> Any:
    """Takes a dict of the settings that LeRobot's commands take, a config, or a function that builds it."""
    require_extra("lerobot-devices", "lerobot")
    import draccus
    from lerobot.utils.import_utils import register_third_party_plugins

    if callable(given):
        return given()
    package = importlib.import_module(f"lerobot.{kind}s")
    if isinstance(given, Mapping):
        register_third_party_plugins()
        failures = [*_import_drivers(package), *_import_drivers(importlib.import_module("lerobot.cameras"))]
        config_class = getattr(package, f"{kind.title()}Config")
        if (name := given.get("type")) not in (known := config_class.get_known_choices()):
            raise ConfError(
                f"LeRobotEnv.{kind} has the type {name!r}. Choose from: {', '.join(sorted(known))}."
                + f" These drivers lack a package: {', '.join(failures)}." * bool(failures)
            )
        try:
            given = draccus.decode(config_class, dict(given))
        except (draccus.utils.DraccusException, ValueError) as error:
            raise ConfError(f"LeRobotEnv.{kind} does not fit LeRobot's {name}: {error}") from None
    return getattr(package, f"make_{kind}_from_config")(given)


def _import_drivers(package: Any) -> Iterator[str]:
    """A driver registers its type when it is imported. Yields those that cannot be."""
    for module in pkgutil.iter_modules(package.__path__):
        try:
            importlib.import_module(f"{package.__name__}.{module.name}")
        except ImportError as error:
            yield f"{module.name} ({error.name})"


def arms_of(robot: Any) -> dict[str, Any]:
    """Returns the robot or, if it is made of robots such as a `left_arm`, those by their keys' prefix."""
    from lerobot.robots import Robot

    parts = {
        f"{name.removesuffix('_arm')}_": part for name, part in vars(robot).items() if isinstance(part, Robot)
    }
    return parts or {"": robot}


def calibrated_ranges(robot: Any) -> dict[str, tuple[float, float]]:
    """Returns the range of each motor's position, in its own units, as far as the calibration tells."""
    ranges = {}
    for prefix, arm in arms_of(robot).items():
        bus = getattr(arm, "bus", None)
        for name, motor in getattr(bus, "motors", {}).items():
            ends = {"RANGE_M100_100": (-100.0, 100.0), "RANGE_0_100": (0.0, 100.0)}.get(motor.norm_mode.name)
            resolution = getattr(bus, "model_resolution_table", {}).get(motor.model)
            if not ends and resolution and (known := arm.calibration.get(name)):
                half = (known.range_max - known.range_min) * 180 / (resolution - 1)  # degrees
                ends = -half, half
            if ends:
                ranges[f"{prefix}{name}.pos"] = ends
    return ranges


def calibration_advice(device: Any, kind: str) -> str:
    flag = "teleop" if kind == "teleoperator" else kind
    settings = (
        {name: getattr(device.config, name, None) for name in ("type", "port", "id")}
        if hasattr(device, "config")
        else {}
    )
    flags = "".join(f" --{flag}.{name}={value}" for name, value in settings.items() if value)
    return f"Check its id, or run: lerobot-calibrate{flags}"


@contextlib.contextmanager
def connected(device: Any, kind: str, disconnect: Callable[[], None]) -> Iterator[None]:
    try:
        # A calibration would wait for a keyboard, which an unroller lacks.
        device.connect(**{"calibrate": False} if has_parameter(device.connect, "calibrate") else {})
        if device.is_calibrated not in (True, None):  # Some that need no calibration give None.
            advice = calibration_advice(device, kind)
            raise ConfError(f"The {kind} {device} is not calibrated as its file says. {advice}")
        yield
    finally:
        if device.is_connected:
            disconnect()


def keep_torque(robot: Any) -> bool:
    """Returns whether the robot will now stay stiff when it is disconnected, also by its destructor."""
    configs = [getattr(arm, "config", None) for arm in arms_of(robot).values()]
    for config in filter(lambda config: hasattr(config, TORQUE_SETTING), configs):
        setattr(config, TORQUE_SETTING, False)
    return all(hasattr(config, TORQUE_SETTING) for config in configs)


def warn_of_a_drop(what: str) -> None:
    _logger.warning("%s in %g s. Support it now, unless it is resting.", what, _WARNING_SECONDS)
    time.sleep(_WARNING_SECONDS)


def cameras_of(robot: Any) -> dict[Any, str]:
    """Two arms may each have a camera of the same name."""
    owners = [robot, *arms_of(robot).values()]
    return {camera: name for owner in owners for name, camera in getattr(owner, "cameras", {}).items()}


def require_same_units(robot: Any, teleoperator: Any) -> None:
    flags = {getattr(getattr(each, "config", None), "use_degrees", None) for each in (robot, teleoperator)}
    if flags == {True, False}:
        raise ConfError("The robot and the teleoperator must have the same use_degrees.")


def disconnect(robot: Any, lets_go: bool) -> None:
    if keep_torque(robot) and not lets_go:
        _logger.info("The robot keeps its torque and holds its pose. Support it before you cut its power.")
    else:
        warn_of_a_drop("The robot may lose its torque")
        for arm in arms_of(robot).values():
            if hasattr(getattr(arm, "config", None), TORQUE_SETTING):
                setattr(arm.config, TORQUE_SETTING, True)
    robot.disconnect()


class NewestFrame:
    """Makes each way to read a camera return at once, with the last frame that a thread has waited for."""

    def __init__(self, name: str, camera: Any) -> None:
        self._name, self._wait_for_frame, self._error = name, camera.async_read, ""
        self._frame, self._time = self._wait_for_frame(timeout_ms=5000), time.monotonic()
        self._is_closed = threading.Event()
        camera.async_read = camera.read_latest = self._read
        self._thread = threading.Thread(target=self._follow, name=f"camera {name}", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while not self._is_closed.wait(0.002):
            try:
                self._frame, self._time = self._wait_for_frame(), time.monotonic()
            except Exception as error:  # A camera may recover, and the frame's age tells if it does not.
                self._error = f" Its last error was: {error}"

    def _read(self, *_: Any, **__: Any) -> Any:
        if (age := time.monotonic() - self._time) > _CAMERA_SECONDS:
            raise TimeoutError(f"The camera {self._name!r} has given no frame for {age:.1f} s.{self._error}")
        return self._frame

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(1)
