"""Hybrid models, packed, against each document alone under "eager"."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import packattn
from packattn import Layout
from packattn.hf import UnsupportedError, auto_pack
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import batches, call
from packattn.packing import Collator
from tests.hf import judge, tiny
from tests.hf.auto import batches as padded_batches
from tests.hf.mixers import hybrids
from tests.hf.mixers.hybrids import DOCUMENTS, IDS, LENGTHS, PADDED, assert_same, results

# One of each kind of mixer.
KINDS = ["qwen3_5_text", "lfm2", "nemotron_h", "mamba", "inkling_text"]
MORE = ["kimi_linear", "jamba", "minimax", "recurrent_gemma", "rwkv", "xlstm", "zaya", "falcon_h1"]
every_kind = pytest.mark.parametrize(
    "name", [*KINDS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
)
FLAT = Collator()(DOCUMENTS)
POSITIONS = {"position_ids": FLAT["position_ids"]}
BOUNDARIES = {
    "position_ids": POSITIONS,
    "cu_seq_lens_q": {"cu_seq_lens_q": FLAT["cu_seq_lens_q"]},
    "seq_idx": {"seq_idx": FLAT["seq_idx"]},
    "layout": {"layout": Layout.from_lengths(LENGTHS)},
    "segment ids": {"attention_mask": FLAT["seq_idx"] + 1},
    "all of Collator's": {key: x for key, x in FLAT.items() if key not in ("input_ids", "labels")},
}


def packed(model, **boundaries):
    return results(model, model(input_ids=IDS, **boundaries or POSITIONS).logits[0])


@every_kind
def test_logits_and_gradients_with_and_without_checkpointing(name):
    model, eager = hybrids.pair(name)
    expected = hybrids.alone(eager)
    assert_same(packed(model), expected)
    for reentrant in False, True:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same(packed(model), expected)


@every_kind
def test_a_planted_leak_shows(name, monkeypatch):
    model, eager = hybrids.pair(name)
    monkeypatch.setattr(BatchDocuments, "paths", lambda _: [torch.arange(sum(LENGTHS)).numpy()])
    with pytest.raises(judge.Mismatch, match=r"error \d\.\de(\+00|-01|-02) in the logits"):
        assert_same(packed(model), hybrids.alone(eager))


def test_each_way_to_give_boundaries():
    model, eager = hybrids.pair("qwen3_5_text")
    expected = tiny.alone(eager, DOCUMENTS)
    for way, boundaries in BOUNDARIES.items():
        judge.compare(model(IDS, **boundaries).logits[0], expected, way)
    rows = Collator(80, rows=3, max_documents=4)(DOCUMENTS)
    judge.compare(model(**rows).logits[rows["seq_idx"] >= 0], expected, "rows")
    one = {"input_ids": DOCUMENTS[0][None], "seq_idx": torch.zeros(1, 19, dtype=torch.int32)}
    judge.compare(model(**one).logits[0], expected[:19], "one document")


def test_padding_inside_a_packed_document():
    model, eager = hybrids.pair("lfm2")
    mask = torch.tensor([[1, 1, 0, 1, 0, 2, 2, 0, 0, 2]])
    ids = DOCUMENTS[0][None, :10]
    expected = tiny.alone(eager, [ids[mask == 1], ids[mask == 2]])
    judge.compare(model(ids, attention_mask=mask).logits[mask > 0], expected, "the logits")


def test_a_batch_of_padding_gives_every_parameter_a_gradient_of_zero():
    model = hybrids.model("nemotron_h")
    model(**Collator()([])).loss.backward()
    gradients = [x.grad for name, x in model.named_parameters() if "layers.0.mixer" in name]
    assert gradients
    assert not any(gradient.any() for gradient in gradients)


def test_a_nan_stays_in_its_document():
    model = hybrids.model("qwen3_5_text")
    embeddings = model.get_input_embeddings()(IDS).detach()
    clean = model(inputs_embeds=embeddings, **POSITIONS).logits[0]
    embeddings[0, 20:22] = torch.nan
    others = FLAT["seq_idx"][0] != 2
    assert torch.equal(
        model(inputs_embeds=embeddings, **POSITIONS).logits[0, others], clean[others]
    )


def test_two_forwards_before_their_backwards_keep_their_own_boundaries():
    model, eager = hybrids.pair("lfm2")
    model.train().gradient_checkpointing_enable()
    logits = model(IDS, **POSITIONS).logits[0]
    model(IDS, layout=Layout.from_lengths([50, 57]))
    assert_same(results(model, logits), hybrids.alone(eager))


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba"])
@pytest.mark.parametrize("way", ["position_ids", "layout"])
def test_under_peft_which_goes_around_the_heads_call(name, way):
    settings = {"target_modules": ["in_proj_qkv", "x_proj"], "init_lora_weights": False}
    model, eager = (peft.get_peft_model(x, peft.LoraConfig(**settings)) for x in hybrids.pair(name))
    eager.load_state_dict(model.state_dict())
    assert_same(packed(model, **BOUNDARIES[way]), hybrids.alone(eager))


@every_kind
def test_a_batch_that_is_not_packed_and_generation_are_as_without_packattn(name):
    model, eager = hybrids.pair(name)
    packed(model)  # from now on its mixers' calls are intercepted
    right = {"input_ids": PADDED[:3, :19], "attention_mask": (PADDED[:3, :19] != 0).long()}
    left = {key: x.flip(1) for key, x in right.items()}
    for batch in right, left:
        real = batch["attention_mask"] != 0
        # RecurrentGemma reads attention's outputs at padding, which no two backends agree on.
        if batch is right or name != "recurrent_gemma":
            assert_same(
                *(results(x, x(**batch, use_cache=False).logits[real]) for x in (model, eager))
            )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for batch in [{"input_ids": DOCUMENTS[0][None]}] + [left] * (name in KINDS):
        actual, expected = (x.generate(**batch, **options).logits for x in (model, eager))
        judge.compare(torch.stack(actual), torch.stack(expected), "generation")


def test_a_copy_a_pickle_and_another_attention():
    model, eager = hybrids.pair("lfm2")
    expected = packed(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(packed(twin), expected)
    model.set_attn_implementation("eager")
    assert torch.equal(model(IDS, **POSITIONS).logits, eager(IDS, **POSITIONS).logits)


def test_a_forward_that_another_library_has_bound_is_still_kept_apart():
    model, eager = hybrids.pair("lfm2")
    mixer = model.model.layers[0].conv
    mixer.forward = mixer.forward  # as accelerate's hooks keep it
    assert_same(packed(model), hybrids.alone(eager))


@pytest.mark.slow
def test_compiled():
    torch.compiler.reset()
    model, eager = hybrids.pair("lfm2")
    logits = torch.compile(model, backend="aot_eager")(IDS, **POSITIONS).logits[0]
    assert_same(results(model, logits), hybrids.alone(eager))


def test_verify_agrees():
    report = packattn.verify(hybrids.model("qwen3_5_text"))
    assert report, str(report)


def test_a_packed_batch_has_no_cache():
    model = hybrids.model("lfm2")
    with pytest.raises(UnsupportedError, match="one recurrent state for a row"):
        model(IDS, **POSITIONS, past_key_values=transformers.DynamicCache(config=model.config))
    with pytest.warns(UserWarning, match="returns no cache"):
        output = model(IDS, **POSITIONS, use_cache=True)
    assert list(output) == ["logits"]


def test_a_mixer_that_escapes_is_refused(monkeypatch):
    monkeypatch.setattr(call, "_run", lambda mixer, args, kwargs: mixer.forward(*args, **kwargs))
    with pytest.raises(UnsupportedError, match="run around packattn"):
        packed(hybrids.model("lfm2"))


def test_a_mixer_of_custom_code_is_refused():
    class BiMambaMixer(nn.Module):
        def forward(self, hidden_states, **_):
            return hidden_states.flip(1)

    model = hybrids.model("lfm2")
    model.model.layers[0].conv = BiMambaMixer()
    with pytest.raises(UnsupportedError, match=r"layers\.0\.conv \(BiMambaMixer\) carries"):
        packed(model)


def test_one_mixer_with_a_forward_of_its_own_or_compiled_by_itself_is_refused():
    model = hybrids.model("rwkv")
    mixer = model.rwkv.blocks[1].feed_forward
    kind = type(mixer)
    mixer.__class__ = type("Logged", (kind,), {"forward": lambda *a, **k: kind.forward(*a, **k)})
    with pytest.raises(UnsupportedError, match=r"blocks\.1\.feed_forward \(Logged\) carries"):
        packed(model)
    model = hybrids.model("lfm2")
    model.model.layers[2].conv.compile(backend="eager")
    with pytest.raises(UnsupportedError, match=r"layers\.2\.conv is compiled by itself"):
        packed(model)


@pytest.mark.parametrize("name", ["mamba", "inkling_text"])
def test_a_bidirectional_segment_that_no_layer_could_honour(name):
    layout = Layout.from_tree([7, 100], [-1, 0], bidirectional=[True, False])
    with pytest.raises(UnsupportedError, match="cannot be bidirectional"):
        packed(hybrids.model(name), layout=layout)


def test_batches_are_few_and_have_little_padding():
    lengths = torch.randint(1, 200, (64,), generator=torch.Generator().manual_seed(0))
    tokens, documents = int(lengths.sum()), BatchDocuments(Layout.from_lengths(lengths), True)
    plan = batches.by_length(documents.paths(), (1, tokens), lengths.device)
    assert len(plan.shapes) <= 16
    assert len(plan.sources) <= 1.15 * tokens
    x = torch.randn(1, tokens, 3)
    assert torch.equal(plan.scatter(plan.gather(x)), x)


def auto_packed(name, **changes):
    stock = hybrids.model(name, "sdpa" if name != "mamba" else "eager", **changes)
    model = copy.deepcopy(stock)
    return stock, model, auto_pack(model).stats


def assert_same_step(stock, model, side):
    batch = padded_batches.padded(side=side)
    real = batch["attention_mask"] != 0
    assert_same(*(results(x, x(**batch).logits[real]) for x in (model, stock)))


@pytest.mark.parametrize("name", KINDS[:4])
@pytest.mark.parametrize("side", ["right", "left"])
def test_auto_pack_drops_padding_and_shares_prefixes(name, side):
    stock, model, stats = auto_packed(name)
    assert_same_step(stock, model, side)
    assert stats.computed <= stats.real < stats.given
    if side == "right":
        assert stats.computed == padded_batches.unique_tokens(padded_batches.ROWS)


@pytest.mark.parametrize(
    ("name", "changes", "side", "reason"),
    [
        ("qwen3_5_text", {}, "inside", "step through the padding"),
        ("lfm2", {"conv_bias": True}, "left", "out of the padding on the left"),
        ("recurrent_gemma", {}, "left", "out of the padding on the left"),
    ],
)
def test_auto_pack_leaves_padding_that_changes_a_state(name, changes, side, reason):
    stock, model, stats = auto_packed(name, **changes)
    with pytest.warns(UserWarning, match=reason):
        assert_same_step(stock, model, side)
    assert stats.computed == stats.given
