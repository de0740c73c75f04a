import pickle

import pytest
import torch
import torch.nn.functional as F

import packattn
from examples.gpt import GPT
from packattn import Layout
from packattn.layout import segments_of

GROUPS = [(3, [2, 0, 1]), (0, [2]), (1, [])]


def test_positions_continue_from_the_prefix():
    assert Layout.from_groups(GROUPS).position_ids(10).tolist() == [0, 1, 2, 3, 4, 3, 0, 1, 0, 0]


def test_the_prefix_predicts_the_start_of_every_response():
    sources, targets = Layout.from_groups(GROUPS).target_indices()
    assert sources.tolist() == [0, 1, 2, 3, 2, 6]
    assert targets.tolist() == [1, 2, 3, 4, 5, 7]


def test_survives_a_pickle_and_a_move():
    layout = pickle.loads(pickle.dumps(Layout.from_groups(GROUPS)))
    assert torch.equal(layout.position_ids(), Layout.from_groups(GROUPS).position_ids())
    assert segments_of(layout.to("meta")).prefixes.keys.device.type == "meta"


def test_has_no_offsets_that_would_lose_the_prefix():
    with pytest.raises(ValueError, match="pass the Layout itself"):
        Layout.from_groups(GROUPS).cu_seqlens  # noqa: B018


@pytest.mark.parametrize("group", [(3, 2), (3, [1.5]), (-1, [2]), (3, [2, -2]), 5])
def test_a_bad_group_is_named(group):
    with pytest.raises(ValueError, match=r"groups\[1\]"):
        Layout.from_groups([(1, [1]), group])


@pytest.mark.parametrize(
    "option",
    [
        {"causal": False},
        {"window": (3, 0)},
        {"alibi_slopes": torch.ones(1)},
        {"cu_seqlens_k": [0] * 8},
    ],
)
def test_what_cannot_be_shared_is_refused(option):
    q = torch.zeros(9, 1, 8)
    with pytest.raises(ValueError, match=next(iter(option))):
        packattn.attention(q, q, q, Layout.from_groups(GROUPS), **option)


def test_compiles_whole():
    torch.manual_seed(0)
    q = torch.randn(9, 2, 8, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(packattn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    ours = compiled(q, q * 2, q * 3, Layout.from_groups(GROUPS))
    dense = packattn.reference_attention(q, q * 2, q * 3, Layout.from_groups(GROUPS))
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, q, q)], [dense, *torch.autograd.grad(dense, q, q)]
    )


def test_a_model_learns_the_same_from_1024_tokens_as_from_4608():
    torch.manual_seed(0)
    model = GPT(vocabulary=50, width=32, heads=2, layers=2, positions=576).double()
    prompt, responses = torch.randint(50, (512,)), torch.randint(50, (8, 64))

    repeated = torch.cat([prompt.expand(8, -1), responses], 1)
    logits = model(repeated, torch.arange(576))
    expected = F.cross_entropy(logits[:, 511:-1].flatten(0, 1), responses.flatten())

    layout = Layout.from_groups([(512, [64] * 8)])
    tokens = torch.cat([prompt, responses.flatten()])
    with packattn.packed(layout):
        logits = model(tokens[None], layout.position_ids())[0]
    sources, targets = layout.target_indices()
    answers = targets >= 512
    loss = F.cross_entropy(logits[sources[answers]], tokens[targets[answers]])

    assert (len(tokens), repeated.numel()) == (1024, 4608)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(loss, parameters)],
        [expected, *torch.autograd.grad(expected, parameters)],
    )
