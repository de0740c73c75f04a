"""`PackedTrainer` carries or refuses each column that the model uses, and counts real tokens."""

import datasets
import pytest
import torch
import transformers

from tests.hf import tiny
from tests.hf.trainers import (
    EXAMPLES,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    small,
    trained,
    unpacked,
    watch,
)

containers = pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
PADDED = {"input_ids": [5, 6, 7] + [0] * 29, "attention_mask": [1] * 3 + [0] * 29}


def offsets(trainer):
    return [batch["cu_seq_lens_q"].tolist() for batch in trainer.get_train_dataloader()]


@containers
def test_an_input_that_cannot_be_packed_is_refused_by_name(container):
    model = tiny.model("qwen2_audio", kind="Seq2SeqLM")
    sound = {"input_features": [[0.5] * 12] * 4, "feature_attention_mask": [1] * 12}
    data = container([EXAMPLES[0] | dict.fromkeys(sound), EXAMPLES[1] | sound])
    trainer = packed(model, data, eval_dataset=data)
    for run in trainer.train, trainer.evaluate:
        with pytest.raises(ValueError, match="has feature_attention_mask, input_features"):
            run()
    assert packed(model, data, ignore_columns=list(sound)).train().global_step == 1


@containers
@pytest.mark.filterwarnings("error:the column")
@pytest.mark.parametrize("remove", [True, False])
def test_harmless_columns_change_nothing(container, remove):
    extra = {"text": "a", "id": 3, "seq_idx": 3, "document_ids": [0], "label": "good"}
    data = container([example | extra for example in EXAMPLES])
    trainer = packed(data=data, args=arguments(remove_unused_columns=remove))
    torch.testing.assert_close(trained(trainer), trained(unpacked()))


def test_a_column_is_judged_by_the_models_own_forward():
    class Weighted(transformers.LlamaForCausalLM):
        def forward(self, input_ids, reward=None, **kwargs):
            return super().forward(input_ids, **kwargs)

    data = [example | {"reward": 0.5} for example in EXAMPLES]
    assert offsets(packed(data=data))
    with pytest.raises(ValueError, match="example 0 has reward"):
        packed(tiny.build_class(Weighted, small().config, "packattn"), data).train()


def test_columns_that_trainer_would_pass_as_keywords_are_not_dropped():
    data, args = [EXAMPLES[0] | {"pixel_values": [0.5]}], arguments(remove_unused_columns=False)
    with pytest.raises(ValueError, match="has pixel_values"):
        packed(data=data, args=args).train()


@containers
def test_token_types_reach_the_model_in_training_and_evaluation(container):
    data = container([{"input_ids": [5, 6, 7], "token_type_ids": [0, 1, 1]}])
    calls = watch(model := small("gpt2"))
    trainer = packed(model, data)
    trainer.train()
    trainer.evaluate(data)
    assert [call["token_type_ids"].tolist() for call in calls] == [[[0, 1, 1]]] * 2


@pytest.mark.parametrize(
    "container",
    [
        list,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
        lambda rows: datasets.Dataset.from_list(rows * 2).shuffle(seed=0).select(range(4)),
        lambda rows: datasets.Dataset.from_list(rows).with_transform(dict),
    ],
)
def test_padding_takes_no_room(container):
    trainer = packed(data=container([PADDED] * 4), args=arguments(per_device_train_batch_size=1))
    assert offsets(trainer) == [[0, 3, 6, 9, 12]]


def test_rows_of_any_padding_have_the_lengths_of_a_list():
    generator = torch.Generator().manual_seed(0)
    masks = [torch.rand(size % 12, generator=generator) < 0.6 for size in range(1100)]
    rows = [{"input_ids": [5] * len(mask), "attention_mask": mask.tolist()} for mask in masks]
    samplers = [
        packed(data=data).get_train_dataloader().batch_sampler
        for data in (rows, datasets.Dataset.from_list(rows))
    ]
    assert samplers[1].packs.tokens == sum(mask.sum() for mask in masks)
    assert list(samplers[0]) == list(samplers[1])


def test_a_mask_of_the_wrong_length_names_its_row():
    data = datasets.Dataset.from_list([PADDED, PADDED | {"attention_mask": [1]}])
    with pytest.raises(ValueError, match="example 1 has 32 input_ids, but attention_mask"):
        packed(data=data).train()


def test_a_row_that_is_already_packed_is_truncated_as_the_warning_says():
    data = [{"input_ids": [5] * 30, "seq_lengths": [10, 17, 3]}]
    with pytest.warns(UserWarning, match="loses 6 tokens"):
        assert offsets(packed(data=data, overlong="truncate")) == [[0, 10, 24]]
