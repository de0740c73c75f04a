"""One pack across real processes, against the reference in one."""

import pytest
import torch

import packattn
from packattn import parallel
from packattn.packing import Collator, StepLoss
from tests.ranks import run_on_ranks

# name: (offsets, tokens on each of three ranks, query heads, KV heads, options)
CASES = {
    "uneven": ([0, 3, 7], 7, 6, 3, {}),
    "a shard of padding": ([0, 2, 4], 9, 3, 3, {}),
    "an empty shard": ([0, 5, 5, 11], [8, 0, 3], 4, 4, {"causal": False}),
    "one KV head": ([0, 9, 20], 20, 6, 1, {"window": (3, 0)}),
    "two KV heads": ([0, 9, 20], 20, 8, 2, {"softcap": 1.0, "return_lse": True}),
    "sinks and slopes": ([0, 9, 20], 20, 10, 5, {"sinks": True, "alibi_slopes": True}),
    "shared prefix": (packattn.Layout.from_groups([(4, [3, 5])]), 12, 4, 2, {}),
}


def attend(name, split=None):
    """The output, then the gradients of q, k, v and any sinks."""
    boundaries, sizes, heads, kv_heads, options = CASES[name]
    torch.manual_seed(0)
    tokens = sizes if isinstance(sizes, int) else sum(sizes)
    shapes = (heads, 8), (kv_heads, 8), (kv_heads, 4), (heads, 4)
    tensors = [torch.randn(tokens, *shape, dtype=torch.float64) for shape in shapes]
    *leaves, weights = tensors if split is None else map(split.shard, tensors)
    if "sinks" in options:
        options = {"sinks": torch.randn(heads), "alibi_slopes": torch.rand(heads)}
        leaves.append(options["sinks"])
    q, k, v, *_ = (leaf.requires_grad_() for leaf in leaves)
    if split is None:
        out = packattn.reference_attention(q, k, v, boundaries, **options)
    else:
        out = parallel.attention(q, k, v, split, **options)
    if options.get("return_lse"):
        out = out[0] * out[1].T[..., None]
    (out * weights).sum().backward()
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def message(function, *arguments):
    with pytest.raises((ValueError, TypeError)) as caught:
        function(*arguments)
    return str(caught.value)


def on_a_rank(rank):
    results = {name: attend(name, parallel.SplitLayout(*case[:2])) for name, case in CASES.items()}
    part = parallel.split_batch(Collator()([range(8)]))
    results["labels"] = part["shift_labels"][0].tolist()
    parts = [parallel.split_batch(Collator()(pack)) for pack in ([[1, 2, 3, 4, 5], [6, 7]], [])]
    results["weights"] = StepLoss(parts, average="document").weights(parts[0])[0].tolist()
    results["filler"] = parts[1]["input_ids"].shape

    split, x = parallel.SplitLayout([0, 6], 6), torch.zeros(2, 2, 8)
    results["errors"] = [
        message(parallel.SplitLayout, [0, 6], [3, 3]),
        message(split.shard, x),
        message(parallel.attention, x, x, x, split),
        message(parallel.attention, x[:1], x, x, split),
        message(parallel.split_batch, {"input_ids": x}),
        message(parallel.split_batch, Collator()([]) | {"pixel_values": x}),
    ]
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(on_a_rank, world_size=3)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_those_of_one_rank(ranks, name):
    parts = list(zip(*(results[name] for results in ranks), strict=True))
    joined = [torch.cat(each) for each in parts[:4]] + [sum(each) for each in parts[4:]]
    torch.testing.assert_close(joined, attend(name), rtol=1e-5, atol=1e-6)  # the LSE is float32


def test_labels_are_shifted_before_they_are_split(ranks):
    assert [results["labels"] for results in ranks] == [[1, 2, 3], [4, 5, 6], [7, -100]]


def test_a_document_that_crosses_ranks_weighs_as_one(ranks):
    weights = [weight / 3 for results in ranks for weight in results["weights"]]
    assert weights == pytest.approx([1 / 8] * 4 + [0, 1 / 2, 0])
    assert [results["filler"] for results in ranks] == [(1, 1)] * 3


def test_bad_input_is_named(ranks):
    causes = ["each of 3 ranks", "has 6 tokens", "2 heads", "holds 2", "lacks", "pixel_values"]
    for cause, error in zip(causes, ranks[0]["errors"], strict=True):
        assert cause in error


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "groups"),
    [(32, 8, 4, 8), (32, 2, 8, 8), (6, 3, 2, 6), (7, 1, 2, 7)],
)
def test_kv_heads_are_repeated_only_to_even_the_load(heads, kv_heads, ranks, groups):
    assert parallel._count_groups(heads, kv_heads, ranks) == groups
