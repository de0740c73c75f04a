"""Checks `cu_seqlens` that are already on the GPU, with no sync, and copies them to int32.

The assertions have their own kernel: in an attention kernel, one makes `ptxas` serialise `wgmma`.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.documents import clamp

BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["stride", "count", "tokens", "row_length"], debug=True)
def check_offsets(
    cu_seqlens: tl.tensor,
    seqused: tl.tensor,
    copy: tl.tensor,
    stride: tl.int64,
    count: tl.int64,
    tokens: tl.int64,
    row_length: tl.int64,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    starts_segment = entry + 1 < count
    start = tl.load(cu_seqlens + entry * stride, mask=entry < count, other=0).to(tl.int64)
    stop = tl.load(cu_seqlens + (entry + 1) * stride, mask=starts_segment, other=0).to(tl.int64)
    seqlen = tl.where(starts_segment, stop - start, 0)
    tl.device_assert((entry > 0) | (start == 0), "packattn: cu_seqlens must start at 0")
    tl.device_assert(seqlen >= 0, "packattn: cu_seqlens must not decrease")
    tl.device_assert(start <= tokens, "packattn: cu_seqlens must not pass the number of tokens")
    if seqused is not None:
        seqlen = tl.load(seqused + entry, mask=starts_segment, other=0).to(tl.int64)
    tl.device_assert(
        start % row_length + seqlen <= row_length,
        "packattn: a document in cu_seqlens must not cross the end of a row",
    )
    tl.store(copy + entry, clamp(start, 0, tokens).to(tl.int32), mask=entry < count)
