"""Bad input raises an error that names the argument and what was expected."""

import pytest
import torch

import packattn
from packattn import api

X = torch.zeros(8, 2, 4)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"cu_seqlens": [0, 5, 3, 8]}, r"must not decrease, but cu_seqlens\[2\] is 3 after 5"),
        ({"cu_seqlens": [0, 4, 12]}, r"number of tokens, 8, but cu_seqlens\[2\] is 12"),
        ({"cu_seqlens": [3, 5]}, r"start at 0, but cu_seqlens\[0\] is 3"),
        ({"cu_seqlens": [-1, 4, 8]}, r"cu_seqlens\[0\] is -1"),
        ({"cu_seqlens": [0, 2**32 + 8]}, r"cu_seqlens\[1\] is 4294967304"),
        ({"cu_seqlens": [0, 4.0]}, r"integers, but cu_seqlens\[1\] is 4.0"),
        (
            {"cu_seqlens": torch.tensor([0.0, 8])},
            "cu_seqlens must hold integers, got torch.float32",
        ),
        ({"cu_seqlens": []}, r"cu_seqlens must be \[documents \+ 1\]"),
        ({"cu_seqlens": [[0, 8]]}, r"cu_seqlens must be .* got shape \[1, 2\]"),
        ({"cu_seqlens": None}, "cu_seqlens must be a tensor or a list"),
        ({"cu_seqlens": packattn.Layout.from_lengths([9])}, r"cu_seqlens\[1\] is 9"),
        ({"cu_seqlens_k": [0, 4, 8]}, "cu_seqlens_k must have as many entries as cu_seqlens, 2"),
        ({"cu_seqlens_k": [0, 9]}, r"cu_seqlens_k\[1\] is 9"),
        ({"q": X[None]}, r"q must be \[tokens, heads, head_dim\], got shape \[1, 8, 2, 4\]"),
        ({"v": X.numpy()}, "v must be a tensor, got ndarray"),
        ({"q": X.int()}, "q must be bfloat16, .* got torch.int32"),
        ({"v": X.bfloat16()}, "v must have the dtype of q, torch.float32, got torch.bfloat16"),
        ({"k": X.to("meta")}, "k must be on the device of q, cpu, got meta"),
        ({"k": X[..., :3]}, "k must have the head dim of q, 4, got 3"),
        ({"v": X[:, :1]}, "v must have the tokens and heads of k"),
        ({"k": X[:7], "v": X[:7]}, "k must have as many tokens as q, 8"),
        ({"q": torch.zeros(8, 3, 4)}, "heads of q must be a positive multiple .* got 3 and 2"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"scale": torch.tensor(1.0)}, "scale must be a Python number"),
        ({"window": 4}, "window must be a pair"),
        ({"window": (-2, 0)}, "window must be at least 0, or -1"),
        ({"softcap": -1}, "softcap must be positive"),
        ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        ({"sinks": torch.zeros(3)}, r"sinks must have shape \[2\], got \[3\]"),
        ({"alibi_slopes": torch.zeros(2, 2)}, r"alibi_slopes must have shape \[2\] or \[1, 2\]"),
        ({"alibi_slopes": torch.zeros(2, requires_grad=True)}, "alibi_slopes gets no gradient"),
        ({"backend": "flash"}, "backend must be one of"),
        ({"backend": "triton"}, "backend='triton' cannot run this call: it needs a GPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        packattn.attention(**{"q": X, "k": X, "v": X, "cu_seqlens": [0, 8]} | bad)


def test_a_document_may_not_cross_a_row():
    rows = X.unflatten(0, (2, 4))
    with pytest.raises(ValueError, match=r"cross the end of a row of 4 .* cu_seqlens\[1\] is 3"):
        api.run(rows, rows, rows, [0, 3, 8])
