"""Which tensors a kernel can read in place with 16-byte loads."""

from __future__ import annotations


def vector_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], element_size: int
) -> tuple[int, int, int] | None:
    """The bytes from one row, token and head to the next, if each head is whole aligned vectors."""
    # The stride of an axis of size 1 is never used, and torch leaves any number there.
    *outer, token, head, last = (
        stride * element_size if extent > 1 else 0
        for stride, extent in zip(strides, shape, strict=True)
    )
    row = outer[0] if outer else 0
    if last != element_size or (row | token | head | shape[-1] * element_size) % 16:
        return None
    return row, token, head
