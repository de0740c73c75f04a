"""The backends, and the choice among them."""

from __future__ import annotations

import warnings

from packattn.backends import cuda, gpu, triton, tuning
from packattn.backends import torch as torch_backend
from packattn.backends.call import Call
from packattn.backends.protocol import Backend

BACKENDS: dict[str, Backend] = {"cuda": cuda, "triton": triton, "torch": torch_backend}

_warned: set[str] = set()


def choose(call: Call) -> Backend:
    """The backend that runs `call`. One that is asked for by name never falls back.

    `auto` takes `cuda` only where it has passed its checks on this GPU model and was faster.
    """
    name = call.backend
    if name == "auto":
        name = _best_for(call)
        if name != "torch":
            return BACKENDS[name]
    if reason := _why_not(BACKENDS[name], call):
        raise ValueError(f"backend={name!r} cannot run this call: {reason}")
    return BACKENDS[name]


def _best_for(call: Call) -> str:
    """A kernel backend that takes `call`, or else "torch", which may not."""
    target = gpu.driver.describe(call.q.device)
    if target is None:
        return "torch"
    if tuning.prefers_cuda(target, call) and _why_not(cuda, call) is None:
        return "cuda"
    reason = _why_not(triton, call)
    if reason is None:
        return "triton"
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"packattn is using its slower 'torch' backend, and not 'triton': {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    return "torch"


def _why_not(backend: Backend, call: Call) -> str | None:
    return (
        backend.why_unusable(call.q.device)
        or backend.SUPPORTS.why_refused(call)
        or backend.why_refused(call)
    )
