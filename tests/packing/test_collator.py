import numpy as np
import pytest
import torch

from packattn import Layout
from packattn.packing import Collator, PackedBatchSampler, StepLoss


def plain(batch):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


@pytest.mark.parametrize("convert", [list, np.int32, torch.tensor])
@pytest.mark.parametrize("wrap", [lambda ids: ids, lambda ids: {"input_ids": ids, "text": "a"}])
def test_one_flat_row(convert, wrap):
    batch = Collator()([wrap(convert([10, 11, 12])), wrap(convert([20, 21]))])
    assert plain(batch) == {
        "input_ids": [[10, 11, 12, 20, 21]],
        "labels": [[-100, 11, 12, -100, 21]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1]],
        "cu_seq_lens_q": [0, 3, 5],
        "cu_seq_lens_k": [0, 3, 5],
        "max_length_q": 3,
        "max_length_k": 3,
    }


def test_it_agrees_with_the_flattening_collator_of_transformers():
    from transformers import DataCollatorWithFlattening

    examples = [{"input_ids": [5, 6, 7], "labels": [5, -100, 7]}, {"input_ids": [8], "labels": [8]}]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        examples
    )
    ours = Collator()(examples)
    assert plain(ours) == plain(theirs)
    assert all(ours[key].dtype == x.dtype for key, x in theirs.items() if torch.is_tensor(x))


def test_fixed_rows_and_ids_that_look_like_padding():
    batch = plain(Collator(4, rows=3, pad_token_id=9)([[1, 9, 9], [9, 2], [3]]))
    assert batch["input_ids"] == [[1, 9, 9, 9], [9, 2, 3, 9], [9, 9, 9, 9]]
    assert batch["labels"] == [[-100, 9, 9, -100], [-100, 2, -100, -100], [-100] * 4]
    assert batch["seq_idx"] == [[0, 0, 0, -1], [1, 1, 2, -1], [-1] * 4]
    assert batch["cu_seq_lens_q"] == [0, 3, 4, 6, 7, 8, 12]


def test_fixed_shapes_never_change():
    lengths = np.random.default_rng(0).integers(0, 17, 200)
    options = {"rows": 3, "max_documents": 4}
    collate, shapes = Collator(16, **options), set()
    for indices in [[], *PackedBatchSampler(lengths, 16, **options)]:
        batch = collate([[1] * lengths[index] for index in indices])
        shapes.add(tuple(getattr(value, "shape", value) for value in batch.values()))
        Layout.from_cu_seqlens(batch["cu_seq_lens_q"]).validate(48)
        assert (batch["seq_idx"] >= 0).sum() == lengths[indices].sum()
    assert len(shapes) == 1


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "assistant_masks"])
def test_loss_masks(name):
    examples = [{"input_ids": [1, 2, 3], name: [0, 0, 1]}, {"input_ids": [4, 5], name: [0.0, 1.0]}]
    assert Collator()(examples)["labels"].tolist() == [[-100, -100, 3, -100, 5]]


def test_examples_are_not_changed():
    ids = torch.tensor([1, 2, 3])
    Collator()([{"input_ids": ids, "labels": ids}])
    assert ids.tolist() == [1, 2, 3]


def test_padding_that_came_with_an_example_is_stripped():
    example = {"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "token_type_ids": [0, 0, 1]}
    batch = plain(Collator(targets="token")([example]))
    assert (batch["input_ids"], batch["labels"]) == ([[7, 8]], [[7, 8]])
    assert batch["token_type_ids"] == [[0, 1]]


def test_positions_that_came_with_padding_are_stripped_too():
    example = {"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "position_ids": [1, 0, 1]}
    assert plain(Collator()([example])) == plain(Collator()([[7, 8]]))


def test_rows_that_are_already_packed():
    packed = Collator()([{"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [2, 3]}])
    assert plain(packed) == plain(Collator()([[1, 2], [3, 4, 5]]))


@pytest.mark.parametrize("key", ["label", "labels"])
@pytest.mark.parametrize("convert", [int, np.int8, torch.tensor, float])
def test_one_label_for_each_document(key, convert):
    examples = [{"input_ids": [1, 2], key: convert(1)}, {"input_ids": [3], key: convert(0)}]
    labels = Collator()(examples)["labels"]
    assert labels.tolist() == [1, 0]
    assert labels.dtype == (torch.float32 if convert is float else torch.int64)
    assert Collator(4, rows=1, max_documents=3)(examples)["labels"].tolist() == [1, 0, -100]
    assert Collator(targets="document")([])["labels"].shape == (0,)


def test_truncating_every_target_away_is_reported_and_harmless():
    example = {"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 0, 1, 1]}
    with pytest.warns(UserWarning, match="removed every target"):
        batch = Collator(3, overlong="truncate")([example])
    logits = torch.randn(1, 3, 6, requires_grad=True)
    loss = StepLoss([batch])(logits, batch)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@pytest.mark.parametrize(
    ("options", "examples", "message"),
    [
        ({"capacity": 2}, [[1], [1, 2, 3]], "example 1 has a document of 3 tokens"),
        ({"capacity": 4, "rows": 1}, [[1] * 3, [1] * 3], "need 2 rows of 4"),
        ({"capacity": 0}, [], "capacity must be at least 1"),
        ({"rows": 2}, [], "need a capacity"),
        ({"max_documents": 2}, [], "needs rows"),
        ({}, [{"text": "a"}], "no input_ids"),
        ({}, ["some text"], "flat list of integers"),
        ({}, [[1.5]], "flat list of integers"),
        ({}, [[[1, 2]]], "flat list of integers"),
        ({}, [{"input_ids": [1, 2], "labels": [1]}], "2 input_ids, but labels"),
        ({}, [{"input_ids": [1, 2], "loss_mask": [1, 0.5]}], "only 0 and 1"),
        ({}, [{"input_ids": [1, 2], "seq_lengths": [1]}], "must add up"),
        ({}, [{"input_ids": [1, 2], "position_ids": [0, 0]}], "name its documents in seq_lengths"),
        ({}, [{"input_ids": [1], "label": 1}, [2]], "example 1 lacks a label"),
        ({}, [{"input_ids": [1], "label": "good"}], "must be a number"),
        ({"targets": "document"}, [[1]], "one label in each"),
        ({}, {"input_ids": [[1]]}, "list of examples"),
    ],
)
def test_bad_input_is_named(options, examples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Collator(**options)(examples)
