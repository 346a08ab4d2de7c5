"""Lets pytest run the CUDA tests without its plugins, and takes a skip for a failure."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest


def _never_run(*arguments, **keywords):
    return lambda test: lambda: pytest.fail("A CUDA test must not need hypothesis.")


# Other tests in the same files use it.
if not importlib.util.find_spec("hypothesis"):
    stand_in = MagicMock(given=_never_run, __spec__=ModuleSpec("hypothesis", None))
    stand_in.settings.side_effect = stand_in.example.side_effect = lambda *_, **__: lambda test: test
    sys.modules.update({"hypothesis": stand_in, "hypothesis.strategies": stand_in.strategies})


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="with 2/4, run the third of every four tests")
    parser.addini("timeout", "It is pytest-timeout's, and has no effect here.")


def pytest_configure(config):
    config.addinivalue_line("markers", "timeout: It is pytest-timeout's, and has no effect here.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = items[index::count]


def _failed_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may skip here. {report.longrepr[2]}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    _failed_if_skipped((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _failed_if_skipped((yield).get_result())
