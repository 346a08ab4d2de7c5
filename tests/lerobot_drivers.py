"""Import this before LeRobot's own drivers, which the Makefile installs without their dependencies.

They import packages for training that they do not use, so mocks stand in for those while they load.
"""

import importlib
import sys
from pathlib import Path
from unittest import mock

UNUSED = [
    *("accelerate", "einops", "torchvision", "torchvision.transforms", "torchvision.transforms.functional"),
    *(
        f"datasets{part}"
        for part in ("", ".utils", ".utils.logging", ".table", ".features", ".features.features")
    ),
]
FOLDER = Path(sys.prefix) / "lerobot"

if FOLDER.exists():
    sys.path.append(str(FOLDER))
    mocks = {name: mock.MagicMock() for name in UNUSED if name not in sys.modules}
    sys.modules.update(mocks)
    for driver in ("robots.so_follower", "robots.bi_so_follower", "teleoperators.so_leader"):
        importlib.import_module(f"lerobot.{driver}")
    for name in mocks:
        del sys.modules[name]

    # Simulated servos answer as late as a busy machine lets them, and real ones within LeRobot's 50 ms.
    feetech = importlib.import_module("lerobot.motors.feetech.feetech")
    feetech.patch_setPacketTimeout = lambda port, length: port.setPacketTimeoutMillis(10_000)
