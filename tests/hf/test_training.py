"""Training on packs must follow training on the same documents, padded, with "eager"."""

import json
import re

import datasets
import pytest
import torch
import transformers
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from trl import SFTConfig, SFTTrainer

from examples import hybrid, images, sft
from packattn.cli import main
from packattn.hf import PackedTrainer
from packattn.packing import Collator, PackedBatchSampler, StepLoss
from tests.hf import tiny

LENGTHS = [7, 3, 19, 12, 5, 22, 9, 14, 4, 30, 11, 6]
EXAMPLES = [
    {"input_ids": ids.tolist(), "completion_mask": [0, 0] + [1] * (len(ids) - 2)}
    for ids in tiny.documents(LENGTHS)
]
QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def padded(examples):
    ids, mask = (
        pad_sequence([torch.tensor(example[key]) for example in examples], batch_first=True)
        for key in ("input_ids", "completion_mask")
    )
    return {
        "input_ids": ids,
        "attention_mask": ids != 0,
        "labels": ids.masked_fill(mask == 0, -100),
    }


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def unpacked_training(steps, average="token"):
    """The weights after this many steps of SGD on all the examples."""
    model = tiny.model("llama", "eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        groups = [EXAMPLES] if average == "token" else [[example] for example in EXAMPLES]
        torch.stack([model(**padded(group)).loss for group in groups]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def test_thirty_steps_packed_and_padded_give_one_loss_curve():
    models = tiny.model("llama"), tiny.model("llama", "eager")
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3) for model in models]
    sampler, curves = PackedBatchSampler(LENGTHS, 40), ([], [])
    for epoch in range(15):
        sampler.set_epoch(epoch)
        packs = [[EXAMPLES[index] for index in indices] for indices in sampler]
        for step in (packs[:2], packs[2:]):
            batches = [Collator()(pack) for pack in step]
            step_loss = StepLoss(batches)
            ours = sum(step_loss(models[0](**batch).logits, batch) for batch in batches)
            theirs = models[1](**padded([example for pack in step for example in pack])).loss
            for loss, optimizer, curve in zip((ours, theirs), optimizers, curves, strict=True):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                curve.append(loss.item())
    assert len(curves[0]) == 30
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)
    assert curves[0][-1] < curves[0][0] - 1


def sft_trainer(attention, data=EXAMPLES, lora=False, **options):
    """Each step takes the whole data set, so the order of the documents does not matter."""
    options = {"gradient_checkpointing": False, "per_device_train_batch_size": 16} | options
    settings = SFTConfig(
        "out", max_steps=3, bf16=False, completion_only_loss=True, **QUIET | SGD | options
    )
    trainer = SFTTrainer(
        tiny.model("llama", attention),
        settings,
        train_dataset=datasets.Dataset.from_list(data) if isinstance(data, list) else data,
        processing_class=tiny.tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_alpha=64) if lora else None,
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("lora", [False, True])
def test_sft_trainer_with_packing_and_padding_free(lora):
    expected = sft_trainer("eager", lora=lora)
    assert losses(expected)[-1] < losses(expected)[0]
    for options in (
        {"packing": True, "max_length": 40},
        {"packing": True, "max_length": 40, "gradient_checkpointing": True},
        {"padding_free": True, "max_length": None, "gradient_checkpointing": True},
    ):
        trainer = sft_trainer("packattn", lora=lora, **options)
        assert losses(trainer) == pytest.approx(losses(expected), abs=1e-4)
        torch.testing.assert_close(weights(trainer.model), weights(expected.model))


def test_trl_trains_on_what_the_command_writes(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    assert main(["pack", "data.jsonl", "--capacity", "40", "--out", "packed", "--quiet"]) == 0
    data = datasets.load_dataset("packed", split="train", cache_dir="cache")
    trainer = sft_trainer("packattn", data, dataset_kwargs={"skip_prepare_dataset": True})
    torch.testing.assert_close(weights(trainer.model), unpacked_training(3))


def packed_trainer(data=EXAMPLES, model=None, average="token", **options):
    options = QUIET | SGD | {"per_device_train_batch_size": 1} | options
    return PackedTrainer(
        model or tiny.model("llama"),
        transformers.TrainingArguments(**{"output_dir": "out"} | options),
        train_dataset=data,
        eval_dataset=data,
        capacity=30,
        average=average,
    )


@pytest.mark.parametrize("average", ["token", "document"])
@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_packed_trainer_accumulates_to_the_unpacked_step(average, container):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = packed_trainer(container(EXAMPLES), average=average, num_train_epochs=2, **options)
    trainer.train()
    torch.testing.assert_close(weights(trainer.model), unpacked_training(2, average))


def test_packed_trainer_evaluates_with_the_loss_masks():
    trainer = packed_trainer(datasets.Dataset.from_list(EXAMPLES), per_device_eval_batch_size=12)
    expected = tiny.model("llama", "eager")(**padded(EXAMPLES)).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_packed_trainer_resumes_in_a_later_epoch():
    unbroken = packed_trainer(num_train_epochs=2, save_strategy="steps", save_steps=7)
    unbroken.train()
    assert 7 < unbroken.state.global_step < 14
    resumed = packed_trainer(num_train_epochs=2)
    resumed.train(resume_from_checkpoint="out/checkpoint-7")
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model))


def test_packed_trainer_keeps_the_balancing_loss_of_experts():
    model = tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    expected = model(**Collator()(EXAMPLES[:2])).loss.item()
    trainer = packed_trainer(EXAMPLES[:2], model, max_steps=1)
    trainer.train()
    assert losses(trainer) == pytest.approx([expected], abs=1e-4)


def test_packed_trainer_ignores_no_option():
    with pytest.raises(ValueError, match="may let documents mix"):
        packed_trainer(model=tiny.model("llama", "sdpa"))
    with pytest.raises(ValueError, match="label_smoothing_factor, dataloader_drop_last"):
        packed_trainer(label_smoothing_factor=0.1, dataloader_drop_last=True)
    with pytest.raises(ValueError, match="takes no data_collator"):
        PackedTrainer(tiny.model("llama"), data_collator=Collator(), capacity=8)
    with pytest.raises(ValueError, match="longer than the capacity"):
        packed_trainer([{"input_ids": [5] * 31}]).train()


def test_the_example_of_a_hybrid(capsys):
    hybrid.main(["--steps", "6"])
    output = capsys.readouterr().out
    assert "other documents change nothing" in output
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < first


def test_the_example_with_images(capsys):
    images.main([])
    output = capsys.readouterr().out
    assert all(f"A {name} picture of a new size: {name}\n" in output for name in images.COLOURS)


def test_the_example(capsys):
    tiny.model("llama").save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    sft.main(["model"])
    output = capsys.readouterr().out
    assert "other documents change nothing" in output
    assert "train_loss" in output
