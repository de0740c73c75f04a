"""One host sync a forward, and no compile for a new batch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from packattn.hf.auto import rows
from tests.hf.auto.batches import ROWS, assert_close, gradients, labels, padded, twins


@pytest.mark.parametrize(("model_type", "kind"), [("mistral", "CausalLM"), ("bert", "MaskedLM")])
def test_a_step_reads_the_device_once(model_type, kind, monkeypatch):
    """The meta device has no values, so any other read raises."""
    batch = padded() | {"labels": labels(padded())}
    values = batch | {"scored": batch["labels"] != -100, "read_padding": torch.tensor(False)}
    transfers = []

    def to_host(tensors):
        transfers.append(set(tensors))
        return {name: values[name].numpy() for name in tensors}

    if kind == "CausalLM":
        values["scored"] = values["scored"][:, 1:]
    monkeypatch.setattr(rows, "_to_host", to_host)
    _, model, handle = twins(model_type, kind)
    model.to("meta")

    def step():
        model(**{name: x.to("meta") for name, x in batch.items()}).loss.backward()

    step()
    step()
    first = {"input_ids", "attention_mask", "scored"}
    assert transfers == [first, first | {"read_padding"}]
    assert handle.stats.computed <= handle.stats.real

    if kind == "CausalLM":  # a padded encoder syncs, in transformers' mask function
        values["read_padding"] = torch.tensor(True)  # as if the last backward had found so
        with pytest.warns(UserWarning, match="outputs at padding"):
            step()
        assert handle.stats.left_padded


@pytest.mark.parametrize("whole", [False, True], ids=["layers", "model"])
def test_a_new_batch_needs_no_compile(whole):
    torch.compiler.reset()
    stock, model, handle = twins(num_hidden_layers=1, use_cache=False)
    counter = CompileCounter()
    for part in [model] if whole else model.model.layers:
        part.compile(backend=counter, dynamic=True, fullgraph=not whole)
    compiles = []
    for extra in range(4):
        batch = padded([row + [9] * extra for row in ROWS] + [[*ROWS[0][:3], 7]] * (extra > 1))
        batch["labels"] = labels(batch)
        assert_close(*(gradients(x, x(**batch).loss) for x in (model, stock)))
        compiles.append(counter.frame_count)
    assert 0 < compiles[0] == compiles[-1]
    assert handle.stats.computed < handle.stats.real
