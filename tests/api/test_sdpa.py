import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import packattn
from packattn import Layout
from packattn.backends import torch as torch_backend

OFFSETS = [0, 3, 8, 10, 16]  # two rows of 8


def inputs(kv_heads=4):
    torch.manual_seed(0)
    shapes = [(2, 8, heads, 16) for heads in (4, kv_heads, kv_heads)]
    return [torch.randn(shape, dtype=torch.float64).transpose(1, 2) for shape in shapes]


def block_mask(causal):
    ids = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [2, 2, 3, 3, 3, 3, 3, 3]])
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    return mask.tril() if causal else mask


class TestFunction:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"is_causal": True, "scale": 0.3},
            {"attn_mask": block_mask(True)},
            {"dropout_p": 0.5},
        ],
    )
    def test_without_offsets_it_is_torchs(self, options):
        ours = packattn.scaled_dot_product_attention(*inputs(), **options)
        assert torch.equal(ours, F.scaled_dot_product_attention(*inputs(), **options))

    def test_causal_masks_align_top_left(self):
        v = torch.arange(5.0).view(1, 1, 5, 1)
        out = packattn.scaled_dot_product_attention(0 * v[:, :, :2], 0 * v, v, is_causal=True)
        assert out.flatten().tolist() == [0, 0.5]

    @pytest.mark.parametrize("causal", [True, False])
    @pytest.mark.parametrize(("kv_heads", "enable_gqa"), [(4, False), (2, True), (1, False)])
    def test_equals_a_block_diagonal_mask(self, causal, kv_heads, enable_gqa):
        x = [t.requires_grad_() for t in inputs(kv_heads)]
        options = {"scale": 0.3, "enable_gqa": enable_gqa}
        ours = packattn.scaled_dot_product_attention(
            *x, is_causal=causal, cu_seqlens=OFFSETS, **options
        )
        theirs = F.scaled_dot_product_attention(*x, block_mask(causal), **options)
        torch.testing.assert_close(
            [ours, *torch.autograd.grad(ours, x, x[0])],
            [theirs, *torch.autograd.grad(theirs, x, x[0])],
        )

    def test_keys_broadcast_over_the_batch(self):
        q, k, v = inputs()
        ours = packattn.scaled_dot_product_attention(q, k[:1], v[:, :1], cu_seqlens=OFFSETS)
        theirs = F.scaled_dot_product_attention(q, k[:1], v[:, :1], block_mask(False))
        torch.testing.assert_close(ours, theirs)

    def test_inputs_are_read_in_place(self):
        x = [t.contiguous() for t in inputs()]
        with mock.patch.object(torch_backend, "forward", wraps=torch_backend.forward) as forward:
            packattn.scaled_dot_product_attention(*x, cu_seqlens=OFFSETS)
        assert [t.data_ptr() for t in forward.call_args[0][0][:3]] == [t.data_ptr() for t in x]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"attn_mask": block_mask(True)}, "attn_mask"),
            ({"cu_seqlens": [0, 5, 16]}, r"cross the end of a row.*cu_seqlens\[1\] is 5"),
            ({"key": torch.zeros(2, 4, 9, 16)}, "key must have the batch and length"),
            ({"key": torch.zeros(2, 2, 8, 16)}, "enable_gqa"),
            ({"query": torch.zeros(4, 8, 16)}, r"query must be \[batch, heads, length, head_dim\]"),
        ],
    )
    def test_refusals(self, change, message):
        arguments = dict(zip(["query", "key", "value"], inputs(), strict=True), cu_seqlens=OFFSETS)
        with pytest.raises(ValueError, match=message):
            packattn.scaled_dot_product_attention(**arguments | change)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48, dtype=torch.float64)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).view(2, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return x + out.transpose(1, 2).flatten(2).sin()


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed, Megatron and Unsloth each have."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def non_reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def offloaded(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(x)


def nested(outer, inner):
    return lambda layer, x: outer(lambda y: inner(layer, y * 1).clone(), x)


WRAPPERS = {
    "plain": lambda layer, x: layer(x),
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "own function": OwnCheckpoint.apply,
    "offloaded": offloaded,
    "reentrant in non-reentrant": nested(non_reentrant, reentrant),
    "non-reentrant in reentrant": nested(reentrant, non_reentrant),
    "non-reentrant twice": nested(non_reentrant, non_reentrant),
    "offloaded in non-reentrant": nested(non_reentrant, offloaded),
    "compiled": lambda layer, x: torch.compile(layer, backend="aot_eager")(x),
    "compiled in reentrant": lambda layer, x: reentrant(torch.compile(layer, backend="eager"), x),
}


def gradients(step):
    torch.manual_seed(0)
    layers = nn.ModuleList([Layer(), Layer()])
    x = torch.randn(2, 8, 16, dtype=torch.float64, requires_grad=True)
    step(layers, x)
    return [x.grad, *(parameter.grad for parameter in layers.parameters())]


def masked_step(layers, x):
    layers[1](layers[0](x, block_mask(True)), block_mask(True)).square().sum().backward()


class TestPacked:
    @pytest.mark.parametrize("where", ["inside", "after", "inside another block"])
    @pytest.mark.parametrize("name", WRAPPERS)
    def test_gradients(self, name, where):
        def step(layers, x):
            wrap = WRAPPERS[name]
            with packattn.packed(Layout.from_cu_seqlens(OFFSETS)):
                loss = wrap(layers[1], wrap(layers[0], x)).square().sum()
                if where == "inside":
                    loss.backward()
            if where == "after":
                loss.backward()
            if where == "inside another block":
                with packattn.packed([0, 1, 8, 16]):
                    layers[0](x)
                    loss.backward()

        torch.testing.assert_close(gradients(step), gradients(masked_step))
        assert not torch._C._len_torch_function_stack()

    @pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
    def test_a_checkpoint_around_the_block_reroutes_only_the_block(self, wrap):
        def model(layers, x):
            with packattn.packed(OFFSETS):
                x = layers[0](x)
            return layers[1](x)

        torch.testing.assert_close(
            gradients(lambda layers, x: wrap(lambda y: model(layers, y), x).sum().backward()),
            gradients(lambda layers, x: layers[1](layers[0](x, block_mask(True))).sum().backward()),
        )

    def test_a_backward_that_raises_leaves_no_mode_behind(self):
        def fails_the_second_time(x):
            if torch.is_grad_enabled():
                raise ZeroDivisionError
            return Layer()(x)

        with packattn.packed(OFFSETS):
            out = reentrant(fails_the_second_time, torch.zeros(2, 8, 16).double().requires_grad_())
        with pytest.raises(ZeroDivisionError):
            out.sum().backward()
        assert not torch._C._len_torch_function_stack()

    def test_unknown_saved_tensor_hooks_are_refused_only_inside(self):
        def hooks():
            return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)

        x = torch.zeros(2, 8, 16, dtype=torch.float64)
        with hooks(), packattn.packed(OFFSETS):
            Layer()(x)
        with pytest.raises(RuntimeError, match="Enter packattn"), packattn.packed(OFFSETS), hooks():
            Layer()(x)

    def test_a_function_with_no_ctx_is_refused(self):
        class NoContext(torch.autograd.Function):
            forward = staticmethod(lambda x: Layer()(x))
            setup_context = staticmethod(lambda ctx, inputs, output: None)

        with pytest.raises(RuntimeError, match="NoContext"), packattn.packed(OFFSETS):
            NoContext.apply(torch.zeros(2, 8, 16, dtype=torch.float64))

    @pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
    def test_multihead_attention_is_refused(self, mode):
        layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
        with (
            pytest.raises(RuntimeError, match="MultiheadAttention"),
            mode(),
            packattn.packed(OFFSETS),
        ):
            layer(torch.zeros(2, 8, 16))

    def test_a_block_that_reroutes_nothing_raises(self):
        with pytest.raises(RuntimeError, match="nothing in this"), packattn.packed(OFFSETS):
            torch.ones(3).sum()

    def test_the_models_own_error_comes_through(self):
        with pytest.raises(KeyError), packattn.packed(OFFSETS):
            raise KeyError

    def test_input_of_another_size_is_refused(self):
        layout = Layout.from_position_ids([0, 1, 2, 0, 1, 2, 3, 4])
        with pytest.raises(ValueError, match=r"for 8 tokens.*has 16"), packattn.packed(layout):
            F.scaled_dot_product_attention(*inputs())
