"""Starting or joining a Ray cluster, and placing an actor on it. Only the gateway's process calls this."""

import collections
import json
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.unroll.options import option_name
from alf_async.unroll.ray import actor

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 500_000_000  # Ray would claim 30% of the memory
_ACTORS_ENVIRONMENT = {
    "RAY_kill_child_processes_on_worker_exit": "0",  # a SIGKILL would skip safe_stop()
    # The unroller inherits these from the actor.
    "RAY_worker_niceness": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
_BUILT_IN_RESOURCES = ("CPU", "GPU", "memory", "object_store_memory", "node:", "accelerator_type:")


def connect(address: str | None, nodes: Sequence[str]) -> Path | None:
    """Joins the cluster at `address`. Without one, it starts a cluster here and returns its folder.

    That cluster has the custom resources `nodes`.
    """
    for node in nodes:
        if node in ("", "CPU", "GPU", "memory", "object_store_memory"):
            raise ConfError(
                f"{option_name('nodes')} has {node!r}, which is no custom resource. Choose a name of your "
                """own, as in `ray start --resources='{"robot_a": 1}'`.""",
                setting="nodes",
            )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    settings = {"logging_level": logging.ERROR, "log_to_driver": False}
    folder = None
    if address:
        _join(address, settings)
    else:
        folder = _start(collections.Counter(nodes), settings)
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler exits at once
    return folder


def _start(resources: dict[str, int], settings: dict[str, Any]) -> Path:
    os.environ |= {  # Ray reads these when it is imported
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: use loopback, and look up no address
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    import ray._private.node

    # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    context = ray.init(
        "local",
        resources=resources,
        num_cpus=0,  # for each, Ray would start a worker that nothing uses
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        **settings,
    )
    return Path(context["session_dir"])


def _join(address: str, settings: dict[str, Any]) -> None:
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    setting = option_name("ray_address")
    import ray

    try:
        if address != "auto":  # Ray would try for minutes
            head, _, port = address.rpartition(":")
            socket.create_connection((head.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, **settings)
    except ray.exceptions.AuthenticationError:
        raise ConfError(
            f"The Ray cluster at {address} needs its token. Copy ~/.ray/auth_token from its head, or set "
            "RAY_AUTH_TOKEN. For a cluster that was started without one, set RAY_AUTH_MODE=disabled."
        ) from None
    except (OSError, RuntimeError) as error:
        raise ConfError(
            f"Cannot join a Ray cluster at {address}: {error.__cause__ or error}\nCheck {setting}, and that "
            "`ray start` has made this machine one of its nodes.",
            setting="ray_address",
        ) from None


def place_actor(node: str) -> Any:
    """Returns an actor that will take one unit of the custom resource `node`, once there is one."""
    import ray

    ray.cloudpickle.register_pickle_by_value(actor)
    runtime_env = {"env_vars": _ACTORS_ENVIRONMENT}
    options = {"resources": {node: 1}, "num_cpus": 0, "max_concurrency": 2, "runtime_env": runtime_env}
    return ray.remote(**options)(actor.RelayActor).remote()


def explain_if_missing(node: str) -> str | None:
    import ray

    offers = {
        each["NodeManagerAddress"]: {
            name: amount
            for name, amount in each["Resources"].items()
            if not name.startswith(_BUILT_IN_RESOURCES)
        }
        for each in ray.nodes()
        if each["Alive"]
    }
    if any(node in offer for offer in offers.values()):
        return None
    listing = "; ".join(f"{address} has {offer or 'none'}" for address, offer in offers.items())
    return (
        f"No Ray node has the resource {node!r}: {listing}. Check {option_name('nodes')}, or run "
        f"`ray start --resources={shell_line(json.dumps({node: 1}))}` there."
    )


def leave(folder: Path | None) -> None:
    """Disconnects from Ray. A cluster that `connect` started ends, and its `folder` of logs is removed."""
    import ray

    ray.shutdown()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
