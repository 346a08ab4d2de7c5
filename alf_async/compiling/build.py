"""The compiler's process: traces a copy of the algorithm and builds what the cache lacks with AOTInductor."""

import hashlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch._inductor.codegen.cpp import CppScheduling

from alf_async.compiling.compiler import Built, Job
from alf_async.compiling.state import NotCompilableError
from alf_async.compiling.tracing import trace
from alf_async.core.nest import leaves

# With torch's own random kernels, a compiled update draws the same numbers as an eager one.
_OPTIONS = {"fallback_random": True, "compile_threads": 1}


def build(job: Job, method: str) -> Built | None:
    """None if it is not in the cache, and the job only looks there."""
    traced = trace(job.state, method, job.arguments[method])
    tensors = [*leaves(job.arguments[method]), *(job.state.tensors[index] for index in traced.used)]
    facts = [
        traced.describe(),
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors],
        (torch.__version__, job.threads, _OPTIONS, np.show_config("dicts")["SIMD Extensions"]),
    ]
    path = job.cache / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.pt2"
    if not path.exists() or path.lstat().st_uid != os.geteuid():  # the folder may once have been open
        if job.only_cached:
            return None
        _compile(traced.graph, tensors, path)
    return Built(path, traced.used, traced.result)


def _compile(graph: torch.fx.GraphModule, tensors: list[torch.Tensor], path: Path) -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as torch chooses
    if not shutil.which(compiler):
        raise NotCompilableError(f"there is no C++ compiler. Install {compiler}, or name one in CXX")
    # This fusion fails on some graphs that write to their inputs, and gains nothing measurable on ours.
    CppScheduling.can_fuse_vertical_outer_loop = lambda *_: False  # type: ignore[method-assign]
    partial = path.with_suffix(f".{os.getpid()}.pt2")
    with torch.no_grad():
        program = torch.export.export(graph, tuple(tensor.detach() for tensor in tensors), strict=False)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(partial), inductor_configs=_OPTIONS
        )
    partial.replace(path)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # the C++ compiler too


def main(descriptor: int, parent: int) -> None:
    """Replaces the job in the file with the answer: a Built for each method, or why there is none."""
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    answer: dict[str, Built] | str
    with open(descriptor, "r+b") as file:
        try:
            job: Job = pickle.load(file)
            torch.set_num_threads(job.threads)
            answer = {method: built for method in job.arguments if (built := build(job, method))}
        except NotCompilableError as error:
            answer = str(error)
        except Exception as error:
            answer = f"of this {type(error).__name__}: {' '.join(str(error).split()):.300}"
        file.seek(0)
        pickle.dump(answer, file)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
