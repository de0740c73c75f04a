"""What packing would change is left padded or refused, and the reason is given once."""

import copy
import warnings

import pytest
import torch
import transformers

from packattn.hf import UnsupportedError, auto_pack
from tests.hf import tiny
from tests.hf.auto.batches import (
    ROWS,
    assert_close,
    assert_same_step,
    gradients,
    labels,
    padded,
    twins,
    unique_tokens,
)

LONG_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
CLASSES = {"labels": torch.tensor([0, 1, 1, 0])}


def with_labels(side="right", **more):
    return padded(side=side) | {"labels": labels(padded(side=side))} | more


def with_a_spare_column(batch):
    fill = {"labels": -100}
    return {k: torch.nn.functional.pad(x, (0, 1), value=fill.get(k, 0)) for k, x in batch.items()}


def prepared_mask():
    length = padded()["input_ids"].shape[1]
    return torch.ones(len(ROWS), 1, length, length, dtype=torch.bool).tril(2)


CASES = {
    "labels count predictions": ({}, with_labels(labels=padded()["input_ids"])),
    "first label": (
        {},
        with_labels("left", labels=padded(side="left", pad=-100)["input_ids"]),
    ),
    "prepared attention_mask": ({}, with_labels(attention_mask=prepared_mask())),
    "window counts the padding": ({"model_type": "mistral"}, with_labels("inside")),
    "RoPE frequencies": (
        {"rope_parameters": LONG_ROPE, "max_position_embeddings": 8},
        with_a_spare_column(with_labels()),
    ),
    "first column": (
        {"model_type": "bert", "kind": "SequenceClassification"},
        padded(side="left") | CLASSES,
    ),
    "pad_token_id": ({"kind": "SequenceClassification"}, padded(pad=3) | CLASSES),
    "positions jump": (
        {},
        {"input_ids": torch.tensor([ROWS[1]] * 2), "labels": torch.tensor([ROWS[1]] * 2)}
        | {"position_ids": torch.tensor([[0, 1, 2, 20, 21, 22]])},
    ),
    "token_dropout": (
        {"model_type": "esm", "kind": "MaskedLM", "token_dropout": True}
        | {"mask_token_id": ROWS[1][2]},
        with_labels(),
    ),
    "place in the row": (
        {"model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 20},
        with_labels(),
    ),
}


def assert_left_padded(stock, model, handle, reason, **batch):
    with pytest.warns(UserWarning, match=f"batch padded: .*{reason}"):
        assert_same_step(stock, model, **batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "auto_pack")
        model(**batch)
    assert handle.stats.computed == handle.stats.given
    assert list(handle.stats.left_padded.values()) == [2]


@pytest.mark.parametrize("reason", CASES)
def test_left_padded(reason):
    settings, batch = CASES[reason]
    assert_left_padded(*twins(**settings), reason, **batch)


def test_rope_that_goes_by_the_last_position_is_packed_if_that_is_real():
    stock, model, handle = twins(rope_parameters=LONG_ROPE, max_position_embeddings=8)
    assert_same_step(stock, model, **with_labels("left"))
    assert handle.stats.computed == handle.stats.real


def test_images_are_left_padded():
    config = tiny.whole_config("llava")
    config.image_token_index, config.vision_config.patch_size = 3, config.vision_config.image_size
    stock = tiny.build(config, "sdpa", "ImageTextToText")
    handle = auto_pack(model := copy.deepcopy(stock))
    assert model.config.vision_config._attn_implementation == "sdpa"
    batch, size = padded([[3, *row] for row in ROWS]), config.vision_config.image_size
    images = torch.randn(len(ROWS), 3, size, size)
    batch |= {"labels": labels(batch), "pixel_values": images}
    assert_left_padded(stock, model, handle, "pixel_values", **batch)


def test_a_loss_that_reads_padding_is_found_by_its_gradient():
    stock, model, handle = twins("bert", "")

    def mean_of_all(each):
        return gradients(each, each(**padded()).last_hidden_state[..., 0].mean())

    with pytest.warns(UserWarning, match="outputs at padding.* that step differed"):
        mean_of_all(model)
    assert_close(mean_of_all(model), mean_of_all(stock))
    assert handle.stats.left_padded == {"its loss reads the outputs at padding": 1}


def test_a_trained_head_that_reads_a_frozen_backbones_padding_is_found():
    _, model, _ = twins("bert", "")
    hidden = model.train().requires_grad_(False)(**padded()).last_hidden_state
    with pytest.warns(UserWarning, match="outputs at padding"):
        torch.nn.Linear(32, 1)(hidden.mean(1)).sum().backward()


def test_a_loss_that_compares_two_models_padding_is_found():
    student, teacher = (twins(kind="", num_hidden_layers=layers)[1] for layers in (1, 2))
    with torch.no_grad():
        target = teacher(**padded()).last_hidden_state
    with pytest.warns(UserWarning, match="outputs at padding"):
        torch.nn.functional.mse_loss(student(**padded()).last_hidden_state, target).backward()


def test_a_span_head_is_seen_around_a_backbone_that_was_given_alone():
    stock = tiny.model("bert", "sdpa", "QuestionAnswering")
    auto_pack((model := copy.deepcopy(stock)).bert)
    batch = padded() | dict.fromkeys(["start_positions", "end_positions"], CLASSES["labels"])
    with pytest.warns(UserWarning, match="span loss"):
        assert_close(model(**batch).loss, stock(**batch).loss)


def test_a_subclass_that_overrides_a_backbones_forward_is_left_padded():
    class MeanModel(transformers.BertModel):
        def forward(self, input_ids, attention_mask, position_ids=None, **kwargs):
            output = super().forward(input_ids, attention_mask, position_ids=position_ids, **kwargs)
            output.pooler_output = (output[0] * attention_mask[..., None]).mean(1)
            return output

    stock = tiny.build_class(MeanModel, tiny.config("bert"), "sdpa")
    auto_pack(model := copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="overrides a backbone's forward"):
        assert_close(model(**padded()).pooler_output, stock(**padded()).pooler_output)


def test_an_overflow_is_not_taken_for_a_loss_that_reads_padding():
    _, model, handle = twins("bert", "")
    for _ in range(2):
        hidden = model(**padded()).last_hidden_state
        ((hidden[..., 0] * padded()["attention_mask"]).sum() * torch.inf).backward()
    assert not handle.stats.left_padded


def adapted(make_config, before):
    """Twins with an adapter, which is added before or after `auto_pack`."""
    peft = pytest.importorskip("peft")
    stock = tiny.model("llama", "sdpa", num_hidden_layers=2)
    models = [stock, copy.deepcopy(stock)]
    handle = None if before else auto_pack(models[1])
    for number, model in enumerate(models):
        torch.manual_seed(0)
        models[number] = peft.get_peft_model(model, make_config(peft)).eval()
    return *models, handle or auto_pack(models[1])


def lora(peft, **options):
    options = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False} | options
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}], ids=str
)
def test_lora_is_packed(before, options):
    stock, model, handle = adapted(lambda peft: lora(peft, **options), before)
    assert_same_step(stock, model, **with_labels())
    assert handle.stats.computed == unique_tokens(ROWS)


def test_prompt_tuning_is_packed_without_sharing():
    stock, model, handle = adapted(
        lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), True
    )
    assert_close(*(gradients(x, x(**with_labels("left")).loss) for x in (model, stock)))
    assert handle.stats.computed == sum(len(row) + 3 for row in ROWS)


@pytest.mark.parametrize(
    ("make_config", "reason", "keywords"),
    [
        (lora, "adapter_names", {"adapter_names": ["default", "__base__"] * 2}),
        (lambda peft: lora(peft, alora_invocation_tokens=ROWS[0][2:4]), "aLoRA", {}),
        (
            lambda peft: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
            "KV cache",
            {},
        ),
        (lambda peft: peft.LilyConfig(target_modules=["q_proj"], init_weights=False), "Lily", {}),
        (lambda peft: lora(peft, velora_config=peft.VeloraConfig(num_groups=2)), "VeLoRA", {}),
    ],
)
def test_adapters_that_go_by_the_row(make_config, reason, keywords):
    assert_left_padded(*adapted(make_config, False), reason, **with_labels(**keywords))


@pytest.mark.parametrize(
    ("model_type", "kind", "reason"),
    [
        ("bart", "Seq2SeqLM", "cross-attention"),
        ("deepseek_v32", "CausalLM", "not plain attention"),
        ("mpnet", "", "attention interface"),
        ("bloom", "CausalLM", "no position_ids"),
    ],
)
def test_a_model_that_can_never_be_packed_is_refused_untouched(model_type, kind, reason):
    both = torch.nn.ModuleList(
        [tiny.model("llama", "eager"), tiny.model(model_type, "eager", kind)]
    )
    before = [set(vars(module)) for module in both.modules()]
    with pytest.raises(UnsupportedError, match=reason):
        auto_pack(both)
    assert [set(vars(module)) for module in both.modules()] == before
    assert [model.config._attn_implementation for model in both] == ["eager"] * 2


def test_a_pooler_that_cannot_run_again_is_refused():
    _, model, _ = twins("clip_text_model", "")
    with pytest.raises(UnsupportedError, match="pooler_output"):
        model(**padded())


def test_an_unchecked_model_gives_a_warning(monkeypatch):
    monkeypatch.setattr("packattn.hf.quirks._checked_model_types", frozenset)
    with pytest.warns(UserWarning, match="not been checked with models of type 'llama'"):
        twins()[1](**padded())


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        ("a name", {}, TypeError, "a model or a trainer, got str"),
        (torch.nn.Linear(1, 1), {}, UnsupportedError, "no transformers model"),
        (None, {"share_prefixes": "yes"}, ValueError, "share_prefixes must be"),
        (None, {"share_prefixes": 1}, ValueError, "share_prefixes must be"),
        (None, {"mask_span_padding": 1}, TypeError, "mask_span_padding must be"),
        (None, {"mask_span_padding": True}, ValueError, "question-answering head"),
    ],
)
def test_bad_arguments(given, options, error, message):
    with pytest.raises(error, match=message):
        auto_pack(given or tiny.model("llama", "sdpa"), **options)
