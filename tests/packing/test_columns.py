"""The collator leaves out no column that would change what a model learns, unless told to."""

import numpy as np
import pytest
import torch

from packattn.packing import Collator

pytestmark = pytest.mark.filterwarnings("error")

IDS = {"input_ids": [5, 6, 7]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pixel_values_local", torch.zeros(4, 3)),
        ("aspect_ratio_mask", np.zeros((4, 3))),
        ("input_features", [[0.5]]),
        ("inputs_embeds", torch.zeros(3, 8)),
        ("bbox", [[0, 0, 1, 1]] * 3),
        ("decoder_input_ids", [1, 2]),
        ("global_attention_mask", [1, 0, 0]),
        ("shift_labels", [6, 7, -100]),
        ("cu_seq_lens_q", [0, 1, 3]),
        ("next_sentence_label", 0),
        ("start_positions", 1),
    ],
)
def test_an_input_of_models_is_refused_by_name_unless_it_is_ignored(name, value):
    examples = [IDS, IDS | {name: value}]
    with pytest.raises(ValueError, match=rf"example 1 has {name}, .*ignore_columns=\['{name}'\]"):
        Collator()(examples)
    assert Collator(ignore_columns=[name])(examples).keys() == Collator()([IDS]).keys()


def test_harmless_columns_give_no_error_and_no_warning():
    extra = {
        "text": "a b c",
        "id": 7,
        "seq_idx": 4,
        "task_ids": 2,  # PEFT's Poly raises by itself if it gets none
        "score": 0.5,
        "video": 1234,
        "image": "cat.png",
        "pixel_count": 9,
        "messages": [{"role": "user", "content": "a"}],
        "tags": ["a", "b"],
        "document_ids": [3],
        "special_tokens_mask": [1, 0, 0],
        "offset_mapping": [(0, 1), (2, 3), (4, 5)],
        "pixel_values": None,  # a text row of a data set that also has images
        "image_grid_thw": [],
        "mm_token_type_ids": [0, 0, 0],
    }
    assert Collator()([IDS | extra]).keys() == Collator()([IDS]).keys()


@pytest.mark.parametrize("name", ["loss_weights", "prompt_attention_mask"])
def test_an_unknown_array_of_numbers_is_named_in_a_warning(name):
    with pytest.warns(UserWarning, match=f"'{name}' is left out"):
        assert name not in Collator()([IDS | {name: [1, 0, 1]}])


def test_an_ignored_column_is_not_read():
    batch = Collator(ignore_columns=["loss_mask"])([IDS | {"loss_mask": "none"}])
    assert batch["labels"].tolist() == [[-100, 6, 7]]
    with pytest.raises(TypeError, match="list of names"):
        Collator(ignore_columns="loss_mask")


@pytest.mark.parametrize("targets", ["next_token", "token"])
def test_targets_of_the_wrong_kind_are_not_replaced_by_the_ids(targets):
    collate = Collator(targets=targets)
    with pytest.raises(ValueError, match="one number in labels"):
        collate([IDS | {"labels": 1}])
    with pytest.raises(ValueError, match="an array in label"):
        collate([IDS | {"label": [1, 0, 1]}])
    with pytest.warns(UserWarning, match="'label' is left out"):
        assert collate([IDS | {"label": 1}])["labels"][0, 1:].tolist() == [6, 7]


def test_two_kinds_of_labels_give_a_warning():
    with pytest.warns(UserWarning, match="both label and labels"):
        assert Collator()([IDS | {"label": 1, "labels": [5, 6, 7]}])["labels"].tolist() == [1]
