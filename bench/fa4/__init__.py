"""FlashAttention 4's own sm_90 kernels and host code on the emulator, forward and backward."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

from bench.fa4 import kernels, package
from packattn.backend_checks.config import Inputs, Results
from packattn.bench.case import Case

_ALIGNMENT = 512  # of torch's allocations on a GPU
_FILLED_BY_A_BLOCK = 4096  # words


def run(case: Case, inputs: Inputs) -> Iterator[Results]:
    """Calls `flash_attn_varlen_func` with its defaults, on a stand-in for sm_90."""
    if case.has_trees:
        raise ValueError("FlashAttention 4 takes no trees")
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    cu_seqlens, longest = torch.tensor(case.offsets, dtype=torch.int32), max(case.lengths)
    with _interface() as interface:
        out, _ = interface.flash_attn_varlen_func(
            q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens,
            max_seqlen_q=longest, max_seqlen_k=longest, causal=case.causal,
        )  # fmt: skip
    yield {"out": out.detach()}
    with _interface():
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), inputs.d_out)
    yield {"dq": dq, "dk": dk, "dv": dv}


@contextmanager
def _interface() -> Iterator[ModuleType]:
    with warnings.catch_warnings(record=True):  # the DSL's, about how FlashAttention calls it
        interface = package.interface()
        with kernels.emulated(interface), mock.patch.object(interface, "torch", _GpuTorch()):
            yield interface


class _GpuTorch:
    """Stands for `torch`, and allocates as it does on a GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def empty(self, *size: Any, **options: Any) -> torch.Tensor:
        """Host code insists on more alignment than a CPU tensor has."""
        unaligned = torch.empty(*size, **options)
        memory = torch.empty(unaligned.nbytes + _ALIGNMENT, dtype=torch.uint8).numpy()
        start = -memory.ctypes.data % _ALIGNMENT
        aligned = torch.from_numpy(memory[start : start + unaligned.nbytes])
        return aligned.view(unaligned.dtype).view(unaligned.shape).copy_(unaligned)

    def zeros(self, *size: Any, **options: Any) -> torch.Tensor:
        """On a GPU this is a launch. Under GQA it clears the float32 sums of dK and dV."""
        result = self.empty(*size, **options)
        words = result.view(torch.int32)
        blocks = triton.cdiv(words.numel(), _FILLED_BY_A_BLOCK)
        fill_with_zeros[blocks,](words, words.numel(), _FILLED_BY_A_BLOCK)
        return result


@triton.jit  # type: ignore[untyped-decorator]
def fill_with_zeros(words: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    """The least work that could do it, so that any error in the counts favours FlashAttention."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + index, 0, mask=index < count)
