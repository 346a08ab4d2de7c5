"""Starts the tests' Python processes with torch already imported, which saves each of them seconds.

A template is an idle process that has imported the large libraries, and what every run and its unroller
import of alf_async. A warm process is a fork of it that takes over the descriptors, folder, environment and
signal mask of whoever asked, and becomes that process's own child. So it is signalled, killed, waited for and
orphaned as any other. The standard library's fork server cannot do this, since its forks remain its own
children.

A sweep starts its runs in the same way. The shell that ties each to the sweep then runs beside it.

Whatever a template cannot reproduce starts from scratch, as do the tests that are marked `cold`, and all
tests under `pytest --cold`.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib.util
import inspect
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

from folders import python_path

LIBRARIES = (
    *("numpy.random", "numpy.lib.recfunctions", "torch", "torch._dynamo", "gymnasium"),
    *("psutil", "cloudpickle", "gin", "absl.flags", "rich.live", "rich.table"),
    *("tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"),
    *("alf_async.unroll.spawned", "alf_async.training.from_conf"),
    *["numba"] * bool(importlib.util.find_spec("numba")),
)
# The environment variables with these prefixes are read only once, by Python or by those libraries.
READ_AT_IMPORT = ("PYTHON", "OMP_", "MKL_", "OPENBLAS_", "LC_", "LANG", "CXX", "NUMBA_")
READ_AGAIN = ("PYTHONPATH", "PYTHONUNBUFFERED")  # by `_take_over`
_PR_SET_CHILD_SUBREAPER = 36

template = None  # this process's own, if it has one
_spawn_from_scratch = multiprocessing.util.spawnv_passfds
_execute_from_scratch = subprocess.Popen._execute_child


class Template:
    """The end of a template at which its parent asks for processes."""

    def __init__(self, connection=None):
        """Without a connection, the template is started when it is first needed."""
        self._connection, self._inherited, self._lock = connection, _inherited(os.environ), threading.Lock()

    def start(self, arguments, environment, folder, descriptors, is_command, prepare=None):
        """Returns the id of the new process, or None if it has to start from scratch.

        `descriptors` maps its numbers to ours. A command gets a session of its own. The new process calls
        `prepare` before anything else.
        """
        if _inherited(environment) != self._inherited:
            return None
        request = {
            "arguments": list(map(os.fspath, arguments)),
            "environment": dict(environment),
            "folder": folder,
            "numbers": list(descriptors),
            "is_command": is_command,
            "prepare": prepare,
            "cores": os.sched_getaffinity(0),
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "ignored": [each for each in signal.valid_signals() if signal.getsignal(each) is signal.SIG_IGN],
        }
        ours, theirs = socket.socketpair()
        with self._lock, ours, _adopting_orphans():
            self._connection = self._connection or _start_template()
            with theirs, contextlib.suppress(ConnectionError):  # a test may have killed the template
                sent = [theirs.fileno(), *descriptors.values()]
                socket.send_fds(self._connection, [pickle.dumps(request)], sent)
            return int(ours.recv(16) or 0) or None


def take_terminal():
    """A `preexec_fn` that makes the standard input the terminal of a new session, as a login does."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def use(new_template):
    """From now on, it gives what multiprocessing spawns, and each Python command in a session of its own."""
    global template
    template, multiprocessing.util.spawnv_passfds = new_template, _spawn
    subprocess.Popen._execute_child = _execute


def _execute(process, command, *others):
    given = inspect.signature(_execute_from_scratch).bind(process, command, *others).arguments
    if template and given["start_new_session"] and not given["shell"]:
        words, prepare = list(map(os.fspath, command)), given["preexec_fn"]
        if words[:2] == ["/bin/sh", "-c"]:
            words, prepare = words[4:], functools.partial(_run_tether, words[2])
        if words[:1] == [sys.executable] and (words[1] == "-m" or words[1].endswith(".py")):
            pipes = [
                given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            ]
            streams = {number: number if pipes[at] < 0 else pipes[at] for number, at in enumerate((0, 3, 5))}
            place = given["env"] or os.environ, given["cwd"] or os.getcwd()
            if pid := template.start(words[1:], *place, streams, True, prepare):
                process.pid, process._child_created = pid, True
                process._close_pipe_fds(*pipes)
                return
    _execute_from_scratch(process, command, *others)


def _run_tether(script):
    """The sweep's shell would have become this process, so it is told this id and becomes `true` instead."""
    subprocess.run(["/bin/sh", "-c", script.replace("$$", str(os.getpid())), "sh", "true"], check=True)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def _spawn(path, command, descriptors):
    if template and "--multiprocessing-fork" in command:
        arguments, same = command[command.index("-c") :], {each: each for each in (0, 1, 2, *descriptors)}
        if pid := template.start(arguments, os.environ, os.getcwd(), same, is_command=False):
            return pid
    return _spawn_from_scratch(path, command, descriptors)


def _inherited(environment):
    """What a fork would get from its template instead. The namespace keeps Ray's tests off the network."""
    names = [name for name in environment if name.startswith(READ_AT_IMPORT) and name not in READ_AGAIN]
    nice, scheduler = os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)
    if scheduler & os.SCHED_RESET_ON_FORK:  # a paced unroller keeps its priority to itself
        nice, scheduler = max(nice, 0), os.SCHED_OTHER
    return (
        (os.getpid(), nice, scheduler),
        (os.readlink("/proc/thread-self/ns/net"), Path("/proc/self/limits").read_text()),
        {name: environment[name] for name in names},
    )


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _start_template():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.Popen(
            [sys.executable, "-c", f"__import__('warm')._be_template({theirs.fileno()})"],
            cwd=Path(__file__).parent,
            env={**os.environ, "PYTHONPATH": python_path(), "PYTHONUNBUFFERED": ""},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return ours


def _be_template(descriptor):
    # It ends when its parent does, or when that terminates its descendants.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGTERM})
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    request, descriptors = _fork_on_request(socket.socket(fileno=descriptor))
    while True:  # each new process leaves a template of its own behind, before it changes anything
        if request["is_command"]:
            os.setsid()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        if not request["is_command"]:
            os.setsid()  # as its parent is about to, so that a signal to the command's group misses both
        ours.close()
        _close(descriptors)
        request, descriptors = _fork_on_request(theirs)
    theirs.close()
    descriptors.append(ours.detach())
    use(Template(socket.socket(fileno=_take_over(request, descriptors))))
    try:
        _run(*request["arguments"])
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        _exit(ending.code)
    _exit(0)


def _fork_on_request(connection):
    """Returns only in a new process. That is forked twice, so that the template's parent adopts it."""
    while True:
        message, descriptors, *_ = socket.recv_fds(connection, 2**20, 64)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            break
        _close(descriptors)
        os.waitpid(middle, 0)
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    connection.close()
    while os.getppid() == middle:
        time.sleep(0.001)
    return pickle.loads(message), descriptors


def _take_over(request, descriptors):
    """Leaves this process as `exec` would have, and tells its parent its id through the first descriptor.

    The last descriptor is only moved out of the way of the others. Its new number is returned.
    """
    beyond = max(request["numbers"]) + 1
    reply, *copies, kept = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, beyond) for each in descriptors]
    _close(descriptors)
    for copy, number in zip(copies, request["numbers"], strict=True):
        os.dup2(copy, number)
    os.sched_setaffinity(0, request["cores"])

    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = os.getcwd(), None
    sys.path[1:1] = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    importlib.invalidate_caches()
    sys.stdout.reconfigure(line_buffering="PYTHONUNBUFFERED" in os.environ or os.isatty(1))
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    os.write(reply, str(os.getpid()).encode())
    _close([reply, *copies])
    if request["prepare"]:
        request["prepare"]()
    return kept


def _run(first, *others):
    """Does what `python` does with these arguments."""
    main = vars(sys.modules["__main__"])
    if first == "-m":
        sys.argv, sys.path[0] = [first, *others[1:]], os.getcwd()
        runpy._run_module_as_main(others[0])
    elif first == "-c":
        sys.argv = [first, *others[1:]]
        exec(others[0], main)
    else:
        script = Path(first).absolute()
        sys.argv, sys.path[0], main["__file__"] = [first, *others], str(script.resolve().parent), str(script)
        exec(compile(script.read_bytes(), script, "exec"), main)


def _exit(code):
    """Ends as Python does, but for freeing the modules, which would take half a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


def _close(descriptors):
    for each in descriptors:
        os.close(each)
