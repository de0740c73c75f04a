"""The `target` fixture: a test that takes it runs on every backend, wherever each can run.

`@pytest.mark.targets(...)` narrows that, by backend ("cuda"), by level ("emulated") or to one
target ("triton-sm_80"):

    only=(...)      run on these alone
    without=(...)   leave these out; the `cuda` backend's refusals have a test of their own
    slow=(...)      leave these to `make test-slow`

Each Triton specialisation (dtype, head dim, GQA group, options) takes some 20 s to compile for each
emulated GPU. So most tests share a few, and one that needs its own is slow there.
"""

import zlib

import pytest
from hypothesis import HealthCheck, settings

from packattn.backends import BACKENDS
from tests.skips import (  # noqa: F401
    pytest_pycollect_makemodule,
    pytest_runtest_call,
    pytest_runtest_setup,
)
from tests.targets import all_targets

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.differing_executors,
    ],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "targets(only, without, slow): where `target` runs")


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    marks = [mark.kwargs for mark in metafunc.definition.iter_markers("targets")]
    without, slow = (
        [name for m in marks for name in m.get(key, ())] for key in ("without", "slow")
    )
    chosen = [
        pytest.param(target, id=str(target), marks=[pytest.mark.slow] * target.matches(*slow))
        for target in all_targets()
        if not target.matches(*without)
        and all(target.matches(*mark["only"]) for mark in marks if "only" in mark)
    ]
    # An empty list would be reported as a skip.
    metafunc.parametrize("target", chosen or [pytest.param(None, id="nowhere")], indirect=True)


def pytest_collection_modifyitems(items):
    def has_no_target(item):
        return hasattr(item, "callspec") and item.callspec.params.get("target", True) is None

    items[:] = [item for item in items if not has_no_target(item)]


@pytest.fixture
def target(request, emulated):
    place = request.param
    if place.level == "gpu" and (
        why := BACKENDS[place.backend].why_unusable(place.config().device)
    ):
        pytest.skip(f"{place.backend}: {why}")
    # Each test gets a warp order of its own, and the same one every time.
    with place.running(seed=zlib.crc32(request.node.name.encode())) as gpu:
        emulated.append(gpu)
        yield place


@pytest.fixture
def emulated():
    return []


@pytest.fixture
def gpu(target, emulated):
    """The emulated GPU that `target` runs on."""
    return emulated[0]


@pytest.fixture
def config(target):
    """What most tests run: bfloat16, head dim 64, two query heads to a KV head."""
    return target.config()
