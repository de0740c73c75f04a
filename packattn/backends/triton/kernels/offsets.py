"""Checks offsets that are already on the GPU, with no sync, and makes the kernels' copy of them.

The assertions live here because one inside an attention kernel makes `ptxas` serialise `wgmma`.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.documents import clamp

BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["stride", "count", "tokens", "row_length"], debug=True)
def check_offsets(
    given: tl.tensor,
    used: tl.tensor,
    copy: tl.tensor,
    stride: tl.int64,
    count: tl.int64,
    tokens: tl.int64,
    row_length: tl.int64,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    starts_slot = entry + 1 < count
    start = tl.load(given + entry * stride, mask=entry < count, other=0).to(tl.int64)
    stop = tl.load(given + (entry + 1) * stride, mask=starts_slot, other=0).to(tl.int64)
    length = tl.where(starts_slot, stop - start, 0)
    tl.device_assert((entry > 0) | (start == 0), "packattn: cu_seqlens must start at 0")
    tl.device_assert(length >= 0, "packattn: cu_seqlens must not decrease")
    tl.device_assert(start <= tokens, "packattn: cu_seqlens must not pass the number of tokens")
    if used is not None:
        length = tl.load(used + entry, mask=starts_slot, other=0).to(tl.int64)
    tl.device_assert(
        start % row_length + length <= row_length,
        "packattn: a document in cu_seqlens must not cross the end of a row",
    )
    tl.store(copy + entry, clamp(start, 0, tokens).to(tl.int32), mask=entry < count)
