"""The suite's checks can fail: one key too many or too few, in either pass, is caught."""

import inspect

import pytest

from packattn import Layout
from packattn.backend_checks import counting, isolation
from packattn.backend_checks.config import Mismatch
from packattn.backends import BACKENDS

LAYOUT, WINDOW = Layout.from_lengths([70]), (60, 0)


def plant(monkeypatch, backend, direction, change):
    honest = getattr(BACKENDS[backend], direction)
    monkeypatch.setattr(
        BACKENDS[backend], direction, lambda call, *rest: honest(change(call), *rest)
    )


@pytest.mark.targets(without=["interpreted"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("window", [(60, 1), (61, 0), (59, 0)], ids=str)
def test_a_mask_that_is_off_by_one(config, monkeypatch, direction, window):
    counting.check(config, LAYOUT, 70, window=WINDOW)
    wrong = {"window_left": window[0], "window_right": window[1]}
    plant(monkeypatch, config.backend, direction, lambda call: call._replace(**wrong))
    with pytest.raises(Mismatch):
        counting.check(config, LAYOUT, 70, window=WINDOW)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_boundary_that_is_off_by_one(config, monkeypatch, direction):
    def moved(call):
        return call._replace(cu_seqlens_q=call.cu_seqlens_q - (call.cu_seqlens_q == 3).int())

    layout = Layout.from_lengths([3, 4])
    isolation.check(config, layout, 8)
    plant(monkeypatch, config.backend, direction, moved)
    with pytest.raises(Mismatch):
        isolation.check(config, layout, 8)


@pytest.mark.targets(only=["interpreted"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_fault_in_the_kernels_own_mask(config, monkeypatch, direction):
    from packattn.backends.triton.kernels import forward, gradients, scores

    def one_key_more(*arguments, **keywords):
        given = inspect.signature(scores.apply_mask.fn).bind(*arguments, **keywords).arguments
        doc = given["doc"]._replace(window_right=given["doc"].window_right + 1)
        return scores.apply_mask(**given | {"doc": doc})

    counting.check(config, LAYOUT, 70)
    module = {"forward": forward, "backward": gradients}[direction]
    monkeypatch.setattr(module, "apply_mask", one_key_more)
    with pytest.raises(Mismatch):
        counting.check(config, LAYOUT, 70)
