"""The short way to Triton's C launcher passes what Triton's own wrapper does."""

from types import SimpleNamespace

import pytest
from triton import knobs
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.jit import JITFunction

import emulator
from packattn.backends.triton.launcher import has_hooks, launcher_for


class CountingWrapper(CudaLauncher):
    """Triton's wrapper around a C function that only records. Its own constructor needs a GPU."""

    def __init__(self):
        self.wrapped, self.passed = 0, []
        self.launch = lambda *arguments: self.passed.append(arguments)
        self.num_ctas, self.gsan_enabled = 1, False
        self.global_scratch_size = self.profile_scratch_size = 0

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return name  # a value that tells apart whatever else this version passes on

    def __call__(self, *arguments):
        self.wrapped += 1
        super().__call__(*arguments)


def test_the_c_function_gets_what_the_wrapper_would_give_it():
    wrapper = CountingWrapper()
    compiled = SimpleNamespace(run=wrapper, function=7, packed_metadata=(4, 1, 0))
    with emulator.compile_only("sm_90"):
        launcher_for(compiled)(33, "stream", ("q", (1, None), 5))
        assert wrapper.wrapped == 0
        wrapper(33, 1, 1, "stream", 7, (4, 1, 0), None, None, None, "q", (1, None), 5)
    direct, wrapped = wrapper.passed
    assert direct == wrapped


def test_a_wrapper_of_an_unknown_kind_is_called_as_it_is():
    class Reordering:
        def __call__(self, *arguments):
            self.launch(*reversed(arguments))

    wrapper, passed = Reordering(), []
    wrapper.launch = lambda *arguments: passed.append(arguments)
    launcher_for(SimpleNamespace(run=wrapper, function=7, packed_metadata=8))(33, 9, ("q",))
    assert passed == [("q", None, None, None, 8, 7, 9, 1, 1, 33)]


@pytest.mark.targets(only=["triton-sm_90"])
def test_a_profiler_sees_every_launch(config, monkeypatch):
    inputs = config.inputs(8)
    config.run(inputs, [0, 8])
    assert not has_hooks()
    run, asked = JITFunction.run, []
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: asked.append(a[0]) or run(*a, **k))
    config.run(inputs, [0, 8])
    assert not asked
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [print])
    config.run(inputs, [0, 8])
    assert len(asked) == 3  # Triton's own path, which passes the hooks on
