"""Which inputs the Triton kernels read in place, and by which strides."""

import torch

from packattn.backends.triton.tensors import byte_strides, readable


def test_only_what_16_byte_loads_cannot_read_is_copied():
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
    for x, in_place, strides in cases:
        found = readable(x, group=2)
        assert (found is x) == in_place
        assert byte_strides(found.shape, found.stride(), found.itemsize, group=2) == (0, *strides)
        assert torch.equal(found, x)
