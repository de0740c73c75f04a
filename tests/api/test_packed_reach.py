"""`packed` reaches all the attention in its block, or raises."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import packattn
from packattn import Layout, compat
from tests.skips import needs

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|flex_attention called without)")

LENGTHS = [10, 14]
DOCUMENT = torch.arange(24) >= 10
CAUSAL = torch.ones(24, 24, dtype=torch.bool).tril()
APART = CAUSAL & (DOCUMENT[:, None] == DOCUMENT)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + out.transpose(1, 2).flatten(2).sin()


def plain(layer, x):
    return layer(x)


def non_reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def selective(layer, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(plain, layer, x, use_reentrant=False, context_fn=contexts)


def twice(layer, x):
    return non_reentrant(lambda y: non_reentrant(layer, y.cos()).sin(), x)


def branch(layer, x):
    return torch.cond(x.square().sum() >= 0, layer, lambda y: y * 2, (x,))


def with_a_graph_break(layer, x):
    def broken(y):
        y = y.cos()
        torch._dynamo.graph_break()
        return layer(y)

    return non_reentrant(broken, x)


class Model(nn.Module):
    def __init__(self, *wrappers):
        super().__init__()
        torch.manual_seed(0)
        self.wrappers, self.layers = wrappers, nn.ModuleList(Layer() for _ in wrappers)

    def forward(self, x):
        for wrap, layer in zip(self.wrappers, self.layers):  # noqa: B905
            x = wrap(layer, x)
        return x


def with_gradients(model, x, run):
    x = x.clone().requires_grad_()
    model.zero_grad()
    out = run(x)
    out.square().mean().backward()
    return [out, x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_apart(model, compiled, lengths=LENGTHS, eager=None):
    def packed(x):
        with packattn.packed(Layout.from_lengths(lengths)):
            return compiled(x)

    eager, x = eager or model, torch.randn(1, sum(lengths), 16)
    alone = with_gradients(eager, x, lambda x: torch.cat([*map(eager, x.split(lengths, 1))], 1))
    torch.testing.assert_close(with_gradients(model, x, packed), alone)


class TestCompiled:
    @pytest.mark.parametrize(
        ("backend", "wrappers"),
        [
            ("aot_eager", (non_reentrant, plain)),
            ("aot_eager", (selective, reentrant)),
            ("eager", (twice, torch.compiler.nested_compile_region(plain))),
            ("aot_eager", (non_reentrant, non_reentrant)),
            pytest.param("inductor", (non_reentrant, plain), marks=pytest.mark.slow),
        ],
    )
    def test_a_checkpointed_model_is_one_graph_for_any_boundaries(self, backend, wrappers):
        if backend == "inductor":
            needs("g++")
        model = Model(*wrappers)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        assert_apart(model, compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_apart(model, compiled, [21, 3])

    def test_dynamic_shapes(self):
        model = Model(non_reentrant)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        assert_apart(model, compiled, [10, 4, 5, 8, 3])
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_apart(model, compiled, [7, 9, 20])

    @pytest.mark.parametrize("wrap", [non_reentrant, reentrant, twice])
    def test_compiled_layers_in_eager_checkpoints(self, wrap):
        model = Model(wrap, wrap)
        eager = copy.deepcopy(model)
        for layer in model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        for lengths in LENGTHS, [21, 3]:  # the second time, nothing is traced
            assert_apart(model, model, lengths, eager)

    def test_a_checkpoint_that_cannot_be_traced(self):
        model = Model(with_a_graph_break, plain)
        assert_apart(model, torch.compile(model, backend="aot_eager"))

    def test_a_branch(self):
        model = Model(branch, plain)
        eager = Model(plain, plain)
        assert_apart(model, torch.compile(model, backend="eager", fullgraph=True), eager=eager)

    def test_a_graph_from_outside_a_block_is_not_used_inside_nor_the_reverse(self):
        model, x = Model(non_reentrant), torch.randn(1, 24, 16)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x))
            assert_apart(model, compiled)

    def test_a_block_inside_the_compiled_function(self):
        model, x = Model(non_reentrant, plain), torch.randn(1, 24, 16)

        def step(x, layout):
            with packattn.packed(layout):
                return model(x)

        compiled = torch.compile(step, backend="aot_eager")
        for layout in map(Layout.from_lengths, (LENGTHS, [21, 3])):
            torch.testing.assert_close(
                with_gradients(model, x, lambda x, layout=layout: compiled(x, layout)),
                with_gradients(model, x, lambda x, layout=layout: step(x, layout)),
            )
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="outside the compiled function"):
            torch.compile(step, backend="eager", fullgraph=True)(x, layout)

    @pytest.mark.parametrize(
        "layout",
        [
            Layout.from_groups([(6, [8, 10])]),
            Layout.from_segment_ids([[1] * 9 + [0, 0] + [2] * 13]),
        ],
        ids=["shared prefixes", "padding"],
    )
    def test_other_layouts(self, layout):
        model, x = Model(non_reentrant), torch.randn(1, 24, 16)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        with packattn.packed(layout):
            torch.testing.assert_close(*(with_gradients(model, x, f) for f in (compiled, model)))

    def test_a_reused_graph_is_still_checked(self):
        model = torch.compile(Model(plain), backend="aot_eager", fullgraph=True)
        for _ in range(2):
            with packattn.packed([0, 10, 24]):
                F.scaled_dot_product_attention(*torch.zeros(3, 1, 2, 30, 8))
                with pytest.raises(ValueError, match="for 30 tokens"):
                    model(torch.zeros(1, 24, 16))


def sdpa(q, mask: torch.Tensor | None = None):
    return F.scaled_dot_product_attention(q, q, q, mask, is_causal=mask is None)


def by_hand(q, mask=CAUSAL):
    return (q @ q.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ q


def with_a_sink(q, mask=CAUSAL):
    scores = F.pad((q @ q.mT).masked_fill(~mask, -torch.inf), (0, 1))
    return scores.softmax(-1)[..., :-1] @ q


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def on_the_math_kernel(q):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.jit.script(sdpa)(q)


def flash(q):
    return compat.flash_attn_func(*[q.transpose(1, 2)] * 3, causal=True)


def flex(mask):
    block_mask = create_block_mask(lambda b, h, i, j: mask[i, j], None, None, 24, 24, "cpu")
    return lambda q: flex_attention(q, q + 1, q + 2, block_mask=block_mask)


class Attention(nn.Module):
    forward = staticmethod(sdpa)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def scripted_encoder():
    layer = torch.jit.script(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval())
    return lambda q: layer(q[:, 0])


def scripted_multihead():
    layer = torch.jit.script(nn.MultiheadAttention(8, 2, batch_first=True))
    return lambda q: layer(q[:, 0], q[:, 1], q[:, 1])


Q = torch.randn(1, 2, 24, 8, generator=torch.Generator().manual_seed(0))

# How to build each, and what the error has to name.
BYPASSES = {
    "thread": (lambda: lambda q: in_a_thread(sdpa, q), "another thread"),
    "compiled thread": (lambda: lambda q: in_a_thread(compiled(flash), q), "another thread"),
    "flash_attn_func": (lambda: flash, "flash_attn_func"),
    "compiled flash_attn_func": (lambda: compiled(flash), "flash_attn_func"),
    "scripted": (lambda: torch.jit.script(sdpa), "TorchScript"),
    "scripted, masked": (lambda: lambda q: torch.jit.script(sdpa)(q, CAUSAL), "TorchScript"),
    "scripted, on the math kernel": (lambda: on_the_math_kernel, "TorchScript"),
    "scripted, a head to a row": (
        lambda: lambda q: torch.jit.script(sdpa)(q.transpose(0, 1)),
        "TorchScript",
    ),
    "scripted encoder layer": (scripted_encoder, "TorchScript"),
    "scripted MultiheadAttention": (scripted_multihead, "a softmax"),
    "traced": (lambda: torch.jit.trace(sdpa, Q), "TorchScript"),
    "exported and decomposed": (
        lambda: torch.export.export(Attention(), (Q,)).run_decompositions().module(),
        "a softmax",
    ),
    "the kernel itself": (
        lambda: lambda q: torch._scaled_dot_product_flash_attention_for_cpu(q, q, q),
        "cannot reroute",
    ),
    "by hand": (lambda: by_hand, "a softmax"),
    "by hand, one head": (lambda: lambda q: by_hand(q[:, 0]), "a softmax"),
    "by hand, with a sink": (lambda: with_a_sink, "a softmax"),
    "by hand, heads last": (lambda: lambda q: (q @ q.mT).movedim(1, 3).softmax(2), "a softmax"),
    "by hand, keys first": (lambda: lambda q: (q @ q.mT).softmax(-2), "a softmax"),
    "by hand, a head to a row": (lambda: lambda q: (q @ q.mT)[0].softmax(-1), "a softmax"),
    "flex_attention": (lambda: flex(CAUSAL), "flex_attention"),
    "inductor, by hand": (lambda: compiled(by_hand, "inductor"), "a softmax"),
    "inductor, flex_attention": (lambda: compiled(flex(CAUSAL), "inductor"), "flex_attention"),
}
SLOW = ("exported", "inductor")


def beside_a_good_call(function, offsets=(0, 10, 24), first=True):
    with packattn.packed(offsets):
        for call in (function, sdpa) if first else (sdpa, function):
            call(Q)


class TestBypasses:
    @pytest.mark.parametrize(
        "name",
        [pytest.param(x, marks=[pytest.mark.slow] * x.startswith(SLOW)) for x in BYPASSES],
    )
    @torch.no_grad()
    def test_one_good_call_does_not_hide_a_bad_one(self, name):
        if "inductor" in name:
            needs("g++")
        build, cause = BYPASSES[name]
        function = build()
        for first in True, False:
            with pytest.raises(RuntimeError, match=f"documents were mixed.*{cause}"):
                beside_a_good_call(function, first=first)
        beside_a_good_call(function, offsets=(0, 24))  # with one document, there is nothing to mix

    def test_in_inference_mode(self):
        with pytest.raises(RuntimeError, match="TorchScript"), torch.inference_mode():
            beside_a_good_call(lambda q: torch.jit.script(sdpa)(q.clone()))

    def test_a_library_that_is_imported_after_the_first_block(self):
        beside_a_good_call(sdpa)
        if hasattr(torch.ops.flash_attn, "_flash_attn_forward"):
            pytest.skip("flash-attn itself is loaded")

        @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
        def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            return q.clone()

        with pytest.raises(RuntimeError, match="flash_attn_varlen_func"):
            beside_a_good_call(lambda q: forward(*[q.transpose(1, 2)] * 3))

    def test_a_block_with_no_good_call_names_what_ran(self):
        with pytest.raises(RuntimeError, match=r"nothing in this.*It ran flash_attn_func"):  # noqa: SIM117
            with packattn.packed([0, 10, 24]):
                flash(Q)

    @pytest.mark.parametrize(
        "build",
        [
            pytest.param(lambda: lambda q: by_hand(q, APART), id="by hand, under its own mask"),
            pytest.param(lambda: lambda q: torch.jit.script(sdpa)(q, APART), id="scripted, too"),
            pytest.param(lambda: flex(APART), id="flex_attention, too"),
            pytest.param(lambda: lambda q: flash(q[:, :, :9]), id="other tokens"),
            pytest.param(lambda: lambda q: in_a_thread(sdpa, q[:, :, :9]), id="theirs in a thread"),
            pytest.param(lambda: lambda q: with_a_sink(q, APART), id="and with a sink"),
            pytest.param(lambda: lambda q: q.softmax(-1), id="8 classes"),
            pytest.param(
                lambda: lambda q: packattn.attention(*[q[0].transpose(0, 1)] * 3, [0, 24]),
                id="boundaries of its own",
            ),
        ],
    )
    @pytest.mark.filterwarnings("error:documents may")
    def test_what_mixes_nothing_runs_unchanged(self, build):
        function = build()
        with packattn.packed([0, 10, 24]):
            sdpa(Q)
            inside = function(Q)
        assert torch.equal(inside, function(Q))

    @pytest.mark.parametrize(
        "function",
        [
            pytest.param(lambda q: (q @ q.mT)[:, 0].softmax(-1), id="one head, or 24 classes"),
            pytest.param(lambda q: (q[:, :, 8:16] @ q.mT).softmax(-1), id="a chunk of queries"),
            pytest.param(compiled(lambda q: (q[:, :, :8] @ q.mT).softmax(-1)), id="compiled"),
            pytest.param(
                lambda q: by_hand(q.view(4, 2, 6, 8), CAUSAL[:6, :6]), id="windows, or images"
            ),
        ],
    )
    def test_what_may_fit_the_pack_by_chance_gives_a_warning(self, function):
        with pytest.warns(UserWarning, match="may have been mixed.*a softmax"):
            beside_a_good_call(function)

    def test_threads_with_a_block_each(self):
        both_open = threading.Barrier(2, timeout=60)

        def work(offsets, mask):
            with packattn.packed(offsets):
                both_open.wait()
                torch.testing.assert_close(sdpa(Q), by_hand(Q * 8**-0.25, mask) * 8**0.25)
                both_open.wait()

        with ThreadPoolExecutor(2) as threads:
            assert len([*threads.map(work, ([0, 24], [0, 10, 24]), (CAUSAL, APART))]) == 2

    def test_the_backward_of_unpacked_work_may_run_in_a_block(self):
        q = Q.clone().requires_grad_()
        loss = non_reentrant(sdpa, q).sum()
        beside_a_good_call(lambda _: loss.backward())
        torch.testing.assert_close(q.grad, torch.autograd.grad(sdpa(q).sum(), q)[0])
