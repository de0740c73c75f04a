"""A whole transformers model that was pickled beside a release still loads, and packs correctly.

Such a pickle also holds transformers' private state, which a new transformers may not understand.
So the same model was also pickled without packattn, and if that control fails, the tests that run
a model are skipped. The test of the names in the pickles never is.
"""

import io
import pickle
import pkgutil
import subprocess
import sys

import pytest
import torch

from packattn import Layout
from packattn.packing import Collator

DOCUMENTS = [[3, 14, 15, 9, 2], [6], [5, 3, 5, 8, 9, 7, 9]]


def load(file):
    return torch.load(file, weights_only=False)


def logits_and_gradient(model, batches):
    logits = torch.cat([model(**batch, use_cache=False).logits[0] for batch in batches])
    return logits, *torch.autograd.grad(logits.square().mean(), model.model.embed_tokens.weight)


@pytest.fixture
def each_alone(release):
    """The control's results, under eager attention."""
    try:
        batches = [{"input_ids": torch.tensor([ids])} for ids in DOCUMENTS]
        return logits_and_gradient(load(release / "model-control.pt"), batches)
    except Exception as error:
        pytest.skip(f"this transformers cannot run that release's pickles, packattn aside: {error}")


@pytest.mark.parametrize("attention", ["packattn", "sdpa"])
def test_every_name_of_ours_in_the_pickle_exists(release, attention):
    path = release / f"model-{attention}.pt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    found = [pkgutil.resolve_name(name) for name in names if name.startswith("packattn.")]
    assert found
    assert all(map(callable, found))


def test_an_sdpa_model_that_is_saved_again_no_longer_needs_packattn(release, each_alone):
    assert b"packattn" not in pickle.dumps(load(release / "model-sdpa.pt"))


@pytest.mark.slow
def test_loading_a_model_is_enough_to_import_packattn(release, each_alone):
    script = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
assert sys.modules["packattn"].verify(model).ok
"""
    subprocess.run([sys.executable, "-c", script, release / "model-packattn.pt"], check=True)


@pytest.mark.parametrize(
    ("attention", "boundaries"),
    [("packattn", "position_ids"), ("packattn", "layout"), ("sdpa", "position_ids")],
)
def test_a_pack_matches_each_document_alone(release, each_alone, attention, boundaries):
    model = load(release / f"model-{attention}.pt")
    assert model.config._attn_implementation == attention
    batch = Collator()(DOCUMENTS) | {"layout": Layout.from_lengths(map(len, DOCUMENTS))}
    batch = {key: batch[key] for key in ("input_ids", boundaries)}
    torch.testing.assert_close(logits_and_gradient(model, [batch]), each_alone)

    torch.save(model, saved_again := io.BytesIO())
    model = load(io.BytesIO(saved_again.getvalue()))
    torch.testing.assert_close(logits_and_gradient(model, [batch]), each_alone)


def test_the_model_would_show_a_leak(release, each_alone):
    one_document = {"input_ids": Collator()(DOCUMENTS)["input_ids"]}
    logits, _ = logits_and_gradient(load(release / "model-packattn.pt"), [one_document])
    assert (logits - each_alone[0]).abs().max() > 0.1
