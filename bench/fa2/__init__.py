"""FlashAttention 2's own kernels on the emulator: causal, bfloat16, forward and backward."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cache

import torch

from bench.fa2 import source
from packattn.backend_checks.config import Inputs, Results
from packattn.bench.case import Case

_POINTERS = (
    *("q", "k", "v", "out", "lse", "cu_seqlens", "d_out", "d_q", "d_k", "d_v"),
    *("d_k_per_head", "d_v_per_head", "dq_accum", "delta", "rng_state"),
)
_COUNTS = "tokens", "documents", "max_seqlen", "heads", "kv_heads"
_SPARE_ROWS = 128  # for each document, in dq_accum and delta


class _Fa2Arguments(ctypes.Structure):
    """`Fa2Arguments` of bridge.cu, field for field."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in _COUNTS),
    )


def run(case: Case, inputs: Inputs) -> Iterator[Results]:
    """Allocates as `flash_attn_varlen_func` does with its defaults. Call it in `emulator.gpu`."""
    if case.dtype != torch.bfloat16 or not case.causal:
        raise ValueError("only FlashAttention's causal bfloat16 kernels are compiled")
    if case.has_trees:
        raise ValueError("FlashAttention 2 takes no trees")
    q, k, v, d_out, _ = inputs
    out, d_q, d_k, d_v = map(torch.empty_like, (q, q, k, v))
    rows = case.tokens + _SPARE_ROWS * len(case.lengths)
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "out": out,
        "lse": torch.empty(case.heads, case.tokens),
        "cu_seqlens": torch.tensor(case.offsets, dtype=torch.int32),
        "d_out": d_out,
        "d_q": d_q,
        "d_k": d_k,
        "d_v": d_v,
        "d_k_per_head": torch.empty_like(q) if case.gqa else d_k,
        "d_v_per_head": torch.empty_like(q) if case.gqa else d_v,
        "dq_accum": torch.empty(rows, case.heads, case.head_dim),
        "delta": torch.empty(case.heads, rows),
        "rng_state": torch.zeros(2, dtype=torch.int64),
    }
    arguments = _Fa2Arguments(
        **{name: tensors[name].data_ptr() for name in _POINTERS},
        tokens=case.tokens,
        documents=len(case.lengths),
        max_seqlen=max(case.lengths),
        heads=case.heads,
        kv_heads=case.kv_heads,
    )
    library = _load(case.head_dim)
    for function, results in (
        (library.fa2_forward, {"out": out}),
        (library.fa2_backward, {"dq": d_q, "dk": d_k, "dv": d_v}),
    ):
        function.restype = ctypes.c_char_p
        if error := function(ctypes.byref(arguments)):
            raise RuntimeError(f"FlashAttention 2 failed: {error.decode()}")
        yield results


@cache
def _load(head_dim: int) -> ctypes.CDLL:
    return ctypes.CDLL(str(source.library(head_dim)))
