"""Small runs of `PackedTrainer`, and of `Trainer` on the same documents, padded."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from packattn.hf import PackedTrainer
from tests.hf import tiny

LENGTHS = [7, 3, 19, 12, 5, 22]  # three packs of 24
EXAMPLES = [{"input_ids": ids.tolist()} for ids in tiny.documents(LENGTHS)]
QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
EXPERTS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # it takes most of a small run


def small(model_type="llama", attention="packattn", **changes):
    return tiny.model(model_type, attention, num_hidden_layers=1, **changes)


def arguments(**options):
    """One step, which takes the whole of a small data set."""
    step = {"output_dir": "out", "max_steps": 1, "per_device_train_batch_size": 16}
    return transformers.TrainingArguments(**QUIET | SGD | step | options)


def packed(model=None, data=EXAMPLES, args=None, **keywords):
    keywords = {"capacity": 24, "train_dataset": data} | keywords
    return PackedTrainer(model or small(), args or arguments(), **keywords)


def unpacked(model=None, data=EXAMPLES, args=None, **keywords):
    keywords = {"data_collator": pad, "train_dataset": data} | keywords
    return transformers.Trainer(model or small(attention="eager"), args or arguments(), **keywords)


def pad(examples):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def trained(trainer):
    trainer.train()
    return weights(trainer.model)


def after_a_step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=SGD["learning_rate"]).step()
    return weights(model)


def watch(model):
    """The list that gains the keywords of each call of the model."""
    calls = []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    return calls
