"""FlashAttention 2's own kernels on the emulator: causal, bfloat16, forward and backward."""

from __future__ import annotations

import ctypes
from functools import cache

import torch

from bench.fa2 import source
from packattn.bench.case import Answer, Case, Inputs

_POINTERS = (
    *("q", "k", "v", "out", "lse", "offsets", "d_out", "d_q", "d_k", "d_v"),
    *("d_k_per_head", "d_v_per_head", "d_q_accumulator", "delta", "rng_state"),
)
_COUNTS = "tokens", "documents", "longest", "heads", "kv_heads"
_SPARE_ROWS = 128  # for each document, in its float32 buffers


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in _COUNTS),
    )


def run(case: Case, inputs: Inputs) -> Answer:
    """Allocates as `flash_attn_varlen_func` does with its defaults. Call it in `emulator.gpu`."""
    if case.dtype != torch.bfloat16 or not case.causal:
        raise ValueError("only FlashAttention's causal bfloat16 kernels are compiled")
    q, k, v, d_out = inputs
    out, d_q, d_k, d_v = map(torch.empty_like, (q, q, k, v))
    per_head = (torch.empty_like(q), torch.empty_like(q)) if case.grouped else (d_k, d_v)
    rows = case.tokens + _SPARE_ROWS * len(case.lengths)
    tensors = (
        *(q, k, v, out, torch.empty(case.heads, case.tokens)),
        *(torch.tensor(case.offsets, dtype=torch.int32), d_out, d_q, d_k, d_v, *per_head),
        *(torch.empty(rows, case.heads, case.head_dim), torch.empty(case.heads, rows)),
        torch.zeros(2, dtype=torch.int64),
    )
    counts = case.tokens, len(case.lengths), max(case.lengths), case.heads, case.kv_heads
    call = _Call(*(x.data_ptr() for x in tensors), *counts)
    library = _load(case.head_dim)
    for function in library.fa2_forward, library.fa2_backward:
        function.restype = ctypes.c_char_p
        if error := function(ctypes.byref(call)):
            raise RuntimeError(f"FlashAttention 2 failed: {error.decode()}")
    return Answer(out, d_q, d_k, d_v)


@cache
def _load(head_dim: int) -> ctypes.CDLL:
    return ctypes.CDLL(str(source.library(head_dim)))
