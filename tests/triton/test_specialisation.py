"""The specialisation key tells apart every two launches that Triton would compile differently.

A launch with a known key skips Triton's own lookup. If the key missed an option, a call with that
option would silently run the kernel that was compiled without it. Nothing is compiled here.
"""

import itertools
from collections import defaultdict

import pytest
import torch

import emulator
from packattn import tree
from packattn.backends import triton
from packattn.backends.call import OPTIONS, Call
from packattn.backends.triton import launch
from packattn.backends.triton.kernel import CachedKernel

TOKENS, HEADS = 8, 16


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def misaligned(x):
    """A copy of `x` at an address that is not a multiple of 16."""
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


CU_SEQLENS, SEQUSED, PER_HEAD = ints(0, 3, TOKENS), ints(2, 5), torch.ones(HEADS)
SEED, TREE = torch.tensor([7]), tree.build_table([3, 5], [-1, 0], [0, 0])
CROSS = {"cu_seqlens_k": CU_SEQLENS}

# For each option, the fields of a `Call` that turn it on. Triton specialises an integer on being 1
# or a multiple of 16, and a tensor on its alignment, so the values cover those cases.
SAMPLES = {
    "seqused_q": [{"seqused_q": x} for x in (SEQUSED, misaligned(SEQUSED))],
    "cu_seqlens_k": [CROSS, {"cu_seqlens_k": misaligned(CU_SEQLENS)}],
    "seqused_k": [CROSS | {"seqused_k": x} for x in (SEQUSED, misaligned(SEQUSED))],
    "alibi_slopes": [
        {"alibi_slopes": x} for x in (PER_HEAD, misaligned(PER_HEAD), torch.ones(2, HEADS))
    ],
    "sinks": [{"sinks": x} for x in (PER_HEAD, misaligned(PER_HEAD))],
    "dropout_seed": [{"dropout_seed": misaligned(SEED), "dropout_p": 0.5}],
    "dropout_p": [{"dropout_seed": SEED, "dropout_p": p} for p in (2**-24, 0.1, 0.5, 1.0)],
    "scale": [{"scale": x} for x in (0.0, -2.0, 1e30)],
    "window_left": [{"window_left": n} for n in (0, 1, 5, 16)],
    "window_right": [{"window_right": n} for n in (0, 1, 5, 16)],
    "softcap": [{"softcap": x} for x in (1.0, 30.0)],
    "deterministic": [{"deterministic": False}],
    "tree": [{"tree": x} for x in (TREE, misaligned(TREE))],
}


def clashes(monkeypatch):
    """The keys that stand for more than one of Triton's specialisations, over pairs of samples."""
    found = defaultdict(set)

    def record(kernel, programs, key, stream, arguments):
        assert key is not None
        *_, bind = kernel.function.create_binder()
        _, specialisation, _ = bind(*arguments)
        found[kernel, key].add(str(specialisation))

    monkeypatch.setattr(CachedKernel, "launch", record)
    monkeypatch.setattr(CachedKernel, "takes_addresses", lambda *_: False)
    q, k = (torch.zeros(TOKENS, heads, 64, dtype=torch.bfloat16) for heads in (HEADS, 1))
    samples = [{}, *itertools.chain(*SAMPLES.values())]
    with emulator.compile_only("sm_80"):
        for first, second in itertools.combinations_with_replacement(samples, 2):
            call = Call(q, k, k, CU_SEQLENS, **first | second)
            out, lse = triton.forward(call)
            for d_lse in None, lse:
                triton.backward(call, out, lse, d_out=out, d_lse=d_lse)
    assert found
    return [key for (_, key), specialisations in found.items() if len(specialisations) > 1]


@pytest.mark.parametrize("option", list(triton.SUPPORTS))
def test_every_supported_option_has_samples(option):
    assert SAMPLES[option]
    for sample in SAMPLES[option]:
        assert isinstance(sample[option], torch.Tensor) or sample[option] != OPTIONS[option]


def test_launches_with_one_key_specialise_alike(monkeypatch):
    assert not clashes(monkeypatch)


def test_a_key_that_misses_an_option_is_caught(monkeypatch):
    whole_key = launch._specialisation_key

    def without_softcap(setup, device, varlen, scoring, d_lse):
        return whole_key(setup, device, varlen, scoring._replace(softcap=None), d_lse)

    monkeypatch.setattr(launch, "_specialisation_key", without_softcap)
    assert clashes(monkeypatch)
