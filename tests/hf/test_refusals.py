import pytest
import torch
import transformers
from transformers import masking_utils

from packattn import Layout
from packattn.hf import UnsupportedError, quirks
from packattn.packing import Collator
from tests.hf import tiny

BATCH = Collator()(tiny.documents())
IDS, POSITIONS, OFFSETS = BATCH["input_ids"], BATCH["position_ids"], BATCH["cu_seq_lens_q"]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("openai-gpt", {}, "never calls"),
        ("xglm", {}, "works on the attention mask itself"),
        ("bloom", {}, "takes no position_ids"),
        ("deepseek_v32", {}, "not plain attention|'indices'"),
        ("llama4_text", {"attention_chunk_size": 16}, "in chunks"),
        ("llama4_text", {"floor_scale": 16}, "place in the row"),
    ],
)
@pytest.mark.filterwarnings("ignore:packattn has not been checked")
def test_models(name, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        tiny.model(name, **changes)(IDS, position_ids=POSITIONS)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"position_bias": torch.zeros(1)}, "'position_bias'"),
        ({"window_size": 3}, "'window_size'"),
        ({"sliding_window": 3}, "missing from the model's own mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.ones(1, 1, 39, 39, dtype=torch.bool)}, "prepared attention_mask"),
        ({"attention_mask": torch.ones(1, 38)}, r"must be \[1, 39\]"),
        ({"attention_mask": -torch.ones(1, 39)}, "must not be negative"),
        ({"position_ids": POSITIONS.expand(3, 1, -1)}, "several axes"),
        ({"cu_seq_lens_q": OFFSETS[:-1]}, "must end at the batch's 1 x 39"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS.flip(0)}, "must equal"),
        ({"layout": [0, 39]}, "must be a packattn.Layout"),
        ({"layout": Layout.from_lengths([40])}, "must not pass"),
        ({"layout": Layout.from_lengths([39]), "attention_mask": POSITIONS > 0}, "all ones"),
        ({"layout": Layout.from_groups([(9, [10, 20])]), "labels": IDS}, "target_indices"),
    ],
)
def test_calls(arguments, reason):
    model = tiny.model("llama")
    before = model(IDS).logits
    with pytest.raises((ValueError, TypeError), match=reason):
        model(IDS, **arguments)
    assert torch.equal(model(IDS).logits, before)


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
def test_a_mask_overlay(overlay, monkeypatch):
    def value(b, h, q, k):
        return k % 2 == 0

    monkeypatch.setattr(
        transformers.models.llama.modeling_llama,
        "create_causal_mask",
        lambda **request: masking_utils.create_causal_mask(**request, **{overlay: value}),
    )
    with pytest.raises(UnsupportedError, match="lays a mask"):
        tiny.model("llama")(IDS)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [(None, "does not hand its mask"), (torch.zeros(1, 1, 39, 39), "mask of its own")],
)
def test_a_model_that_goes_around_the_mask_function(mask, reason, monkeypatch):
    llama = transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama, "create_causal_mask", lambda **_: mask)
    with pytest.raises(UnsupportedError, match=reason):
        tiny.model("llama")(IDS, position_ids=POSITIONS)


def test_caches_and_packs():
    model, cache = tiny.model("llama"), transformers.DynamicCache()
    model(IDS, position_ids=POSITIONS, past_key_values=cache)
    with pytest.raises(UnsupportedError, match="cannot continue from a cache"):
        model(IDS[:, :1], past_key_values=cache)

    cache = transformers.DynamicCache()
    model(IDS, past_key_values=cache)
    for full in (cache, transformers.StaticCache(model.config, max_cache_len=64)):
        segments = {"attention_mask": BATCH["seq_idx"] + 1}
        for boundaries in ({"position_ids": POSITIONS}, {"cu_seq_lens_q": OFFSETS}, segments):
            with pytest.raises(UnsupportedError, match="cannot continue from a cache"):
                model(IDS, past_key_values=full, **boundaries)
    with pytest.raises(UnsupportedError, match="fill a static one"):
        model.generate(IDS, position_ids=POSITIONS, cache_implementation="static", max_new_tokens=1)


def test_calling_forward_directly():
    with pytest.raises(UnsupportedError, match="arguments were not seen"):
        tiny.model("llama").model.forward(IDS, position_ids=POSITIONS)


def test_a_head_for_whole_rows():
    model = tiny.model("llama", kind="SequenceClassification")
    assert model(IDS).logits.shape == (1, 2)
    with pytest.raises(UnsupportedError, match=r"packattn\.packing\.pool"):
        model(IDS, position_ids=POSITIONS)


def test_cross_attention():
    with pytest.raises(UnsupportedError, match="cross-attention"):
        tiny.model("bart", kind="Seq2SeqLM")(IDS)


@pytest.mark.parametrize("built_with", ["sdpa", "packattn"])
def test_a_layout_is_not_ignored_by_other_attention(built_with):
    model = tiny.model("llama", built_with)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="would ignore it"):
        model(IDS, layout=Layout.from_lengths([9, 30]))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deepseek_v32", "not plain"),
        ("bloom", "takes no position_ids"),
        ("openai-gpt", "never calls"),
    ],
)
@pytest.mark.filterwarnings("ignore:packattn has not been checked")
def test_assigning_to_the_config_does_not_escape_a_refusal(name, reason):
    model = tiny.model(name, "eager")
    model.config._attn_implementation = "packattn"
    with pytest.raises(UnsupportedError, match=reason):
        model(IDS, position_ids=POSITIONS)


def test_a_call_that_skips_the_pre_hooks(monkeypatch):
    model = tiny.model("llama").model
    model.register_forward_pre_hook(lambda *_: None)
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda self, *a, **k: self.forward(*a, **k))
    with pytest.raises(UnsupportedError, match="batch was not read"):
        model(IDS, position_ids=POSITIONS)


def test_a_model_outside_the_sweep_is_named(monkeypatch):
    monkeypatch.setattr(quirks, "_checked_model_types", frozenset)
    with pytest.warns(UserWarning, match="not been checked with models of type 'llama'"):
        tiny.model("llama")(IDS, position_ids=POSITIONS)
