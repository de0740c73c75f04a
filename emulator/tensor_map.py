"""cuTensorMapEncodeTiled, with the rules that the driver's documentation gives for it."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from emulator.errors import LaunchError, NotEmulatedError

# `TensorMap` in native/tensor_map.h: the address, the flags, the strides' low and high bits, the
# sizes, and the box.
_LAYOUT = struct.Struct("QI4II5I3x5B68x")
_VERSION = 1 << 1
# Of the second word. It is always set here, and host code clears it for a tensor under 128 KB.
LARGE_TENSOR_BIT = 1 << 21
# For each CUtensorMapDataType, its name and its format in a map.
_TYPES = (
    *(("u8", 0), ("u16", 1), ("u32", 2), ("s32", 3), ("u64", 4), ("s64", 5)),
    *(("f16", 6), ("f32", 7), ("f64", 9), ("bf16", 10), ("f32", 8)),
)
_SWIZZLE_SPANS = (16, 32, 64, 128)


def encode(
    data_type: int,
    address: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    *,
    swizzle: int = 0,
    fill: int = 0,
    element_strides: Sequence[int] = (),
    interleave: int = 0,
) -> bytes:
    """Axes go from the innermost out. `strides` are in bytes and leave out the innermost."""
    if not 0 <= data_type < len(_TYPES) or not 0 <= swizzle < len(_SWIZZLE_SPANS):
        raise NotEmulatedError(f"tensor map: data type {data_type} with swizzle {swizzle}")
    name, element_format = _TYPES[data_type]
    bits = int(name.lstrip("usbf"))
    rank, span = len(sizes), _SWIZZLE_SPANS[swizzle]
    _require(1 <= rank <= 5, f"the rank is {rank}, and must be from 1 to 5")
    _require(address % 16 == 0 < address, f"the address {address:#x} must be a multiple of 16")
    _require(all(0 < n <= 2**32 for n in sizes), f"the sizes {sizes} must be from 1 to 2^32")
    _require(
        all(0 <= n < 2**40 and n % 16 == 0 for n in strides),
        f"the strides {strides} must be multiples of 16 bytes below 2^40",
    )
    _require(all(0 < n <= 256 for n in box), f"the box {box} must have sizes from 1 to 256")
    _require(
        all(0 < n <= 8 for n in element_strides),
        f"the element strides {element_strides} must be from 1 to 8",
    )
    row = box[0] * bits // 8
    _require(row % 16 == 0, f"a row of the box has {row} bytes, and must have a multiple of 16")
    _require(
        not swizzle or row <= span, f"a row of the box has {row} bytes, over the swizzle's {span}"
    )
    _require(not fill or "f" in name, "only a floating-point tensor can be filled with NaN")
    if interleave or any(n != 1 for n in element_strides) or (swizzle and row < span):
        raise NotEmulatedError(
            "tensor map: interleaving, element strides and rows shorter than the swizzle's span"
        )

    def last_indices(counts: Sequence[int]) -> list[int]:
        return [*(n - 1 for n in counts), 0, 0, 0, 0][:5]

    flags = _VERSION | rank - 1 << 4 | element_format << 7 | swizzle << 13 | bool(fill) << 15
    steps = [*(stride // 16 for stride in strides), 0, 0, 0, 0][:4]
    return _LAYOUT.pack(
        address,
        flags | LARGE_TENSOR_BIT,
        *(step % 2**32 for step in steps),
        sum(step >> 32 << 4 * axis for axis, step in enumerate(steps)),
        *last_indices(sizes),
        *last_indices(box),
    )


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise LaunchError(f"tensor map: {rule}")
