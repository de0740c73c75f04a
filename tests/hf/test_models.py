"""The oracle is always each document run alone, with "eager"."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.gemma3 import modeling_gemma3 as gemma3

from packattn import Layout
from packattn.packing import Collator
from tests.hf import tiny
from tests.trees import Tree

CAUSAL = "llama qwen3 mistral gemma2 gemma3_text phi3 gpt2 gpt_neox gpt_oss deepseek_v3 stablelm"
MODELS = [(name, "CausalLM") for name in CAUSAL.split()]
MODELS += [(name, "MaskedLM") for name in ("bert", "modernbert", "roberta")]
OPTIONS = {"gemma2": {"attn_logit_softcapping": 0.05}}  # low enough to bite
DOCUMENTS = tiny.documents()
LENGTHS = [len(ids) for ids in DOCUMENTS]


def pair(name="llama", kind="CausalLM", **changes):
    changes |= OPTIONS.get(name, {})
    return [tiny.model(name, attention, kind, **changes) for attention in ("packattn", "eager")]


def gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    model.zero_grad()
    (logits * weights).sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * largest, name


def flat(*keys):
    batch = Collator()(DOCUMENTS)
    return {key: batch[key] for key in ("input_ids", *keys)}


@pytest.mark.parametrize(("name", "kind"), MODELS)
def test_packed_logits_and_gradients_are_those_of_each_document_alone(name, kind):
    model, eager = pair(name, kind)
    expected = tiny.alone(eager, DOCUMENTS)
    expected_gradients = gradients(eager, expected)
    for keys in (["position_ids"], ["cu_seq_lens_q", "cu_seq_lens_k"]):
        logits = model(**flat(*keys)).logits[0]
        assert_close(logits, expected)
        assert_same_gradients(gradients(model, logits), expected_gradients)


@pytest.mark.parametrize("use_cache", [None, True, False])
@pytest.mark.parametrize("ones", [False, True])
@pytest.mark.parametrize(
    "keys", [["position_ids"], ["cu_seq_lens_q"], ["seq_idx"], ["position_ids", "cu_seq_lens_q"]]
)
def test_neither_a_cache_nor_a_mask_of_ones_turns_packing_off(use_cache, ones, keys):
    model, eager = pair()
    batch = flat(*keys)
    mask = torch.ones_like(batch["input_ids"]) if ones else None
    logits = model(**batch, attention_mask=mask, use_cache=use_cache).logits[0]
    assert_close(logits, tiny.alone(eager, DOCUMENTS))


def test_other_ways_to_give_boundaries():
    model, eager = pair("gpt2")  # its positions are absolute
    expected = tiny.alone(eager, DOCUMENTS)
    ids = flat()["input_ids"]
    assert_close(model(ids, layout=Layout.from_lengths(LENGTHS)).logits[0], expected)
    embedded = model.get_input_embeddings()(ids)
    positions = flat("position_ids")["position_ids"]
    assert_close(model(inputs_embeds=embedded, position_ids=positions).logits[0], expected)
    twice = model(ids.expand(2, -1), position_ids=positions).logits
    assert_close(twice, expected.expand(2, -1, -1))

    rows = Collator(24, rows=3)(DOCUMENTS)
    real = rows["seq_idx"] >= 0
    assert_close(model(**rows).logits[real], expected)
    assert_close(
        model(rows["input_ids"], attention_mask=rows["seq_idx"] + 1).logits[real], expected
    )


@pytest.mark.parametrize(("name", "kind"), [MODELS[2], MODELS[6], *MODELS[-3:-1]])
@pytest.mark.parametrize("where", ["left", "right", "inside"])
def test_padding_is_skipped(name, kind, where):
    model, eager = pair(name, kind)
    real = torch.zeros(4, 24, dtype=torch.bool)
    for row, length in zip(real, LENGTHS, strict=True):
        before = {"left": 0, "right": length, "inside": length // 2}[where]
        row[:before] = row[24 - (length - before) :] = True
    embedded = model.get_input_embeddings()(torch.cat(DOCUMENTS)).detach()
    padded = torch.full((4, 24, 32), torch.nan).index_put((real,), embedded)
    positions = (real.cumsum(1) - 1) * real
    logits = model(inputs_embeds=padded, attention_mask=real, position_ids=positions).logits
    assert_close(logits[real], tiny.alone(eager, DOCUMENTS))


def test_shared_prefixes():
    model, eager = pair()
    prefix, _, first, second = DOCUMENTS
    layout = Layout.from_groups([(7, [19, 12])])
    logits = model(torch.cat([prefix, first, second])[None], layout=layout).logits[0]
    whole = [tiny.alone(eager, [torch.cat([prefix, response])]) for response in (first, second)]
    expected = torch.cat([whole[0], whole[1][7:]])
    assert_close(logits, expected)
    assert_same_gradients(gradients(model, logits), gradients(eager, expected))


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_a_tree_under_a_window_that_binds(name):
    model, eager = pair(name)
    tree = Tree([7, 9, 2, 6, 0, 11], [-1, 0, 1, 1, 0, 4])
    assert model.config.sliding_window < 16
    ids = torch.cat(DOCUMENTS)[: tree.tokens]
    logits = model(ids[None], layout=tree.layout()).logits[0]
    paths = [tree.tokens_of(path) for path in tree.paths()]
    ours, expected = logits[torch.cat(paths)], tiny.alone(eager, [ids[path] for path in paths])
    assert_close(ours, expected)
    assert_same_gradients(gradients(model, ours), gradients(eager, expected))


def test_gemma3_sees_an_image_as_under_its_own_masks():
    """The image is longer than the window, which bounds only the keys on the left."""
    model, eager = pair("gemma3_text")
    lengths, is_image = [5, 2 * model.config.sliding_window, 6], [False, True, False]
    embeds = torch.randn(1, sum(lengths), model.config.hidden_size)
    blocks = torch.tensor([-1, 0, -1]).repeat_interleave(torch.tensor(lengths))[None]
    masks = gemma3.create_masks_for_vision_model(eager.config, embeds, None, None, None, blocks)
    assert set(model.config.layer_types) == set(masks)
    expected = eager(inputs_embeds=embeds, attention_mask=masks).logits
    layout = Layout.from_tree(lengths, [-1, 0, 1], bidirectional=is_image)
    assert_close(model(inputs_embeds=embeds, layout=layout).logits, expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static", None])
def test_generate_gives_the_tokens_of_eager(name, cache):
    ids = torch.stack([F.pad(ids, (19 - len(ids), 0)) for ids in DOCUMENTS])
    options = {"cache_implementation": cache} if cache else {"use_cache": False}
    options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        m.generate(ids, attention_mask=(ids != 0).long(), **options) for m in pair(name)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)


def test_positions_that_continue_a_cache_are_one_document():
    model, eager = pair()
    ids = DOCUMENTS[2][None, :8]
    cache = transformers.DynamicCache()
    model(ids[:, :5], past_key_values=cache)
    logits = model(ids[:, 5:], position_ids=torch.tensor([[5, 6, 7]]), past_key_values=cache).logits
    assert_close(logits, eager(ids).logits[:, 5:])


@pytest.mark.parametrize("name", ["llama", "gpt2"])  # the mask goes by keyword, and by position
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_forward_with_its_own_boundaries(name, reentrant):
    dropouts = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0} if name == "gpt2" else {}
    model, eager = pair(name, **dropouts)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    orders = [DOCUMENTS, DOCUMENTS[::-1]]
    logits = torch.cat([model(**Collator()(order)).logits[0] for order in orders])
    expected = torch.cat([tiny.alone(eager, order) for order in orders])
    assert_same_gradients(gradients(model, logits), gradients(eager, expected))


def test_dropout_is_applied_in_training():
    model = tiny.model("llama", attention_dropout=0.5).train()
    assert not torch.equal(*(model(**flat("position_ids")).logits for _ in range(2)))


def test_autocast_with_float32_weights():
    model, eager = pair()
    with torch.autocast("cpu", torch.bfloat16):
        logits, theirs = model(**flat("position_ids")).logits[0], tiny.alone(eager, DOCUMENTS)
    exact = tiny.alone(eager, DOCUMENTS)
    assert (logits - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "keys", [["position_ids"], pytest.param(["cu_seq_lens_q", "seq_idx"], marks=pytest.mark.slow)]
)
def test_no_layer_reads_a_tensor_on_the_host(keys):
    """Data-dependent code cannot be traced whole, and new boundaries must not trace again."""
    model, eager = pair("gemma2")
    graphs = []
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for order in (DOCUMENTS, DOCUMENTS[::-1]):
        batch = Collator()(order)
        arguments = {key: batch[key] for key in ("input_ids", *keys)}
        assert_close(model(**arguments, use_cache=False).logits[0], tiny.alone(eager, order))
        counts.append(len(graphs))
    torch.compiler.reset()
    assert counts[0] == counts[1] > 0
    assert not any("item" in graph.code for graph in graphs)
