"""Two Ray nodes on one machine, in network namespaces with no way out. benchmarks/on_ray.py uses it too.

It needs root and the commands `ip`, `nsenter` and `unshare`.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_CLONE_NEWNET = 0x40000000
WORKSTATION, ROBOT = "10.77.0.1", "10.77.0.2"
_MACS = {WORKSTATION: "02:00:00:00:00:01", ROBOT: "02:00:00:00:00:02", None: "02:00:00:00:00:99"}
_START_SECONDS = 120


class NoNamespaces(Exception):
    pass


@contextlib.contextmanager
def only_loopback() -> Iterator[None]:
    """Moves this thread, and so all that it starts, into a network namespace of its own."""
    if missing := [tool for tool in ("ip", "nsenter", "unshare") if not shutil.which(tool)]:
        raise NoNamespaces(f"Network namespaces need the commands {', '.join(missing)}.")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET):
            raise NoNamespaces(f"Network namespaces need root: {os.strerror(ctypes.get_errno())}.")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.setns(outside.fileno(), _CLONE_NEWNET)


class Lab(contextlib.ExitStack):
    """This thread's namespace is the workstation, with Ray's head. The robot's is at the end of a cable.

    A client needs `environment`, which has the token.
    """

    address = f"{WORKSTATION}:6379"

    def __init__(self, here: dict[str, int], there: dict[str, int], path: Sequence[Path] = ()) -> None:
        """`here` and `there` are the nodes' resources, and `path` is their PYTHONPATH."""
        super().__init__()
        self._resources, self._path = {WORKSTATION: here, ROBOT: there}, path
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    def __enter__(self) -> "Lab":
        try:
            self.enter_context(only_loopback())
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            self._lay_cable()
            self._start_node(WORKSTATION, "--head", "--include-dashboard=false", "--disable-usage-stats")
            self.robot = self._start_node(ROBOT, f"--address={self.address}")
        except BaseException:
            self.close()
            raise
        return self

    def _lay_cable(self) -> None:
        holder = self._spawn(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        self._enter = {WORKSTATION: [], ROBOT: ["nsenter", "--net", f"--target={holder.pid}"]}
        self._ip(WORKSTATION, f"link add cable type veth peer name cable netns {holder.pid}")
        for host in self._enter:
            self._ip(host, f"link set cable address {_MACS[host]} up")
            self._ip(host, f"address add {host}/24 dev cable")
            self._ip(host, "link set lo up")
        self._aim(plugged=True)

    def _ip(self, host: str, command: str) -> None:
        subprocess.run([*self._enter[host], "ip", *command.split()], check=True)

    def _aim(self, plugged: bool) -> None:
        for host, peer in [(WORKSTATION, ROBOT), (ROBOT, WORKSTATION)]:
            mac = _MACS[peer if plugged else None]
            self._ip(host, f"neighbour replace {peer} lladdr {mac} dev cable nud permanent")

    @contextlib.contextmanager
    def cut(self) -> Iterator[None]:
        """Frames go to an address that nobody has: they vanish without an error, as on a lost radio link."""
        self._aim(plugged=False)
        try:
            yield
        finally:
            self._aim(plugged=True)

    @contextlib.contextmanager
    def slowed(self, megabits: int) -> Iterator[None]:
        """Limits what the robot can send in a second. It needs the command `tc`, which comes with `ip`."""
        queue = [*self._enter[ROBOT], "tc", "qdisc"]
        limit = f"add dev cable root tbf rate {megabits}mbit burst 32kb latency 100ms"
        subprocess.run([*queue, *limit.split()], check=True)
        try:
            yield
        finally:
            subprocess.run([*queue, "del", "dev", "cable", "root"], check=True)

    def traffic(self) -> tuple[int, int]:
        """Bytes so far from the robot, and to it."""
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        [fields] = [line.split(":")[1].split() for line in lines if line.strip().startswith("cable:")]
        return int(fields[0]), int(fields[8])

    def _start_node(self, host: str, *role: str) -> subprocess.Popen:
        # Ray's head asks the clouds' metadata addresses, unless it finds this file in its home.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {**os.environ, **self.environment, "HOME": str(self._folder), "PYTHONUNBUFFERED": "1"}
        environment |= {"RAY_TMPDIR": str(self._folder), "PYTHONPATH": os.pathsep.join(map(str, self._path))}
        command = [*self._enter[host], sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role]
        command += [f"--node-ip-address={host}", f"--resources={json.dumps(self._resources[host])}"]
        command += ["--num-cpus=0", "--object-store-memory=200000000"]
        output = self._folder / f"{host}.log"
        with output.open("wb") as file:
            node = self._spawn(command, env=environment, stdout=file, stderr=file)
        deadline = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in output.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start on {host}:\n{output.read_text()}")
            time.sleep(0.1)
        return node

    def _spawn(self, command: list[str], **popen: object) -> subprocess.Popen:
        process = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **popen)
        )
        self.callback(kill_group, process)
        return process


def kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
