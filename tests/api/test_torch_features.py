"""The ops under the parts of torch that a training loop uses."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import packattn
from packattn import Layout
from packattn.arguments import build_call
from tests.skips import needs

OFFSETS = [0, 3, 3, 9]


def inputs(tokens=10, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]


def with_gradients(out, leaves):
    return out, torch.autograd.grad(out.sin().sum(), leaves)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sinks": torch.ones(4, requires_grad=True), "window": (2, 0), "softcap": 3.0},
        {"cu_seqlens_k": [0, 1, 5, 9], "alibi_slopes": torch.ones(4), "dropout_p": 0.5},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_opcheck(options):
    call = build_call(*inputs(9), OFFSETS, **options)
    torch.library.opcheck(torch.ops.packattn.flash_attn_forward, tuple(call))
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in call]
    out, lse = torch.ops.packattn.flash_attn_forward(*plain)
    torch.library.opcheck(torch.ops.packattn.flash_attn_backward, (out, lse, out, lse, *plain))


def test_opcheck_of_the_offsets():
    arguments = torch.tensor(OFFSETS), None, torch.device("cpu"), 10, 10, "cu_seqlens"
    torch.library.opcheck(torch.ops.packattn.own_offsets, arguments)


@pytest.mark.parametrize("kind", [torch.tensor, Layout.from_cu_seqlens], ids=["tensor", "layout"])
def test_new_lengths_cause_no_new_compile(kind):
    compiled = torch.compile(packattn.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*inputs(29), kind([0, 1, 2, 3, 4, 5, 6]))
    for tokens in range(30, 50):
        offsets = [0, *range(tokens % 3, tokens % 12 + 3), tokens - 1]
        leaves = inputs(tokens)
        with torch.compiler.set_stance("fail_on_recompile"):
            out = compiled(*leaves, kind(offsets))
        torch.testing.assert_close(
            with_gradients(out, leaves),
            with_gradients(packattn.reference_attention(*leaves, offsets), leaves),
        )


def test_inductor_with_every_option():
    needs("g++")

    def attend(q, k, v, sinks, offsets, function=packattn.attention):
        slopes = torch.linspace(0, 1, 4)
        options = {"window": (3, 0), "softcap": 4.0, "alibi_slopes": slopes, "sinks": sinks}
        out, lse = function(q * 2, k, v, offsets, return_lse=True, **options)
        return out + lse.T[..., None]

    leaves, offsets = [*inputs(9), torch.ones(4, requires_grad=True)], torch.tensor(OFFSETS)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(
        with_gradients(compiled(*leaves, offsets), leaves),
        with_gradients(attend(*leaves, offsets, packattn.reference_attention), leaves),
        rtol=1e-4,
        atol=1e-4,
    )


def test_compiled_code_still_checks_its_offsets():
    compiled = torch.compile(packattn.attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="must not decrease"):
        compiled(*inputs(), torch.tensor([0, 5, 3]))


def test_autocast_follows_sdpa():
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = packattn.attention(q, k, v.bfloat16(), OFFSETS)
        assert packattn.attention(*inputs(dtype=torch.float64), OFFSETS).dtype == torch.float64
    assert torch.equal(out, packattn.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), OFFSETS))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_inference_mode_and_a_layout_made_there():
    leaves = inputs()
    with torch.inference_mode():
        layout = Layout.from_cu_seqlens(OFFSETS)
        inferred = packattn.attention(*leaves, layout)
    trained, _ = with_gradients(packattn.attention(*leaves, layout), leaves)
    assert torch.equal(inferred, trained)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    leaves = inputs()
    _, expected = with_gradients(packattn.attention(*leaves, OFFSETS), leaves)
    checkpoint(packattn.attention, *leaves, OFFSETS, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close([x.grad for x in leaves], list(expected), rtol=0, atol=0)


def test_a_second_derivative_is_refused():
    q, k, v = inputs()
    (d_q,) = torch.autograd.grad(packattn.attention(q, k, v, OFFSETS).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        d_q.square().sum().backward()


def test_meta_tensors():
    out, lse = packattn.attention(*(x.to("meta") for x in inputs()), OFFSETS, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((10, 4, 8), (4, 10), True)


def test_the_reference_is_torchs_attention_on_each_document():
    q, k, v = inputs(dtype=torch.float64)
    expected = torch.zeros_like(q)
    for span in slice(0, 3), slice(3, 9):
        expected[span] = torch.nn.functional.scaled_dot_product_attention(
            *(x[span].transpose(0, 1) for x in (q, k, v)), is_causal=True, enable_gqa=True
        ).transpose(0, 1)
    torch.testing.assert_close(packattn.reference_attention(q, k, v, OFFSETS), expected)


def test_vmap():
    q, k, v = (x.detach() for x in inputs())
    batch = torch.stack([q, -q])
    found = torch.vmap(lambda q: packattn.attention(q, k, v, OFFSETS))(batch)
    torch.testing.assert_close(found[1], packattn.attention(-q, k, v, OFFSETS))
