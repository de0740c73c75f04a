"""What `bench.host_time` counts. Its times are not judged here."""

import subprocess
import sys

import pytest

from packattn.backends.cuda import compiler
from packattn.bench import results
from tests.skips import needs
from tools.prerequisites import TO_EMULATE


def driver_calls(tmp_path, backend):
    needs(*TO_EMULATE[backend], "triton")
    path = tmp_path / "host.json"
    arguments = ["--backends", backend, "--seconds", "0", "--json", path]
    done = subprocess.run(
        [sys.executable, "-m", "bench.host_time", *arguments],
        cwd=compiler.SOURCES.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return results.read(path)["driver_calls"][backend]


def test_a_warm_hopper_call_only_encodes_and_launches(tmp_path):
    for calls in driver_calls(tmp_path, "cuda").values():
        assert calls["cudaLaunchKernel"] >= 1
        assert calls["cuTensorMapEncodeTiled"] >= 3
        assert calls.keys() <= {"cudaLaunchKernel", "cuTensorMapEncodeTiled"}


@pytest.mark.slow
def test_tritons_own_launcher_reaches_the_driver(tmp_path):
    for calls in driver_calls(tmp_path, "triton").values():
        assert calls["cuLaunchKernelEx"] >= 1
