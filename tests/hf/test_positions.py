"""packattn counts positions only where the model would count them too."""

import pytest
import torch
import transformers

from packattn import Layout
from packattn.packing import Collator
from tests.hf import pictures, tiny
from tests.hf.test_models import DOCUMENTS, LENGTHS, assert_close, flat


def test_text_alone_has_plain_positions():
    model, eager = pictures.pair("qwen2_vl")
    documents = [ids.clamp(max=pictures.FIRST_SPECIAL - 1) for ids in DOCUMENTS]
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
