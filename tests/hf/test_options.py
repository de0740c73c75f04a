"""A user's choice of `backend` and `deterministic` reaches every call of attention."""

import pickle

import pytest
import torch
import transformers

from packattn import api
from packattn.hf import PackedTrainer, UnsupportedError, implementation
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.test_models import DOCUMENTS, assert_close, flat, pair

CHOSEN = implementation(backend="torch", deterministic=False)


@pytest.fixture
def choices(monkeypatch):
    """The backend and `deterministic` of each call. Whatever it asked for, it runs on torch."""
    seen, run = [], api.run

    def record(*inputs, backend="auto", deterministic=True, **keywords):
        seen.append((backend, deterministic))
        return run(*inputs, backend="torch", deterministic=deterministic, **keywords)

    monkeypatch.setattr(api, "run", record)
    return seen


def test_the_defaults_are_the_plain_name(choices):
    assert implementation() == "packattn"
    tiny.model("llama")(**flat("position_ids"))
    assert choices == [("auto", True)] * 4


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("backend", api.BACKEND_NAMES)
def test_each_choice_reaches_each_layer(choices, backend, deterministic):
    model = tiny.model("llama", implementation(backend=backend, deterministic=deterministic))
    logits = model(**flat("position_ids")).logits[0]
    assert choices == [(backend, deterministic)] * 4
    assert_close(logits, tiny.alone(tiny.model("llama", "eager"), DOCUMENTS))


def test_a_backend_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="backend='cuda' cannot run this call"):
        tiny.model("llama", implementation(backend="cuda"))(**flat("position_ids"))


def test_padding_inside_a_document(choices):
    tiny.model("llama", CHOSEN)(DOCUMENTS[0][None, :3], attention_mask=torch.tensor([[1, 0, 1]]))
    assert choices == [("torch", False)] * 4


def test_a_layer_that_gets_no_mask(choices, monkeypatch):
    model = tiny.model("llama", CHOSEN)
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama, "create_causal_mask", lambda **_: None
    )
    model(**flat())
    assert choices == [("torch", False)] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_recomputed_with_the_choice(choices, reentrant):
    model = tiny.model("llama", CHOSEN).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**Collator()(DOCUMENTS)).loss.backward()
    assert choices == [("torch", False)] * 8


def test_the_choice_belongs_to_one_model_and_is_pickled_with_it(choices):
    plain, switched = tiny.model("llama"), tiny.model("llama", "sdpa")
    switched.set_attn_implementation(CHOSEN)
    for model in (pickle.loads(pickle.dumps(switched)), plain):
        model(**flat())
    assert choices == [("torch", False)] * 4 + [("auto", True)] * 4


def test_from_pretrained_takes_the_choice_and_save_pretrained_leaves_it_out(choices, tmp_path):
    tiny.model("llama", CHOSEN).save_pretrained(tmp_path)
    assert "packattn" not in (tmp_path / "config.json").read_text()
    transformers.AutoModel.from_pretrained(tmp_path, attn_implementation=CHOSEN)(**flat())
    assert choices == [("torch", False)] * 4


def test_packed_trainer_takes_the_choice(choices, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no"
    )
    data = [{"input_ids": ids} for ids in DOCUMENTS]
    PackedTrainer(tiny.model("llama", CHOSEN), arguments, train_dataset=data, capacity=64).train()
    assert choices == [("torch", False)] * 4


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "CausalLM"), ("stablelm", "CausalLM"), ("modernbert", "MaskedLM")]
)
def test_the_keyword_overrides_the_name_for_one_call(choices, name, kind, deterministic):
    model = tiny.model(name, implementation(deterministic=not deterministic), kind)
    model(**flat("position_ids"), deterministic=deterministic)
    model(**flat("position_ids"), deterministic=None)
    assert choices == [("auto", deterministic)] * 4 + [("auto", not deterministic)] * 4


def test_a_checkpointed_layer_is_recomputed_with_the_keyword(choices):
    model = tiny.model("llama").train()
    model.gradient_checkpointing_enable()
    model(**Collator()(DOCUMENTS), deterministic=False).loss.backward()
    assert choices == [("auto", False)] * 8


def test_is_causal_is_honoured():
    model, eager = pair()
    expected = tiny.alone(eager, DOCUMENTS, is_causal=False)
    assert (expected - tiny.alone(eager, DOCUMENTS)).abs().max() > 0.1
    assert_close(model(**flat("position_ids"), is_causal=False).logits[0], expected)


def test_modernberts_default_does_not_turn_determinism_off(choices):
    tiny.model("modernbert", kind="MaskedLM")(**flat())
    assert choices == [("auto", True)] * 4


def test_bad_choices_are_named():
    with pytest.raises(ValueError, match="backend must be one of"):
        implementation(backend="flash")
    with pytest.raises(TypeError, match="deterministic must be True or False"):
        implementation(deterministic="no")
    with pytest.raises(TypeError, match="deterministic must be True or False"):
        tiny.model("llama")(**flat(), deterministic="no")
    with pytest.raises(UnsupportedError, match="given 'backend'"):
        tiny.model("llama")(**flat(), backend="torch")
