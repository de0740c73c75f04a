"""Any strides, any alignment and any kind of offsets give the bits of the plain call."""

import pytest
import torch

from packattn import Layout, api
from packattn.backend_checks import accuracy
from packattn.backend_checks.config import Inputs, differentiate
from packattn.backend_checks.isolation import require_same_bits
from tests.contract.helpers import matches_reference

OFFSETS = [0, 3, 70]


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def from_fused_qkv(x):
    return torch.stack([x * torch.nan, x, x * torch.nan], 1)[:, 1]


def reordered(*order):
    back = torch.tensor(order).argsort().tolist()
    return lambda x: x.permute(order).contiguous().permute(back)


def with_odd_token_stride(x):
    return x.new_empty(len(x), x[0].numel() + 1)[:, 1:].unflatten(1, x.shape[1:]).copy_(x)


VIEWS = {
    "sliced from fused qkv": from_fused_qkv,
    "heads first": reordered(1, 0, 2),
    "channels first": reordered(2, 1, 0),
    "one element into its storage": shifted,
    "odd token stride": with_odd_token_stride,
}


@pytest.mark.targets(slow=["interpreted", "triton-sm_80"])
@pytest.mark.parametrize("view", VIEWS)
def test_input_strides(target, config, view):
    inputs = config.inputs(70)
    found = matches_reference(config, Inputs(*map(VIEWS[view], inputs[:4])), OFFSETS)
    if target.backend != "torch":
        require_same_bits(found, config.run(inputs, OFFSETS), "with the memory layout")


def test_expanded_inputs_and_gradient(config):
    """`out.sum().backward()` gives a gradient whose strides are all 0."""
    q, k, v, d_out = config.inputs(70)[:4]
    ones = d_out.new_ones(()).expand_as(d_out)
    matches_reference(config, Inputs(q[:, :1].expand_as(q), k, v[:1].expand_as(v), ones), OFFSETS)


def test_the_gradient_of_a_concatenated_output(config):
    inputs = config.inputs(70)
    wide = torch.cat([inputs.d_out, inputs.q[..., :3]], 2)
    matches_reference(config, inputs._replace(d_out=wide[..., :64]), OFFSETS)


def test_a_token_stride_past_32_bits(config):
    inputs = config.inputs(3)
    # Untouched pages of host memory cost nothing, and `empty` may fill them.
    storage = inputs.q.new_empty(0).set_(torch.UntypedStorage(2**32 + 1024, device=config.device))
    far = [
        storage.as_strided(x.shape, (2**30, 64, 1), 128 * i).copy_(x)
        for i, x in enumerate(inputs[:4])
    ]
    require_same_bits(config.run(Inputs(*far), [0, 3]), config.run(inputs, [0, 3]), "far apart")


def test_rows_are_read_in_place(config):
    """As a model holds them: `[batch, heads, length, head_dim]`, with padding at a row's end."""
    layout = Layout.from_segment_ids([[1] * 66 + [0] * 4, [0] + [1] * 3 + [2] * 66])
    inputs = config.inputs(140)
    rows = Inputs(*(reordered(0, 2, 1, 3)(x.unflatten(0, (2, 70))) for x in inputs[:4]))
    found = differentiate(
        lambda q, k, v, _: api.run(q, k, v, layout, backend=config.backend), rows, None
    )
    found = {name: x if name == "lse" else x.flatten(0, 1) for name, x in found.items()}
    accuracy.compare(found, inputs, layout)


def test_any_kind_of_offsets(config):
    inputs, on_device = config.inputs(8), torch.tensor([0, 9, 3, 9, 8], device=config.device)
    expected = matches_reference(config, inputs, [0, 3, 8])
    for offsets in (
        (0, 3, 8),
        torch.tensor([0, 3, 8]),
        torch.tensor([0, 3, 8], dtype=torch.int32),
        on_device[::2],
        on_device.int()[::2],
        Layout.from_lengths([3, 5]).to(config.device),
    ):
        require_same_bits(config.run(inputs, offsets), expected, f"with {offsets}")


def test_offsets_overwritten_before_the_backward(config):
    inputs = config.inputs(8)
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32, device=config.device)

    def attend(q, k, v, _):
        results = api.run(q, k, v, offsets, backend=config.backend)
        offsets[1] = 8
        return results

    for boundaries in [0, 3, 8], [0, 8]:
        found = differentiate(attend, inputs, None)
        require_same_bits(found, config.run(inputs, boundaries), "with reused offsets")


@pytest.mark.targets(only=["gpu"])
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(config):
    config = config._replace(device=torch.device("cuda", 1))
    with torch.cuda.device(0):
        matches_reference(config, config.inputs(70), OFFSETS)
