"""Does the work of `make test-gpu`: it runs the tests that need CUDA, and then measures the update rates."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
RATES = TESTS / "gpu/test_rates.py"


def files_with_cuda_tests():
    """The other files are not even imported, since they may need an extra."""
    paths = sorted(TESTS.rglob("test_*.py"))
    return [path for path in paths if re.search(r'mark\.cuda|"cuda"', path.read_text(encoding="utf-8"))]


def pytest(*arguments):
    """No installed plugin is loaded, so it runs alike wherever pytest can be imported."""
    given = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    path = os.pathsep.join([str(TESTS.parent), str(TESTS), *given])
    options = ["-p", "gpu.plugin", "-p", "no:cacheprovider", "-m", "cuda", "-q", "--tb=short"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-o", "faulthandler_timeout=180", *map(str, arguments)],
        cwd=TESTS.parent,
        env={**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def main():
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} finds no GPU. Check that nvidia-smi lists one, "
            "and that this torch is built for CUDA. To use another Python, run: make test-gpu PYTHON=its/path"
        )
    # Most of the time goes into starting processes, so the tests run side by side. The rates are taken alone.
    began, count = time.monotonic(), min(max((os.cpu_count() or 1) // 2, 1), 4)
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python {sys.version.split()[0]}"
    print(f"Testing on {torch.cuda.get_device_name()} with {versions}. This takes a few minutes.", flush=True)
    files, codes = [path for path in files_with_cuda_tests() if path != RATES], []

    def run(*arguments):
        done = pytest(*arguments)
        print(done.stdout, flush=True)
        codes.append(done.returncode)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda index: run(f"--share={index}/{count}", *files), range(count)))
    run("--capture=no", RATES)
    print(f"{'FAILED' if any(codes) else 'All passed'} after {time.monotonic() - began:.0f} s.")
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
