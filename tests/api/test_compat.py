"""flash-attn's and torch's signatures, against the reference. `tests/gpu` has the real ones."""

import inspect

import pytest
import torch
from torch.nn.attention import varlen

import packattn
from packattn import compat

OFFSETS = torch.tensor([0, 3, 10], dtype=torch.int32)
TAIL = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
SLOPES = torch.tensor([0.5, 0.25])
POSITIONAL = 0.0, 0.3, True, (2, 0), 5.0, SLOPES, True
KEYWORDS = {"scale": 0.3, "window": (2, 0), "softcap": 5.0, "alibi_slopes": SLOPES}


@pytest.fixture
def qkv():
    return torch.randn(10, 3, 2, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()


def assert_same(found, expected, leaf):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), leaf) for x in (found, expected))
    )


@pytest.mark.parametrize(
    ("name", "head", "last"),
    [
        ("flash_attn_func", "q k v", {}),
        (
            "flash_attn_varlen_func",
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
            {"block_table": None},
        ),
        ("flash_attn_varlen_qkvpacked_func", "qkv cu_seqlens max_seqlen", {}),
        (
            "flash_attn_varlen_kvpacked_func",
            "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
            {},
        ),
    ],
)
def test_flash_attns_order_and_defaults(name, head, last):
    expected = dict.fromkeys(head.split(), inspect.Parameter.empty) | TAIL | last
    found = inspect.signature(getattr(compat, name)).parameters.values()
    assert [(p.name, p.default) for p in found] == list(expected.items())


def test_varlen_attn_takes_every_argument_of_torchs():
    ours = inspect.signature(compat.varlen_attn).parameters
    theirs = inspect.signature(varlen.varlen_attn).parameters
    assert list(ours)[:7] == list(theirs)[:7]
    assert {name: ours[name].default for name in theirs} == {
        n: p.default for n, p in theirs.items()
    }


@pytest.mark.parametrize("max_seqlen", [7, 1, torch.tensor(7), None], ids=repr)
def test_the_varlen_functions(qkv, max_seqlen):
    q, k, v = qkv.unbind(1)
    both = OFFSETS, OFFSETS.clone(), max_seqlen, max_seqlen
    for found in (
        compat.flash_attn_varlen_func(q, k, v, *both, *POSITIONAL),
        compat.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], *both, *POSITIONAL),
        compat.flash_attn_varlen_qkvpacked_func(qkv, OFFSETS, max_seqlen, *POSITIONAL),
    ):
        assert_same(found, packattn.reference_attention(q, k, v, OFFSETS, **KEYWORDS), qkv)


@pytest.mark.parametrize("keys", [5, 3])
def test_flash_attn_func(qkv, keys):
    q, k, v = qkv.unflatten(0, (2, 5)).unbind(2)
    k, v = k[:, :keys], v[:, :keys]
    out, lse, mask = compat.flash_attn_func(q, k, v, *POSITIONAL, True)
    expected, expected_lse = packattn.reference_attention(
        *(x.flatten(0, 1) for x in (q, k, v)), [0, 5, 10], cu_seqlens_k=[0, keys, 2 * keys],
        return_lse=True, **KEYWORDS,
    )  # fmt: skip
    assert_same(out, expected.view_as(q), qkv)
    by_row = expected_lse.view(2, 2, 5).transpose(0, 1)
    torch.testing.assert_close(lse, by_row.nan_to_num(neginf=torch.inf))
    assert mask.numel() == 0


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 2)])
def test_varlen_attn(qkv, window):
    q, k, v = qkv.unbind(1)
    out, lse = compat.varlen_attn(
        q, k, v, OFFSETS, OFFSETS, 7, 7, window_size=window, return_aux=varlen.AuxRequest(lse=True)
    )
    expected, expected_lse = packattn.reference_attention(
        q, k, v, OFFSETS, causal=False, window=window, return_lse=True
    )
    assert_same(out, expected, qkv)
    torch.testing.assert_close(lse, expected_lse)


def test_what_cannot_be_honoured_is_named(qkv):
    arguments = (*qkv.unbind(1), OFFSETS, OFFSETS, 7, 7)
    with pytest.raises(ValueError, match="block_table is for inference"):
        compat.flash_attn_varlen_func(*arguments, block_table=OFFSETS)
    with pytest.raises(ValueError, match="return_attn_probs with dropout_p"):
        compat.flash_attn_varlen_func(*arguments, dropout_p=0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="seqused_k is for inference"):
        compat.varlen_attn(*arguments, seqused_k=OFFSETS)
    with pytest.raises(ValueError, match="enable_gqa"):
        compat.varlen_attn(qkv[:, 0], qkv[:, 1, :1], qkv[:, 2, :1], *arguments[3:])


def test_unpad_and_pad():
    hidden = torch.arange(1.0, 9).view(2, 4, 1).requires_grad_()
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, offsets, longest, used = compat.unpad_input(hidden, mask)
    assert tokens.flatten().tolist() == [1, 2, 6, 7, 8]
    assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == (
        [0, 2, 5],
        torch.int32,
        3,
        [2, 3],
    )
    assert_same(compat.pad_input(tokens, indices, 2, 4), hidden * mask[..., None], hidden)
    with pytest.raises(ValueError, match="from_segment_ids"):
        compat.unpad_input(hidden, mask * 2)
