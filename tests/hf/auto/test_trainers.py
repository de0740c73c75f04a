"""Stock trainers make the same updates with `auto_pack` as on padded batches under "sdpa"."""

import pytest
import torch
import transformers

from packattn.hf import auto_pack
from tests.hf import tiny, trainers
from tests.hf.auto import batches, runs
from tests.hf.trainers import in_a_scratch_folder  # noqa: F401

pytest.importorskip("trl")
pytest.importorskip("peft")


@pytest.mark.parametrize("variant", runs.VARIANTS)
@pytest.mark.parametrize("kind", runs.TRL_TRAINERS)
def test_trl(kind, variant):
    expected = runs.updates(runs.trl_trainer(kind, variant))
    trainer = runs.trl_trainer(kind, variant)
    stats = auto_pack(trainer).stats
    calls = runs.watch_backbones(trainer)
    runs.assert_same_updates(runs.updates(trainer), expected)

    assert not stats.left_padded
    if variant == "experts" and kind != "Reward":
        assert trainer.state.log_history[0]["aux_loss"] > 0
    assert [x.reached for x in calls] == [batches.unique_tokens(x.rows) for x in calls]
    assert stats.computed == sum(x.reached for x in calls) < stats.real < stats.given
    if variant != "lora" and kind != "Reward":
        assert len({x.backbone for x in calls}) == 2  # the reference model too


def encoder_trainer(kind, label, **options):
    model = tiny.model(
        "bert", "sdpa", kind, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    data = [row | label(row["input_ids"]) for row in trainers.EXAMPLES]
    tagging = kind == "TokenClassification"
    collator = getattr(transformers, f"DataCollator{f'For{kind}' if tagging else 'WithPadding'}")
    arguments = trainers.arguments(**{"max_steps": 2, "per_device_train_batch_size": 3} | options)
    return transformers.Trainer(model, arguments, collator(tiny.tokenizer()), data)


def a_span(ids):
    return {"start_positions": 1, "end_positions": len(ids) - 1}


@pytest.mark.parametrize(
    ("kind", "label"),
    [
        ("SequenceClassification", lambda ids: {"labels": ids[0] % 2}),
        ("TokenClassification", lambda ids: {"labels": [x % 2 for x in ids]}),
    ],
)
def test_classification_and_tagging(kind, label):
    trainer = encoder_trainer(kind, label)
    stats = auto_pack(trainer).stats
    runs.assert_same_updates(runs.updates(trainer), runs.updates(encoder_trainer(kind, label)))
    assert stats.computed == stats.real == sum(trainers.LENGTHS) < stats.given


def test_span_extraction_is_left_padded_because_its_softmax_covers_the_padding():
    trainer = encoder_trainer("QuestionAnswering", a_span)
    stats = auto_pack(trainer).stats
    with pytest.warns(UserWarning, match="mask_span_padding=True"):
        actual = runs.updates(trainer)
    runs.assert_same_updates(actual, runs.updates(encoder_trainer("QuestionAnswering", a_span)))
    assert stats.computed == stats.given


def test_span_extraction_with_masked_padding_trains_as_on_each_example_alone():
    trainer = encoder_trainer("QuestionAnswering", a_span)
    stats = auto_pack(trainer, mask_span_padding=True).stats
    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    alone = encoder_trainer("QuestionAnswering", a_span, **one_by_one)
    alone.model_accepts_loss_kwargs = False  # so that it takes the mean of the three
    runs.assert_same_updates(runs.updates(trainer), runs.updates(alone))
    assert stats.computed == stats.real == sum(trainers.LENGTHS)


def test_mixed_precision_wraps_and_unwraps_a_backbone():
    accelerate = pytest.importorskip("accelerate")
    stock, model, handle = batches.twins("bert", "")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
            auto_pack(accelerator.prepare(tiny.model("bert", "sdpa", "")))
        model = accelerator.prepare(model)
        assert model(**batches.padded()).last_hidden_state.dtype == torch.float32
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    batches.assert_close(*(x(**batches.padded()).pooler_output for x in (model, stock)))
    assert handle.stats.computed == 2 * sum(map(len, batches.ROWS))


def test_a_trainer_that_builds_its_model_is_refused():
    trainer = transformers.Trainer(model_init=lambda: trainers.small(), args=trainers.arguments())
    with pytest.raises(ValueError, match="call auto_pack in model_init"):
        auto_pack(trainer)
