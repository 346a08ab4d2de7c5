import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
import warm
from commands import Runs
from fakes import PlantLog
from hypothesis import settings
from internal.config import load_conf
from ray_lab import NoNamespaces, only_loopback

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# Tests run side by side, and torch's threads spin while they wait for one that has lost its core.
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # for the processes that tests start

# `nohup` and `&` start pytest with these ignored, and the runs that the tests signal would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process from scratch")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"runs", "offline", "lab"} & {*item.fixturenames}:
            item.add_marker("system")
        if _device_of(item) == "cuda":
            item.add_marker("cuda")


def _device_of(item):
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


def pytest_runtest_setup(item):
    """The device "lazy" needs no hardware, yet refuses mixed devices as CUDA does."""
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if _device_of(item) == "lazy":
        try:
            torch.zeros(1, device="lazy")
        except RuntimeError:
            pytest.importorskip("torch._lazy.ts_backend").init()


@pytest.fixture(scope="session", autouse=True)
def cache_of_its_own(tmp_path_factory):
    """Compiled updates of the tests stay out of the user's cache, and the user's out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_starts(request):
    """CUDA does not survive a fork, and only Linux lets a process adopt another."""
    if sys.platform == "linux" and not (request.config.getoption("cold") or torch.cuda.is_available()):
        warm.use(warm.Template())


@pytest.fixture(autouse=True)
def cold_starts(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setattr(warm, "template", None)


@pytest.fixture(scope="module", autouse=True)
def no_conf_left_by_a_file(tmp_path_factory):
    """A loaded conf holds for the whole process, and would set the defaults of other files' tests."""
    yield
    (empty := tmp_path_factory.getbasetemp() / "empty.gin").touch()
    load_conf(empty)


@pytest.fixture(autouse=True)
def same_draws():
    """A module's first weights must depend neither on luck nor on the tests that ran before."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.fixture
def log(tmp_path):
    return PlantLog(tmp_path / "plant.log")


@pytest.fixture
def offline():
    """For whatever starts Ray."""
    try:
        with only_loopback():
            yield
    except NoNamespaces as reason:
        pytest.skip(str(reason))


@pytest.fixture
def runs(tmp_path):
    made = Runs(tmp_path)
    yield made
    made.kill_all()
