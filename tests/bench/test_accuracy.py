"""The accuracy check itself: its reference, and the faults that each of its bounds catches."""

import pytest
import torch

from packattn import Layout, api
from packattn.backend_checks import accuracy, blocked_reference
from packattn.backend_checks.config import BackendConfig, Mismatch, differentiate

CPU = torch.device("cpu")
OFFSETS = [0, 2, 2, 3, 6, 46, 51, 60]  # and four tokens of padding
TOKENS = 64
CALLS = {
    "causal": (OFFSETS, {}),
    "not causal": (OFFSETS, {"causal": False}),
    "window": (OFFSETS, {"causal": False, "window": (5, 3), "softcap": 2.0}),
    "alibi": (OFFSETS, {"alibi_slopes": torch.linspace(0.1, 1, 14).view(7, 2)}),
    "sinks": (OFFSETS, {"sinks": torch.tensor([0.5, -1.0])}),
    "cross-attention": (OFFSETS, {"cu_seqlens_k": [0, 9, 11, 11, 14, 34, 60, 62]}),
    "padding inside": (Layout.from_segment_ids([[1] * 27 + [0] * 5, [0] + [1] * 31]), {}),
    "shared prefixes": (Layout.from_groups([(30, [3, 0, 20]), (2, [5])]), {}),
}


@pytest.mark.parametrize(("layout", "options"), CALLS.values(), ids=CALLS)
def test_the_reference_in_blocks_is_the_reference(monkeypatch, layout, options):
    inputs = BackendConfig("torch", CPU, torch.float64, head_dim=8).inputs(TOKENS)
    inputs = inputs._replace(d_lse=inputs.d_out[:, :, 0].T)

    def attend(q, k, v, sinks):
        return api.run(q, k, v, layout, **options | {"sinks": sinks}, backend="reference")

    sinks = options.get("sinks")
    whole = differentiate(attend, inputs, None if sinks is None else sinks.double())
    monkeypatch.setattr(blocked_reference, "_SCORES_PER_BLOCK", 2 * 16**2)
    in_blocks = blocked_reference.dense(inputs, layout, torch.float64, **options)
    torch.testing.assert_close(in_blocks, whole)


def right_results(dtype, tokens):
    config = BackendConfig("torch", CPU, dtype)
    inputs = config.inputs(tokens)
    return config.run(inputs, [0, tokens]), inputs, [0, tokens]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
@pytest.mark.parametrize("fault", [0.25, torch.nan])
def test_one_wrong_entry_is_named(dtype, name, fault):
    results, *call = right_results(dtype, 40)
    accuracy.compare(results, *call)
    accuracy.compare_large(results, *call, causal=True)
    results[name][1, 0] += fault
    with pytest.raises(Mismatch, match=rf"^{name}\[1, 0"):
        accuracy.compare(results, *call)
    if name != "lse":
        with pytest.raises(Mismatch, match=rf"^{name}\[1, 0"):
            accuracy.compare_large(results, *call, causal=True)


def test_a_small_token_late_in_a_long_document_is_held_to_its_own_norm():
    results, *call = right_results(torch.bfloat16, 1024)
    assert accuracy.compare_large(results, *call, causal=True) > 0
    results["out"][1000] *= 1.15
    accuracy.compare(results, *call)
    with pytest.raises(Mismatch, match="out of token 1000"):
        accuracy.compare_large(results, *call, causal=True)
