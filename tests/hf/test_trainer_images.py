"""`PackedTrainer` on images, against `Trainer` on one example at a time."""

import datasets
import pytest
import torch

from packattn.hf.trainer_data import ExampleReader
from tests.hf import pictures
from tests.hf.test_images import examples
from tests.hf.trainers import (
    after_a_step,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    trained,
)
from tests.ranks import run_on_ranks, set_torchrun_variables


def loss_alone(eager, rows):
    counts = [int((row["labels"][1:] != -100).sum()) for row in rows]
    losses = (pictures.alone(eager, row).loss * n for row, n in zip(rows, counts, strict=True) if n)
    return sum(losses) / sum(counts)


def as_processed(row):
    """In a batch of one, as lists, and with no labels."""
    per_token = {key for key, x in row.items() if key.endswith("_ids")}
    return {k: (x[None] if k in per_token else x).tolist() for k, x in row.items() if k != "labels"}


def as_table(rows):
    columns = dict.fromkeys(key for row in rows for key in row)
    return datasets.Dataset.from_list([columns | row for row in rows])


@pytest.mark.parametrize("name", ["qwen2_vl", "llava", "gemma3"])
def test_a_step_and_an_evaluation_on_what_a_processor_returns(name):
    (model, eager), rows = pictures.pair(name), examples(name)
    data = [as_processed(row) for row in rows]
    data[3] = {"input_ids": data[3]["input_ids"]}  # from the tokenizer alone
    trainer = packed(model, as_table(data), capacity=48)
    expected = loss_alone(eager, rows)
    for table in as_table(data), as_table(data).to_iterable_dataset():
        assert trainer.evaluate(table)["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(trained(trainer), after_a_step(eager, expected))


def test_paligemmas_text_with_no_token_types_is_causal():
    (model, eager), rows = pictures.pair("paligemma"), examples("paligemma")
    text = {"input_ids": rows[3]["input_ids"], "labels": rows[3]["input_ids"]}
    expected = after_a_step(eager, loss_alone(eager, [rows[0], text]))
    torch.testing.assert_close(trained(packed(model, [rows[0], text], capacity=48)), expected)


def test_text_from_the_processor_and_from_the_tokenizer_in_a_batch_with_no_image():
    (model, eager), text = pictures.pair("gemma3"), examples("gemma3")[3]
    data = [text, {"input_ids": text["input_ids"]}]
    expected = after_a_step(eager, loss_alone(eager, [text]))
    torch.testing.assert_close(trained(packed(model, data)), expected)


def test_paligemmas_prefix_is_no_target_by_default():
    row = examples("paligemma")[0]
    (batch,) = packed(pictures.pair("paligemma")[0], [as_processed(row)]).get_train_dataloader()
    assert torch.equal(batch["labels"][0], row["labels"])


def test_truncation_inside_an_image():
    model, rows = pictures.pair("gemma3")[0], examples("gemma3")[:1]
    with pytest.raises(ValueError, match="would cut off an image's tokens"):
        packed(model, rows, capacity=5, overlong="truncate").train()


def test_the_filler_batch_of_a_rank_runs_the_tower():
    model, stand_in = pictures.pair("qwen2_vl")[0], examples("qwen2_vl")[-1]
    reader = ExampleReader(model, ["labels"], frozenset(), True)
    model(**reader.collate_packed([], 64, "error", stand_in)).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def on_the_fly(lengths):
    """A data set that builds its rows when they are read, and the list of those reads."""
    rows, reads = examples("llava") * 20, []

    def transform(batch):
        reads.extend(batch["index"])
        keys = "input_ids", "pixel_values"
        return {key: [rows[index].get(key) for index in batch["index"]] for key in keys}

    columns = {"index": range(len(rows))} | lengths([len(row["input_ids"]) for row in rows])
    return datasets.Dataset.from_dict(columns).with_transform(transform), reads


@pytest.mark.parametrize(
    ("lengths", "passes"), [(lambda _: {}, 1), (lambda lengths: {"length": lengths}, 0)]
)
def test_lengths_take_one_pass_or_with_a_column_none(lengths, passes, monkeypatch):
    monkeypatch.setattr("packattn.hf.trainer_resume._SAMPLED_ROWS", 4)
    data, reads = on_the_fly(lengths)
    loader = packed(pictures.pair("llava")[0], data, capacity=48).get_train_dataloader()
    assert passes * len(data) <= len(reads) < (passes + 0.5) * len(data)  # a few are sampled
    for epoch in range(2):
        reads.clear()
        loader.batch_sampler.set_epoch(epoch)
        list(loader)
        assert sorted(reads) == list(range(len(data)))


def test_a_column_of_other_lengths_is_not_trusted():
    model = pictures.pair("llava")[0]
    data, _ = on_the_fly(lambda lengths: {"length": [3] * len(lengths)})
    with pytest.warns(UserWarning, match="'length' gives 3 for example 0"):
        loader = packed(model, data, capacity=48).get_train_dataloader()
    assert max(batch["input_ids"].numel() for batch in loader) <= 16 * 48


def test_an_images_tokens_without_the_image():
    data = [{"input_ids": examples("llava")[0]["input_ids"]}]
    with pytest.warns(UserWarning, match="tokens of an image but no pixel_values"):
        packed(pictures.pair("llava")[0], data).get_train_dataloader()


def train_on_a_rank(rank, name, rows):
    set_torchrun_variables(rank)
    options = {"max_steps": 2, "gradient_checkpointing": True, "per_device_train_batch_size": 1}
    args = arguments(ddp_backend="gloo", **options)
    return trained(packed(pictures.pair(name)[0], rows, args, capacity=len(rows[0]["input_ids"])))


@pytest.mark.parametrize("name", ["qwen2_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_two_ranks_of_which_one_has_no_image(name):
    """With checkpointing, DDP needs every rank to run every parameter."""
    eager, rows = pictures.pair(name)[1], [examples(name)[0], examples(name)[3]]
    for _ in range(2):
        eager.zero_grad()
        expected = after_a_step(eager, loss_alone(eager, rows))
    for weights in run_on_ranks(train_on_a_rank, name, rows):
        torch.testing.assert_close(weights, expected)
