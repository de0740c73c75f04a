"""Tests the one unusual thing that the Hopper kernels ask of TMA. See csrc/sm90/source.cuh."""

from __future__ import annotations

import time

import torch

from packattn.backends import gpu
from packattn.backends.call import Call
from packattn.backends.cuda import extension, launch, support

_START = 128  # tokens before the document. Whole tiles, which need no negative coordinate
_PATIENCE = 20.0  # seconds


def probe_tma(device: torch.device) -> None:
    """Raises RuntimeError unless a negative coordinate on a repeated axis gives rows of zeros.

    Two forwards differ only in whether their document fills its tiles. The full one has no negative
    coordinate, so a fault that it shows has another cause. Where no TMA is used, nothing runs.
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
    """With all scores 0, the output is the running mean of v. Around the document lies NaN."""
    rows = slice(_START, _START + length)
    values = torch.arange(length * 64).view(length, 1, 64) % 7 + 1.0
    expected = values.cumsum(0) / torch.arange(1, length + 1).view(-1, 1, 1)
    inputs = torch.full((2, 3 * _START, 1, 64), torch.nan, dtype=torch.bfloat16)
    inputs[0, rows], inputs[1, rows] = 0, values
    zeros, v = inputs.to(device)
    offsets = torch.tensor([0, rows.start, rows.stop], dtype=torch.int32, device=device)
    call = Call(zeros, zeros, v, offsets, window_right=0)
    try:
        out, _ = launch.forward(call)
        if not _finishes(device):
            return f"the kernel hangs for over {_PATIENCE:.0f} s"
        error = (out.cpu()[rows] - expected).abs().max()
    except RuntimeError as failure:
        return f"the kernel raises {str(failure).splitlines()[0]!r}"
    if error.isnan():
        return "the output has NaN from outside the document"
    return f"the output is off by {error:.2g}" if error > 0.05 else None


def _finishes(device: torch.device) -> bool:
    """Polls, because a wait for bytes that never land would hang `synchronize` too."""
    deadline = time.monotonic() + _PATIENCE
    while device.type == "cuda" and not torch.cuda.current_stream(device).query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
