"""`Collator` joins the examples' images, in whatever form they were stored."""

import numpy as np
import pytest
import torch

from packattn.packing import Collator

PATCHES = torch.arange(24.0).view(4, 6)
IMAGE = {
    "input_ids": [5, 9, 6],
    "mm_token_type_ids": [0, 1, 0],
    "pixel_values": PATCHES,
    "image_grid_thw": [[1, 2, 2]],
}
TEXT = {"input_ids": [7, 8]}


def test_images_are_joined_in_order_and_text_mixes_in():
    batch = Collator(4, rows=3)([IMAGE, TEXT, IMAGE | {"pixel_values": -PATCHES}])
    assert torch.equal(batch["pixel_values"], torch.cat([PATCHES, -PATCHES]))
    assert batch["image_grid_thw"].tolist() == [[1, 2, 2]] * 2
    assert batch["mm_token_type_ids"].tolist() == [[0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]]


def test_an_images_tokens_are_no_targets_unless_labels_say_so():
    assert Collator()([IMAGE])["labels"].tolist() == [[-100, -100, 6]]
    assert Collator()([IMAGE | {"labels": [5, 9, 6]}])["labels"].tolist() == [[-100, 9, 6]]


def test_a_batch_of_text_has_no_new_keys():
    text = TEXT | {"mm_token_type_ids": [0, 0], "pixel_values": None, "image_grid_thw": []}
    assert Collator()([text]).keys() == Collator()([TEXT]).keys()


@pytest.mark.parametrize(
    "changes",
    [
        {"pixel_values": PATCHES.tolist()},
        {"pixel_values": PATCHES.numpy()},
        {"pixel_values": list(PATCHES)},
        {"pixel_values": np.fromiter(PATCHES.numpy(), dtype=object)},  # Arrow's, as NumPy
        {"image_grid_thw": torch.tensor([1, 2, 2])},
        {key: torch.tensor([IMAGE[key]]) for key in ("input_ids", "mm_token_type_ids")},
        {
            "input_ids": [0, 5, 9, 6],
            "mm_token_type_ids": [0, 0, 1, 0],
            "attention_mask": [0, 1, 1, 1],
        },
    ],
)
def test_each_form_gives_the_same_batch(changes):
    torch.testing.assert_close(Collator()([IMAGE | changes, TEXT]), Collator()([IMAGE, TEXT]))


def test_one_picture_may_come_without_its_first_axis_and_keeps_its_dtype():
    picture = torch.ones(3, 4, 4, dtype=torch.bfloat16)
    rows = [TEXT | {"pixel_values": x} for x in (picture, torch.stack([picture, picture]))]
    torch.testing.assert_close(Collator()(rows)["pixel_values"], picture.expand(3, -1, -1, -1))


def test_pictures_of_different_sizes_are_padded_only_if_the_model_is_told_their_sizes():
    rows = [TEXT | {"pixel_values": torch.ones(1, 3, *size)} for size in ((2, 4), (3, 2))]
    with pytest.raises(
        ValueError, match=r"example 0 has \[3, 2, 4\] and example 1 has \[3, 3, 2\]"
    ):
        Collator()(rows)
    batch = Collator()([row | {"image_sizes": [row["pixel_values"].shape[2:]]} for row in rows])
    assert batch["image_sizes"].tolist() == [[2, 4], [3, 2]]
    assert batch["pixel_values"].sum((0, 1)).tolist() == [[6, 6, 3, 3], [6, 6, 3, 3], [3, 3, 0, 0]]


def test_ragged_pixels_are_refused_by_name():
    with pytest.raises(ValueError, match="example 1: pixel_values must be an array"):
        Collator()([TEXT, TEXT | {"pixel_values": [[0.5], [0.5, 0.5]]}])


def test_truncation_may_cut_text_but_not_an_image():
    assert Collator(2, overlong="truncate")([IMAGE])["mm_token_type_ids"].tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="would cut off an image's tokens"):
        Collator(1, overlong="truncate")([IMAGE])


def test_images_can_still_be_ignored():
    ignored = list(IMAGE)[1:]
    assert Collator(ignore_columns=ignored)([IMAGE]).keys() == Collator()([TEXT]).keys()
