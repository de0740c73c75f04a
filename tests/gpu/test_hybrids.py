"""The hand-over of boundaries to the real flash-linear-attention, causal-conv1d and mamba-ssm."""

import numpy as np
import pytest
import torch

from packattn.hf import implementation
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import kernels, layers
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.mixers import hybrids

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the packages need a GPU")

_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_head_dim": 32}
# For each model: the packages that it needs, and sizes that their kernels take.
MODELS = {
    "lfm2": (["causal_conv1d"], {}),
    "qwen3_5_text": (["causal_conv1d", "fla"], _DELTA),
    "kimi_linear": (["causal_conv1d", "fla"], _DELTA),
    "nemotron_h": (
        ["causal_conv1d", "mamba_ssm"],
        {"mamba_num_heads": 8, "ssm_state_size": 16, "chunk_size": 64},
    ),
}
TOLERANCE = 5e-3  # their matmuls are in TF32, with 10 bits, and their chunks fall elsewhere alone


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture(params=MODELS)
def models(request):
    packages, sizes = MODELS[request.param]
    for package in packages:
        pytest.importorskip(package)
    attentions = implementation(backend="torch"), "eager"
    model, eager = (hybrids.model(request.param, x, **sizes).cuda().train() for x in attentions)
    for kind in layers.mixers_of(model).kinds.values():
        assert kernels.boundary_keywords(kind, model.device)
    return model, eager


def packed_logits(model):
    batch = Collator(96, rows=2, max_documents=8)(hybrids.DOCUMENTS)
    batch = {key: x.cuda() for key, x in batch.items() if torch.is_tensor(x) and key != "labels"}
    return model(**batch).logits[batch["seq_idx"] >= 0]


def logits_alone(eager):
    return tiny.alone(eager, [ids.cuda() for ids in hybrids.DOCUMENTS], use_cache=False)


def test_logits_and_gradients(models, monkeypatch):
    model, eager = models
    logits, expected = packed_logits(model), logits_alone(eager)
    error = relative_error(logits, expected)
    with monkeypatch.context() as patch:  # the planted leak: one document of all the tokens
        paths = BatchDocuments.paths
        patch.setattr(BatchDocuments, "paths", lambda x: [np.concatenate(paths(x))])
        leak = relative_error(packed_logits(model), expected)
    print(f"logits off by {error:.1e}, and by {leak:.1e} with a leak")
    assert error < TOLERANCE < leak / 10

    try:
        gradient = hybrids.results(eager, expected)[1]
    except RuntimeError as refusal:
        if "produces incorrect results" not in str(refusal):
            raise
        pytest.skip(f"the logits agree, but the package has no backward here: {refusal}")
    error = relative_error(hybrids.results(model, logits)[1], gradient)
    print(f"gradients off by {error:.1e}")
    assert error < TOLERANCE
