"""TMA over a tensor map of five axes, two of them with the same stride, in Triton's own PTX.

Each kernel loads a short run of tokens into a tile, and must get zeros in the tile's other rows.
"""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

import emulator

TOKENS, HEADS, DIM = 16, 2, 64  # of a tile
START, COUNT = 3, 5


@triton.jit
def load_from_negative_step(x, result, row, start, step, head, SIZE: tl.constexpr):
    tl.store(result + tl.arange(0, SIZE), x.load([row, start, step, head, 0]).reshape(SIZE))


@triton.jit
def load_as_triton_does(x, result, start, count, head, SIZE: tl.constexpr):
    tl.store(result + tl.arange(0, SIZE), load_ragged(x, start, count, [0, head, 0]).reshape(SIZE))


def run(zeros):
    """The tile, the right one, and the launch. `zeros` is "above" or "below" the tokens."""
    x = torch.randn(2, 40, 2 * HEADS, DIM, generator=torch.Generator().manual_seed(0)).bfloat16()
    result, expected = x.new_empty(TOKENS, HEADS, DIM), x.new_zeros(TOKENS, HEADS, DIM)
    rows = slice(-COUNT, None) if zeros == "above" else slice(COUNT)
    expected[rows] = x[1, START : START + COUNT, HEADS:]
    with emulator.gpu("sm_90") as gpu:
        if zeros == "above":
            shape = [*x.shape[:2], TOKENS, *x.shape[2:]]
            strides = [*x.stride()[:2], *x.stride()[1:]]
            source = TensorDescriptor(x, shape, strides, [1, 1, TOKENS, HEADS, DIM])
            corner = 1, START, COUNT - TOKENS, HEADS
            load_from_negative_step[1,](source, result, *corner, result.numel())
        else:
            source = create_ragged_descriptor(x[1], [TOKENS, HEADS, DIM])
            load_as_triton_does[1,](source, result, START, COUNT, HEADS, result.numel())
    return result, expected, gpu.launches[0]
