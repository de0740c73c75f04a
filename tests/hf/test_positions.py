"""packattn counts positions only where the model would count them too."""

import pytest
import torch
import transformers

from packattn import Layout
from packattn.hf import UnsupportedError
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.test_models import DOCUMENTS, LENGTHS, assert_close, flat

IMAGE, START, END = 120, 121, 122


@pytest.fixture(scope="module")
def qwen2_vl():
    """The model, two examples with an image each, and the "eager" model."""
    config = tiny.whole_config("qwen2_vl")
    config.image_token_id, config.vision_start_token_id = IMAGE, START
    kind = transformers.Qwen2VLForConditionalGeneration
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    examples = []
    for before, width in (([5, 6], 4), ([7], 6)):
        ids = torch.tensor([[*before, START, *[IMAGE] * width, END, 8, 9]])
        examples.append(
            {
                "input_ids": ids,
                "mm_token_type_ids": (ids == IMAGE).int(),
                "pixel_values": torch.randn(4 * width, 3 * 2 * 14 * 14),
                "image_grid_thw": torch.tensor([[1, 4, width]]),
            }
        )
    return model, examples, eager


def joined(examples):
    return {key: torch.cat([x[key] for x in examples], int("ids" in key)) for key in examples[0]}


@pytest.mark.parametrize(
    "boundaries",
    [
        {"cu_seq_lens_q": torch.tensor([0, 10, 21])},
        {"layout": Layout.from_lengths([10, 11])},
        {"position_ids": Layout.from_lengths([10, 11]).position_ids()[None]},
    ],
    ids=lambda boundaries: next(iter(boundaries)),
)
def test_one_count_does_not_replace_an_images_grid(qwen2_vl, boundaries):
    model, examples, _ = qwen2_vl
    with pytest.raises(
        UnsupportedError, match="with pixel_values, its positions have several axes"
    ):
        model(**joined(examples), **boundaries)


def test_images_with_the_models_own_positions(qwen2_vl):
    model, examples, eager = qwen2_vl
    positions = torch.cat([model.model.get_rope_index(**example)[0] for example in examples], -1)
    layout = Layout.from_lengths([10, 11])
    logits = model(**joined(examples), position_ids=positions, layout=layout).logits
    assert_close(logits, torch.cat([eager(**example).logits for example in examples], 1))


def test_one_image_in_a_row_is_placed_by_the_model(qwen2_vl):
    model, (example, _), eager = qwen2_vl
    logits = model(**example, layout=Layout.from_lengths([10])).logits
    assert_close(logits, eager(**example).logits)


def test_text_alone_has_plain_positions(qwen2_vl):
    model, _, eager = qwen2_vl
    documents = [ids.clamp(max=IMAGE - 1) for ids in DOCUMENTS]
    logits = model(torch.cat(documents)[None], layout=Layout.from_lengths(LENGTHS)).logits[0]
    eager.model.rope_deltas = None
    assert_close(logits, tiny.alone(eager, documents))


def test_a_model_that_takes_positions_and_ignores_them():
    config = tiny.whole_config("csm_depth_decoder_model")
    model = tiny.build_class(transformers.CsmDepthDecoderModel, config, "packattn")
    with (
        pytest.warns(UserWarning, match="not been"),
        pytest.raises(ValueError, match="ignores pos"),
    ):
        model(**flat("position_ids"))


def test_positions_that_start_after_the_padding_id_in_a_composite_model():
    kind, config = transformers.Kosmos2_5ForConditionalGeneration, tiny.whole_config("kosmos-2.5")
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    assert_close(model(**flat("position_ids")).logits[0], tiny.alone(eager, DOCUMENTS))


LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
TWO_SCALES = {
    "rope_type": "linear",
    "factor": 2.0,
    "original_max_position_embeddings": 16,
    "short_mscale": 1.0,
    "long_mscale": 1.5,
}


@pytest.mark.filterwarnings("error:.*RoPE")
@pytest.mark.parametrize(
    ("name", "rope", "changes"),
    [
        ("phi3", LONGROPE, {"original_max_position_embeddings": 16}),
        ("phimoe", TWO_SCALES, {}),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 16}),
    ],
    ids=["longrope", "two scales", "dynamic"],
)
def test_rope_that_goes_by_the_longest_document(name, rope, changes):
    def build(attention):
        return tiny.model(name, attention, rope_parameters=rope | {"rope_theta": 1e4}, **changes)

    def error(lengths):
        documents = tiny.documents(lengths)
        logits = build("packattn")(**Collator()(documents)).logits[0]
        return (logits - tiny.alone(build("eager"), documents)).abs().max()

    assert error((10, 16, 9)) < 1e-4  # the row is over the limit, and no document is
    assert error((20, 20)) < 1e-4
    with pytest.warns(UserWarning, match=f"its {rope['rope_type']} RoPE .* over 16 tokens"):
        assert error((10, 20)) > 1e-2
