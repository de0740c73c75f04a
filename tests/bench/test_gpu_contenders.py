"""The contenders that need a GPU, as far as a CPU can run them: their calls and their masks."""

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.torch_version import TorchVersion

from packattn import attention, compat
from packattn.backends import BACKENDS
from packattn.bench import measurement
from packattn.bench.case import Case
from packattn.bench.ceilings import Ceilings
from packattn.bench.contenders import CONTENDERS, flex, ours, varlen

CPU = torch.device("cpu")


@pytest.fixture(params=[True, False], ids=["causal", "not causal"])
def case(request, monkeypatch):
    for module in ours, varlen:
        monkeypatch.setattr(module, "require_gpu", lambda *_: None)
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": torch.bfloat16}
    return Case("", (3, 40, 1, 9), **shape, device=CPU, causal=request.param)


@pytest.mark.parametrize("name", ["packattn-cuda-nondet", "flash-attn-3", "torch-varlen"])
def test_with_a_stand_in_for_its_kernel_it_passes_the_check(case, monkeypatch, name):
    monkeypatch.setattr(varlen, "_find", lambda function, *_: getattr(compat, function))
    monkeypatch.setitem(BACKENDS, "cuda", BACKENDS["torch"])
    ceilings = Ceilings(1e10, 1e11)
    measured = measurement.measure(CONTENDERS[name], case, ceilings=ceilings, seconds=0, check=True)
    assert measured.record["status"] == "ok", measured.record


def test_torchs_own_varlen_attn_takes_the_arguments(case):
    contender = CONTENDERS["torch-varlen"](case)
    q, k, v, *_ = case.inputs().map(lambda x: x.to("meta"))
    shared = contender.set_up()
    offsets = shared.cu_seqlens_q.to("meta")
    shared = shared._replace(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert contender.attend(q, k, v, shared).shape == q.shape


def test_cudnns_op_takes_the_arguments(case, monkeypatch):
    def kernel(q, k, v, bias, cu_seqlens_q, cu_seqlens_k, max_q, max_k, lse, p=0.0, causal=False):
        out = compat.flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, causal=causal
        )
        return out, q, q, q, max_q, max_k, q, q, q

    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.14.0"))
    contender, (q, k, v, *_) = CONTENDERS["cudnn"](case), case.inputs()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_attention_forward", kernel, "CPU")
        out = contender.attend(q, k, v, contender.set_up())
    assert torch.equal(out, attention(q, k, v, case.offsets, causal=case.causal))


def test_flex_attention_masks_by_document(case):
    mask = flex_attention.create_mask(flex.mask_mod(case), 1, 1, case.tokens, case.tokens, CPU)
    expected = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in case.lengths))
    assert torch.equal(mask[0, 0], expected.tril() if case.causal else expected)
