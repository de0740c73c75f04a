"""Padded batches, and what a model gives for them with and without `auto_pack`."""

import copy

import torch

from packattn.hf import auto_pack
from tests.hf import tiny

PROMPT, OTHER, *ENDINGS = (ids.tolist() for ids in tiny.documents((9, 6, 7, 3, 5)))
# Two responses to one prompt, a row that leaves that prompt halfway, and one that shares nothing.
ROWS = [PROMPT + ENDINGS[0], OTHER, PROMPT + ENDINGS[1], PROMPT[:4] + ENDINGS[2]]


def padded(rows=ROWS, side="right", pad=0):
    """With `side="inside"`, the padding follows a row's second token."""
    length = max(map(len, rows))
    ids, mask = torch.full((len(rows), length), pad), torch.zeros(len(rows), length).long()
    for number, row in enumerate(rows):
        before = {"right": len(row), "left": 0, "inside": 2}[side]
        mask[number, :before] = mask[number, before + length - len(row) :] = 1
        ids[number, mask[number] == 1] = torch.tensor(row, dtype=torch.long)
    return {"input_ids": ids, "attention_mask": mask}


def labels(batch):
    """For each real token that follows a real token."""
    mask = batch["attention_mask"]
    return batch["input_ids"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)


def unique_tokens(rows):
    """Each distinct prefix ends in one."""
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def real_rows(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [ids[mask != 0].tolist() for ids, mask in pairs]


def twins(model_type="llama", kind="CausalLM", options=None, **changes):
    """A model under "sdpa", a copy under `auto_pack`, and its handle."""
    stock = tiny.model(model_type, "sdpa", kind, **{"num_hidden_layers": 2} | changes)
    model = copy.deepcopy(stock)
    return stock, model, auto_pack(model, **options or {})


def tokens_reaching_a_layer(model):
    """The list that gains the number of tokens in each call of the model's last layer."""
    lists = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    counts = []
    next(lists)[-1].register_forward_pre_hook(
        lambda _, args: counts.append(args[0].shape[:-1].numel())
    )
    return counts


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_same_step(stock, model, **batch):
    """The loss, the logits of real tokens or of rows, and the gradients."""
    expected, actual = stock(**batch), model(**batch)
    mask = batch.get("attention_mask")
    per_token = mask is not None and expected.logits.shape[:-1] == mask.shape
    where = mask != 0 if per_token else ...
    assert_close(actual.logits[where], expected.logits[where])
    assert_close(actual.loss, expected.loss)
    assert_close(gradients(model, actual.loss), gradients(stock, expected.loss))
