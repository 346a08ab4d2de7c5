"""Tells one base policy from another by what it is made of, without calling it.

Its answers will not do for that: a base may draw random numbers, read the clock or take seconds to answer.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import psutil
import torch

from alf_async.config import registry
from alf_async.training.from_conf import RunConf

_WEIGHTS = (".pt", ".pt2", ".pth", ".ckpt", ".safetensors", ".onnx", ".bin", ".npy", ".npz", ".pkl", ".zip")
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
)
_CLASS_NOTES = ("__module__", "__qualname__", "__doc__", "__firstlineno__", "__annotations__")


def base_fingerprint(run_conf: RunConf) -> str:
    trained = run_conf.trained_base
    return fingerprint(trained.stored["weights"] if trained else run_conf.trainer.unroll.base_policy)


def fingerprint(base: Any) -> str:
    """Hashes its code, the values and settings that this reaches, and the files of weights that they name.

    Comments, docstrings and where the code stands make no difference, and a library counts by its name.
    """
    root = base.func if isinstance(base, functools.partial) else base
    own_package = str(getattr(root, "__module__", "")).partition(".")[0]
    digest, pending = hashlib.sha256(), [base]
    seen: dict[int, Any] = {}  # it holds each part, so that no other gets its id
    while pending:
        part = pending.pop()
        try:
            if (content := _content(part)) is not None:
                digest.update(content + b"\0")
            elif id(part) not in seen:
                seen[id(part)] = part
                pending += _parts(part, own_package)
        except Exception:  # a part that cannot be looked into, such as a lazy weight, counts by its kind
            digest.update(type(part).__qualname__.encode())
    return digest.hexdigest()


def _content(part: Any) -> bytes | None:
    """Returns None for a part that is made of others."""
    if isinstance(part, torch.Tensor):
        return part.detach().cpu().to_dense().double().numpy().tobytes()
    if isinstance(part, np.ndarray | np.generic) and part.dtype != object:
        return part.tobytes()
    if isinstance(part, str | Path):
        return str(part).encode(errors="replace") + b"".join(_weights_in(Path(part)))
    if isinstance(part, float | int) and _is_a_time_stamp(part):
        return b"now"
    return repr(part).encode() if isinstance(part, bytes | float | int | complex | range | None) else None


def _is_a_time_stamp(number: float) -> bool:
    """A controller may note the time when it is made. Nobody types a constant of that many digits."""
    if len(repr(number)) < 12:
        return False
    age = time.time() - psutil.Process().create_time() + 2
    clocks = (time.time(), time.monotonic(), time.perf_counter())
    return any((now - age) * unit <= number <= now * unit for now in clocks for unit in (1, 1e9))


def _weights_in(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(OSError, ValueError):  # most strings are no path
        is_a_folder = len(path.parts) > 1 and path.is_dir()
        for file in sorted(path.iterdir()) if is_a_folder else [path]:
            if file.suffix in _WEIGHTS:
                with file.open("rb") as content:
                    yield hashlib.file_digest(content, "sha256").digest()


def _parts(whole: Any, own_package: str) -> list[Any]:
    if isinstance(whole, Mapping):
        return [*whole.keys(), *whole.values()]
    if isinstance(whole, list | tuple):
        return list(whole)
    if isinstance(whole, set | frozenset):
        return sorted(whole, key=repr)
    if isinstance(whole, functools.partial):
        return [whole.func, whole.args, whole.keywords]
    if isinstance(whole, MethodType):
        return [whole.__func__, whole.__self__]
    if isinstance(whole, staticmethod | classmethod | property):
        return [whole.fget if isinstance(whole, property) else whole.__func__]
    if isinstance(whole, CellType):
        return [whole.cell_contents]
    if isinstance(whole, CodeType):
        return [whole.co_code, whole.co_names, whole.co_consts]
    if isinstance(whole, ModuleType):
        return []  # what is used of it is found through the code that uses it
    if isinstance(whole, torch.jit.ScriptModule):
        return [whole.state_dict(), getattr(whole, "code", None)]
    # Not `hasattr`, since a proxy, such as that of a robot's server, would pass the question on.
    is_wrapper = inspect.getattr_static(whole, "__wrapped__", None) is not None
    if isinstance(whole, type | FunctionType) or inspect.isbuiltin(whole) or is_wrapper:
        return [*_settings_of(whole), *_definition(inspect.unwrap(whole), own_package)]
    # The state of a library's object, such as a logger or a generator of noise, is not the controller's.
    is_kept = isinstance(whole, torch.nn.Module) or not _is_library(type(whole), own_package)
    is_kept |= type(whole).__module__ == "types"
    return [type(whole), object.__getstate__(whole) if is_kept else None]  # its __dict__ and its slots


def _definition(made: Any, own_package: str) -> list[Any]:
    if _is_library(made, own_package) or not isinstance(made, type | FunctionType):
        return [getattr(made, "__qualname__", None)]
    if isinstance(made, type):
        return [made.__bases__, {name: each for name, each in vars(made).items() if name not in _CLASS_NOTES}]
    code, names = made.__code__, sorted(_names_in(made.__code__))
    reached = [made.__globals__[name] for name in names if name in made.__globals__]
    for each in reached:  # which grows, as a module may lead to another
        if isinstance(each, ModuleType) and not _is_library(each, own_package):
            members = [vars(each)[name] for name in names if name in vars(each)]
            reached += [member for member in members if not any(member is known for known in reached)]
    constants = [None if made.__doc__ and each is made.__doc__ else each for each in code.co_consts]
    closure = list(made.__closure__ or ())
    return [code.co_code, code.co_names, constants, made.__defaults__, made.__kwdefaults__, closure, reached]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


def _settings_of(configurable: Any) -> list[Any]:
    target = inspect.unwrap(configurable)
    selectors = {entry.selector for entry in registry.entries() if inspect.unwrap(entry.target) is target}
    bound = sorted(registry.bindings().items(), key=lambda binding: binding[0])
    return [(scope, name, value) for (scope, selector, name), value in bound if selector in selectors]


def _is_library(thing: Any, own_package: str) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else str(getattr(thing, "__module__", None))
    if (package := name.partition(".")[0]) in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return package != own_package and (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file)
