"""sentence-transformers calls a backbone's `forward`, and so runs no hook."""

import pytest
import torch

from packattn.hf import auto_pack
from tests.hf import tiny, trainers
from tests.hf.auto import batches, runs
from tests.hf.trainers import in_a_scratch_folder  # noqa: F401

st = pytest.importorskip("sentence_transformers")
datasets = pytest.importorskip("datasets")

TEXTS = runs.PROMPTS + runs.ANSWERS
NO_DROPOUT = {"bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}}


def encoder(model_type, attention="sdpa"):
    body = tiny.model(model_type, "sdpa", "", num_hidden_layers=1, **NO_DROPOUT.get(model_type, {}))
    body.save_pretrained("encoder")
    tiny.tokenizer().save_pretrained("encoder")
    options = {"attn_implementation": attention}
    return st.SentenceTransformer("encoder", device="cpu", model_kwargs=options)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize("attention", ["sdpa", "packattn"])
def test_encoding(model_type, attention):
    expected = encoder(model_type).encode(TEXTS)
    model = encoder(model_type, attention)
    batches.assert_close(model.encode(TEXTS), expected)
    stats = auto_pack(model).stats
    batches.assert_close(model.encode(TEXTS), expected)
    rows = batches.real_rows(model.preprocess(TEXTS))
    unique = sum(map(len, rows)) if model_type == "bert" else batches.unique_tokens(rows)
    assert stats.computed == unique


def trainer_for(model, loss):
    from sentence_transformers.sentence_transformer import losses

    options = trainers.QUIET | trainers.SGD | {"max_steps": 2, "per_device_train_batch_size": 4}
    pairs = datasets.Dataset.from_dict({"anchor": runs.PROMPTS, "positive": runs.ANSWERS[:4]})
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments("out", **options),
        pairs,
        loss=getattr(losses, loss)(model),
    )


# The cached loss runs the model again inside the backward.
@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"]
)
def test_training(loss):
    expected = runs.updates(trainer_for(encoder("bert"), loss))
    runs.assert_same_updates(runs.updates(trainer_for(encoder("bert", "packattn"), loss)), expected)
    trainer = trainer_for(encoder("bert"), loss)
    stats = auto_pack(trainer).stats
    runs.assert_same_updates(runs.updates(trainer), expected)
    assert stats.computed == stats.real < stats.given


def test_equal_sentences_get_their_own_dropout():
    """SimCSE's two views of a sentence differ in nothing else."""
    _, model, _ = batches.twins("llama", "", attention_dropout=0.5)
    first, second = model.train()(**batches.padded([batches.PROMPT] * 2 + [[7]])).last_hidden_state[
        :2
    ]
    assert not torch.allclose(first, second)
