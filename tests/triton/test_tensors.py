"""Which inputs the Triton kernels read in place, and by which strides."""

import torch

from packattn.backends.triton.tensors import InputBinder


def test_a_binder_follows_each_input_and_not_the_one_before():
    storage = torch.randn(5 * 2 * 16 + 1, dtype=torch.float16)
    wide = storage[:-1].view(5, 2, 16)
    contiguous = wide[..., :8].contiguous()
    cases = [  # an input, whether it is read in place, and its token and head strides in bytes
        (contiguous, True, (32, 16)),
        (wide[..., :8], True, (64, 32)),
        (storage[1:].view(5, 2, 16)[..., :8], False, (32, 16)),  # those strides, but misaligned
        (wide[..., ::2], False, (32, 16)),
        (contiguous.transpose(0, 1).contiguous().transpose(0, 1), True, (16, 80)),
    ]
    binder = InputBinder(group=2)
    for x, in_place, strides in cases + cases[::-1]:
        bound = binder.bind(x)
        assert (bound.data is x, (bound.token_bytes, bound.head_bytes)) == (in_place, strides)
        assert torch.equal(bound.data, x)
