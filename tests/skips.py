"""Skips a test that needs a tool which this machine lacks. With PACKATTN_NO_SKIP=1, it fails.

A test that meets the missing tool in this process is skipped by the hooks here. One that would meet
it in a subprocess, or would catch the error, calls `needs` first.
"""

import os

import pytest

from packattn.backends.cuda.compiler import BuildError
from tools.prerequisites import why_missing


def needs(*tools):
    __tracebackhide__ = True
    if reason := why_missing(*tools):
        if os.environ.get("PACKATTN_NO_SKIP", "0") not in ("", "0"):
            pytest.fail(f"{reason}. PACKATTN_NO_SKIP forbids skipping", pytrace=False)
        pytest.skip(reason, allow_module_level=True)


def _skip_if_explained(error):
    while error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] == "triton":
            needs("triton")
        elif isinstance(error, BuildError):
            needs("g++", "nvcc")
        elif str(error).startswith("the emulator needs "):
            needs("g++")
        error = error.__cause__


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_explained(error)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        _skip_if_explained(error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from pytest_runtest_call())
