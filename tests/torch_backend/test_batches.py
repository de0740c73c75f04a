"""The `torch` backend's batches: how few ops they take, and that no document can tell of them."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packattn import Layout
from packattn.arguments import build_call
from packattn.backend_checks import isolation
from packattn.backend_checks.config import Inputs
from packattn.backends import torch as backend
from packattn.backends.torch import fused, plan
from packattn.bench import workloads
from packattn.bench.memory import peak_bytes
from tests.contract.helpers import cut, matches_reference
from tests.targets import Target

CPU = Target("torch", "cpu")
PER_HEAD = torch.tensor([0.5, -1.0, 0.25, 2.0])
OPTIONS = {
    "plain": {},
    "non-causal": {"causal": False},
    "scores": {"softcap": 3.0, "sinks": PER_HEAD, "alibi_slopes": PER_HEAD, "window": (9, 0)},
}
# Enough of one length for a fused batch, each side of several widths, and one of two chunks.
LENGTHS = [3, 1, 0, 17, *[5] * 20, 64, 9, 65, 8, *[5] * 20, 24, 130, 7, 20, 260, 100]
OFFSETS = [0, *itertools.accumulate(LENGTHS)]


@pytest.fixture(params=["cpu", "gpu"])
def device_kind(request, monkeypatch):
    """With "gpu", CPU tensors are batched as a GPU's would be."""
    if request.param == "gpu":
        monkeypatch.setattr(plan, "ON_CPU", plan.ON_GPU)
        monkeypatch.setattr(fused, "takes", lambda call: False)
    return request.param


class Recorder(TorchDispatchMode):
    """Every op, views included, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append((op, *(x.shape for x in args if isinstance(x, torch.Tensor))))
        return op(*args, **kwargs or {})


def ops_of(lengths, heads=4, kv_heads=2, **options):
    q, k = (torch.zeros(sum(lengths), n, 4) for n in (heads, kv_heads))
    call = build_call(q, k, k, Layout.from_lengths(lengths), **options)
    with Recorder() as recorder:
        backend.backward(call, *backend.forward(call), d_out=q, d_lse=None)
    return recorder.ops


@pytest.mark.parametrize(
    ("heads", "options"), [(32, {}), (4, OPTIONS["scores"])], ids=["plain", "scores"]
)
def test_at_most_5_ops_a_document_on_sst2(device_kind, monkeypatch, heads, options):
    monkeypatch.setattr(plan, "_FUSED_MAX_ELEMENTS", 0)  # as for a real model's head dim
    lengths = workloads.draw("sst2", 32768)
    assert len(ops_of(lengths, heads, **options)) <= 5 * len(lengths)


def test_many_tiny_documents_share_their_ops(device_kind):
    assert len(ops_of([4] * 5000)) <= 2500


@pytest.mark.parametrize(
    ("device_kind", "kind", "dtype", "head_dim", "kv_heads", "threads"),
    [
        ("cpu", "plain", torch.float32, 20, 1, 2),
        ("cpu", "plain", torch.float64, 7, 2, 1),
        ("cpu", "non-causal", torch.bfloat16, 24, 2, 1),
        ("cpu", "scores", torch.float32, 20, 1, 3),
        ("gpu", "non-causal", torch.float32, 8, 1, 1),
        ("gpu", "scores", torch.bfloat16, 8, 2, 1),
    ],
    indirect=["device_kind"],
    ids=str,
)
def test_a_document_gets_the_bits_that_it_gets_alone(
    request, device_kind, kind, dtype, head_dim, kv_heads, threads
):
    options = OPTIONS[kind]
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    config = CPU.config(dtype, head_dim=head_dim, heads=4, kv_heads=kv_heads)
    inputs = config.inputs(OFFSETS[-1])
    packed = matches_reference(config, inputs, OFFSETS, **options)
    for length, start in dict(zip(LENGTHS, OFFSETS, strict=False)).items():
        document = Inputs(*(x.clone() for x in cut(inputs, start, start + length)[:4]))
        alone = config.run(document, [0, length], **options)
        found = isolation.rows(packed, slice(start, start + length))
        isolation.require_same_bits(found, alone, f"in a pack, at length {length}")


@pytest.mark.parametrize("device_kind", ["gpu"], indirect=True)
def test_a_gpus_gemms_have_shapes_that_no_neighbour_changes(device_kind):
    def gemms(lengths):
        return {op for op in ops_of(lengths) if op[0] is torch.ops.aten.bmm.default}

    assert gemms([20]) == gemms([17, 24, 20] * 50) != set()


@pytest.mark.parametrize("kind", ["plain", "scores"])
def test_nan_stays_in_its_row_of_a_batch(device_kind, kind):
    config = CPU.config(torch.float32, head_dim=8, heads=4, kv_heads=2)
    isolation.check(config, Layout.from_lengths(LENGTHS), OFFSETS[-1] + 5, **OPTIONS[kind])


@pytest.mark.parametrize("window", [(-1, 0), (3, 2), (-1, -1)], ids=str)
def test_a_batch_holds_documents_whose_masks_align_differently(device_kind, window):
    config = CPU.config(torch.float32, head_dim=8, heads=4, kv_heads=2)
    queries, keys = [9, 16, 12, 3, 0, 14, 300, 2], [16, 9, 12, 40, 5, 2, 290, 270]
    matches_reference(
        config, config.inputs(sum(queries), sum(keys)), Layout.from_lengths(queries),
        cu_seqlens_k=Layout.from_lengths(keys), causal=False, window=window, sinks=PER_HEAD,
        alibi_slopes=torch.rand(len(queries), 4, generator=torch.Generator().manual_seed(0)),
    )  # fmt: skip


def test_the_memory_beside_the_results_does_not_grow_with_the_pack(device_kind):
    def spare_bytes(documents):
        x = torch.zeros(documents * 30, 2, 16)
        call = build_call(x, x, x, Layout.from_lengths([30] * documents), softcap=3.0)
        out, lse = backend.forward(call)
        peak = peak_bytes(lambda: backend.backward(call, out, lse, x, None), x.device)
        return peak - 3 * x.nbytes

    assert 0 < spare_bytes(1024) <= 1.1 * spare_bytes(256)


@pytest.mark.parametrize("layout", [[0, 700], Layout.from_groups([(60, [40] * 16)])], ids=repr)
def test_key_gradients_in_16_bits_are_rounded_once(layout):
    """Given bfloat16, the fused kernel would round them after each head and block of queries."""
    config = CPU.config(heads=16)
    inputs = config.inputs(700)
    found, exact = config.run(inputs, layout), config.run(inputs.map(torch.Tensor.double), layout)
    for name in "dk", "dv":
        error = (found[name] - exact[name]).norm() / exact[name].norm()
        assert error <= torch.finfo(torch.bfloat16).eps / 2
