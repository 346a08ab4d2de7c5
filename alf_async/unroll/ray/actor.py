"""The Ray actor's class. It travels as code, so it can say what a node lacks, even if that is alf_async."""

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

LIBRARIES = ("torch", "gymnasium", "numpy")


def installed_versions() -> dict[str, str | None]:
    """Returns the libraries' versions. Ours ends in a digest, since two commits may share a number."""
    versions = {name: _version(name) for name in ("alf_async", *LIBRARIES)}
    spec = importlib.util.find_spec("alf_async")
    if spec and spec.origin:
        package, digest = Path(spec.origin).parent, hashlib.sha256()
        for path in sorted(package.rglob("*.py")):
            if path.parent != package / "conf":  # only a wheel has that here
                digest.update(path.read_text(encoding="utf-8").encode())
        versions["alf_async"] = f"{versions['alf_async'] or 'a checkout'} (source {digest.hexdigest()[:8]})"
    return versions


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


class RelayActor:
    """Reports the node's versions, and then passes the gateway's calls on to a Relay."""

    def versions(self) -> dict[str, str | None]:
        return installed_versions()

    def start(self, pickled_spec: bytes) -> None:
        from alf_async.unroll.ray.relay import Relay

        self._relay = Relay(pickled_spec)

    def exchange(self, *arguments: Any) -> Any:
        return self._relay.exchange(*arguments)

    def set_weights(self, *arguments: Any) -> None:
        self._relay.set_weights(*arguments)
