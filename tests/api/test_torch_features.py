"""The ops under the parts of torch that a training loop uses."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import packattn
from packattn import Layout
from packattn.arguments import build_call
from packattn.layout import segments_of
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


def test_a_list_of_offsets_compiles_again_for_each_count_as_promise_4_says():
    compiled = torch.compile(packattn.attention, backend="eager", fullgraph=True, dynamic=True)
    leaves = inputs()
    expected = packattn.reference_attention(*leaves, [0, 4, 10])
    torch.testing.assert_close(compiled(*leaves, [0, 4, 10]), expected)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="ecomp"):
        compiled(*leaves, [0, 4, 7, 10])


@pytest.mark.slow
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


LAYOUTS = {
    "documents": Layout.from_cu_seqlens(OFFSETS),
    "padding": Layout.from_segment_ids([1, 1, 0, 2, 2, 2, 3, 3, 3, 3]),
    "prefixes": Layout.from_groups([(3, [2, 4])]),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def of_q(layout, **options):
    _, k, v = inputs()
    return partial(packattn.attention, k=k, v=v, cu_seqlens=layout, **options)


@each_layout
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda q: torch.vmap(f)(torch.stack([q, -q])),
        lambda f: torch.func.grad(lambda q: f(q).sin().sum()),
        lambda f: torch.func.jacrev(lambda q: f(q).sum((1, 2))),
        lambda f: (
            lambda q: torch.vmap(torch.func.grad(lambda x: f(x).sin().sum()), 3)(
                torch.stack([q, -q], 3)
            )
        ),
    ],
    ids=["vmap", "grad", "jacrev", "per-sample gradients"],
)
def test_torch_func(layout, transform):
    found, expected = (
        transform(of_q(layout, backend=backend, sinks=torch.ones(4)))(inputs()[0])
        for backend in ("auto", "reference")
    )
    torch.testing.assert_close(found, expected)


def test_autograd_outside_torch_func_still_sees_the_call():
    q, k, v = inputs()
    out, _ = torch.func.vjp(lambda x: packattn.attention(x, k, v, OFFSETS), q)
    torch.testing.assert_close(
        with_gradients(out, [q, k]), with_gradients(packattn.attention(q, k, v, OFFSETS), [q, k])
    )
    gradient = torch.func.grad(lambda x: packattn.attention(x, k, v, OFFSETS).sin().sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: gradient(x).square().sum())(q)


def dual(function, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, q))).tangent


def dual_cotangent(function, q):
    out = function(q)
    return dual(lambda d_out: torch.autograd.grad(out, q, d_out)[0], q.detach())


@each_layout
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "differentiate",
    [
        dual,
        dual_cotangent,
        lambda f, q: torch.func.jvp(f, (q,), (q,))[1],
        lambda f, q: torch.func.hessian(lambda scale: f(q * scale).sin().sum())(torch.ones(())),
    ],
    ids=["dual", "dual cotangent", "jvp", "hessian"],
)
def test_forward_mode_is_refused_and_the_reference_has_it(layout, differentiate):
    with pytest.raises(NotImplementedError, match=r"forward-mode.*backend='reference'"):
        differentiate(of_q(layout), inputs()[0])
    assert differentiate(of_q(layout, backend="reference"), inputs()[0]).any()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_call_with_no_tangent_runs_in_forward_mode():
    q = inputs()[0].detach()
    _, tangent = torch.func.jvp(lambda x: x * of_q(OFFSETS)(q), (q,), (torch.ones_like(q),))
    torch.testing.assert_close(tangent, of_q(OFFSETS)(q))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_torchscript_tracing_is_refused():
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.trace(lambda q, offsets: of_q(offsets)(q), (inputs()[0], torch.tensor(OFFSETS)))


class WithPositions(torch.nn.Module):
    def forward(self, q, k, v, layout):
        return packattn.attention(q + layout.position_ids(len(q))[:, None, None], k, v, layout)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("documents", Layout.from_lengths([5, 1, 4])),
        ("padding", Layout.from_segment_ids([1, 0, 0, 2, 3, 3, 3, 3, 3, 3])),
        ("prefixes", Layout.from_groups([(2, [5, 1])])),
    ],
)
def test_a_layout_is_an_input_of_an_exported_program(name, other):
    leaves, file = [x.detach() for x in inputs()], io.BytesIO()
    program = torch.export.export(WithPositions(), (*leaves, LAYOUTS[name]))
    program.example_inputs = None  # pytest fails on torch's malformed log line about unpickling
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    torch.testing.assert_close(loaded(*leaves, other), WithPositions()(*leaves, other))


def test_a_layout_that_is_rebuilt_from_its_own_tensors_stays_checked():
    layout = Layout.from_lengths([4, 6])
    of_q(layout)(inputs()[0])
    assert segments_of(tree_map(lambda x: x, layout)).checked_sizes == {(10, 10)}
    with pytest.raises(ValueError, match="must not pass the number of tokens"):
        of_q(tree_map_only(torch.Tensor, lambda x: x * 2, layout))(inputs()[0])


@pytest.mark.parametrize("fake_inputs", [True, False])
def test_fake_tensors_do_not_use_up_a_layouts_check(fake_inputs):
    layout, leaves = Layout.from_lengths([4, 8]), inputs()
    with FakeTensorMode(allow_non_fake_inputs=True):
        packattn.attention(*(inputs() if fake_inputs else leaves), layout)
    with pytest.raises(ValueError, match="must not pass the number of tokens, 10"):
        packattn.attention(*leaves, layout)


def test_a_dtensor_is_refused_by_name():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    q, k, v = inputs()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        shared = partial(DTensor.from_local, device_mesh=mesh, placements=[Replicate()])
        with pytest.raises(TypeError, match=r"k is a DTensor.*to_local"):
            packattn.attention(q, shared(k), v, OFFSETS)
        with pytest.raises(TypeError, match="sinks is a DTensor"):
            packattn.attention(q, k, v, OFFSETS, sinks=shared(torch.ones(4)))
    finally:
        dist.destroy_process_group()


def test_a_nested_tensor_is_refused_by_name():
    x = torch.nested.nested_tensor_from_jagged(torch.zeros(9, 2, 8), torch.tensor(OFFSETS))
    with pytest.raises(TypeError, match="q is a nested tensor"):
        packattn.attention(x, x, x, OFFSETS)
