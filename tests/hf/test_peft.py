"""Each of PEFT's methods gives a document what it gives it alone, or is refused by name."""

import copy
import dataclasses

import peft
import pytest
import torch

from packattn import Layout
from packattn.hf import UnsupportedError, adapters
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.test_models import assert_close, assert_same_gradients, gradients

DOCUMENTS = tiny.documents((7, 1, 9))
BATCH = Collator()(DOCUMENTS)
IDS = BATCH["input_ids"]
BOUNDARIES = {
    "position_ids": BATCH["position_ids"],
    "cu_seq_lens_q": BATCH["cu_seq_lens_q"],
    "seq_idx": BATCH["seq_idx"],
    "attention_mask": BATCH["seq_idx"] + 1,
    "layout": Layout.from_lengths([7, 1, 9]),
}

PROMPTS = [
    "PROMPT_TUNING",
    "MULTITASK_PROMPT_TUNING",
    "P_TUNING",
    "PREFIX_TUNING",
    "CPT",
    "CARTRIDGE",
]
OTHERS = [kind.value for kind in peft.PeftType if kind.value not in (*PROMPTS, "LILY")]
QUICK = "LORA", "IA3", "ADAPTION_PROMPT", "POLY", "XLORA", "SHADOW"
SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [5, 6, 7]},
    "LN_TUNING": {"target_modules": None},
    "MISS": {"r": 8},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"token_indices": DOCUMENTS[0][:2].tolist(), "target_modules": None},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 64},
}


def adapt(method, attention="packattn", **settings):
    """With weights that are not zero, and the same whatever the attention."""
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    defaults = {"target_modules": ["q_proj", "up_proj"], "num_virtual_tokens": 3}
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {k: x for k, x in defaults.items() if k in fields} | settings
    config = config_class(task_type="CAUSAL_LM", **settings | SETTINGS.get(method, {}))
    base = tiny.model("llama", attention, num_hidden_layers=2, use_cache=method != "XLORA")
    model = peft.get_peft_model(base, copy.deepcopy(config))
    with torch.no_grad():
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def assert_as_alone(method, boundaries, **settings):
    model, eager = (adapt(method, attention, **settings) for attention in ("packattn", "eager"))
    tasks = {"task_ids": torch.tensor([0])} if method == "POLY" else {}
    logits = model(input_ids=IDS, **{key: BOUNDARIES[key] for key in boundaries}, **tasks).logits[0]
    expected = tiny.alone(eager, DOCUMENTS, **tasks)
    assert_close(logits, expected)
    assert_same_gradients(gradients(model, logits), gradients(eager, expected))


@pytest.mark.filterwarnings("error:packattn")
@pytest.mark.parametrize(
    "method", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in OTHERS]
)
def test_a_method_that_goes_by_the_token(method, tmp_path):
    settings = {}
    if method == "ADAMSS":
        pytest.importorskip("sklearn")
    if method == "XLORA":
        folders = {str(index): str(tmp_path / str(index)) for index in range(2)}
        for rank, folder in enumerate(folders.values(), start=2):
            adapt("LORA", r=rank).save_pretrained(folder)
        settings = {"hidden_size": 32, "adapters": folders}
    assert_as_alone(method, ["position_ids" if method == "SHADOW" else "layout"], **settings)


def test_every_method_has_been_classified():
    assert set(OTHERS) - adapters._PER_TOKEN == {"SHADOW"}


def test_an_unknown_method_is_named(monkeypatch):
    monkeypatch.setattr(adapters, "_PER_TOKEN", frozenset())
    with pytest.warns(UserWarning, match="not been checked with PEFT's IA3"):
        adapt("IA3")(**BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"layer_replication": [(0, 2), (1, 2)]}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_variants_of_lora(settings):
    assert_as_alone("LORA", ["cu_seq_lens_q"], **settings)


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("method", PROMPTS)
def test_prompt_learning_is_refused_on_packs_and_runs_on_padded_rows(method):
    model, eager = adapt(method), adapt(method, "eager")
    extra = {"task_ids": torch.tensor([0])} if "MULTITASK" in method else {}
    for name, value in BOUNDARIES.items():
        with pytest.raises(UnsupportedError, match=f"PEFT's {method} puts its virtual tokens"):
            model(input_ids=IDS, labels=IDS, **{name: value}, **extra)

    row = {"input_ids": IDS, "labels": IDS, "position_ids": torch.arange(17)[None], **extra}
    row["attention_mask"] = (row["position_ids"] < 12).long()
    assert_close(model(**row).logits[:, :-5], eager(**row).logits[:, :-5])


@pytest.mark.filterwarnings("ignore:Position ids")
def test_prompt_learning_entered_by_forward():
    model = adapt("PROMPT_TUNING")
    with pytest.warns(UserWarning, match="PROMPT_TUNING .* drops position_ids"):
        model.forward(IDS, position_ids=BOUNDARIES["position_ids"])
    with pytest.raises(UnsupportedError, match="PROMPT_TUNING"):
        model.forward(IDS, layout=BOUNDARIES["layout"])


def test_a_disabled_prompt_does_not_stop_packing():
    model = adapt("PROMPT_TUNING")
    with model.disable_adapter():
        logits = model(input_ids=IDS, position_ids=BOUNDARIES["position_ids"]).logits[0]
    assert_close(logits, tiny.alone(tiny.model("llama", "eager", num_hidden_layers=2), DOCUMENTS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Position ids")
def test_compiling_does_not_hide_prompt_learning():
    compiled = torch.compile(adapt("PROMPT_TUNING"), backend="eager")
    with pytest.raises(UnsupportedError, match="PROMPT_TUNING"):
        compiled(input_ids=IDS, position_ids=BOUNDARIES["position_ids"])
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("method", "settings", "arguments", "reason"),
    [
        ("LILY", {}, BATCH, "LILY mixes"),
        ("LORA", {"alora_invocation_tokens": IDS[0, 2:4].tolist()}, BATCH, "aLoRA starts"),
        ("SHADOW", {}, {"input_ids": IDS, "layout": BOUNDARIES["layout"]}, "SHADOW shows"),
        ("SHADOW", {}, BATCH | {"labels": IDS}, "SHADOW has a loss"),
    ],
)
def test_a_method_that_goes_by_the_row(method, settings, arguments, reason):
    with pytest.raises(UnsupportedError, match=reason):
        adapt(method, **settings)(**arguments)


def test_velora_is_named():
    with pytest.warns(UserWarning, match="VeLoRA projects"):
        adapt("LORA", velora_config={"num_groups": 4}).train()(**BATCH)


def test_lora_does_not_hide_a_head_for_whole_rows():
    base = tiny.model("llama", kind="SequenceClassification")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(UnsupportedError, match="a row holds several documents"):
        model(input_ids=IDS, position_ids=BOUNDARIES["position_ids"])
