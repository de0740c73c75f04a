"""Tests that TMA zero-fills a partial tile as the Hopper kernels need.

See csrc/sm90/tma_load.cuh.
"""

from __future__ import annotations

import time

import torch

from packattn.backends import gpu
from packattn.backends.call import Call
from packattn.backends.cuda import extension, launch, support

_START = 128  # tokens before the document. Whole tiles, which need no negative coordinate
_TIMEOUT = 20.0  # seconds


def probe_tma(device: torch.device) -> None:
    """Raises RuntimeError unless a negative coordinate on a repeated axis gives rows of zeros.

    Two forwards differ only in whether their document fills its tiles. The first has no negative
    coordinate, so if it fails the cause is another. On a GPU that uses no TMA, nothing runs.
    """
    target = gpu.driver.describe(device)
    if target is None or target.arch != "sm_90":
        return
    if support.kernel_capability(extension.load(), target.arch) != 90:
        return
    if fault := _fault(device, length=128):
        raise RuntimeError(
            f"the sm_90 forward fails on whole tiles, with no negative TMA coordinate: {fault}"
        )
    if fault := _fault(device, length=5):
        raise RuntimeError(
            "TMA on this GPU does not give zeros for a negative coordinate on a repeated axis, "
            f"which the sm_90 kernels need: whole tiles pass, and with a short one {fault}. "
            "PACKATTN_CUDA_KERNELS=sm80 runs kernels that use no TMA"
        )


def _fault(device: torch.device, length: int) -> str | None:
    """What is wrong with the forward of one document that has NaN on both sides, or None.

    All its scores are 0, so the output must be the running mean of v.
    """
    rows = slice(_START, _START + length)
    values = torch.arange(length * 64).view(length, 1, 64) % 7 + 1.0
    expected = values.cumsum(0) / torch.arange(1, length + 1).view(-1, 1, 1)
    inputs = torch.full((2, 3 * _START, 1, 64), torch.nan, dtype=torch.bfloat16)
    inputs[0, rows], inputs[1, rows] = 0, values
    zeros, v = inputs.to(device)
    cu_seqlens = torch.tensor([0, rows.start, rows.stop], dtype=torch.int32, device=device)
    call = Call(q=zeros, k=zeros, v=v, cu_seqlens_q=cu_seqlens, window_right=0)
    try:
        out, _ = launch.forward(call)
        if not _finishes(device):
            return f"the kernel hangs for over {_TIMEOUT:.0f} s"
        error = (out.cpu()[rows] - expected).abs().max()
    except RuntimeError as failure:
        return f"the kernel raises {str(failure).splitlines()[0]!r}"
    if error.isnan():
        return "the output has NaN from outside the document"
    return f"the output is off by {error:.2g}" if error > 0.05 else None


def _finishes(device: torch.device) -> bool:
    """Polls, because `synchronize` would hang with a kernel whose TMA load never completes."""
    deadline = time.monotonic() + _TIMEOUT
    while device.type == "cuda" and not torch.cuda.current_stream(device).query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
