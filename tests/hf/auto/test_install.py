"""What `auto_pack` leaves alone: generation, checkpoints, copies, and the model after `remove`."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers

import packattn.hf
from packattn.hf import UnsupportedError, auto_pack
from packattn.hf.auto.state import AutoPackStats
from tests.hf import tiny
from tests.hf.auto.batches import (
    ROWS,
    assert_close,
    assert_same_step,
    labels,
    padded,
    tokens_reaching_a_layer,
    twins,
    unique_tokens,
)

UNIQUE, GIVEN = unique_tokens(ROWS), padded()["input_ids"].numel()


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate_is_unchanged_to_the_bit(options):
    stock, model, handle = twins("mistral")
    options = options | {"max_new_tokens": 4, "return_dict_in_generate": True}
    found = []
    for each in (model, stock):
        torch.manual_seed(0)
        output = each.generate(**padded(side="left"), **options, output_logits=True)
        found.append((output.sequences, output.logits))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert handle.stats == AutoPackStats()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.filterwarnings("ignore:auto_pack leaves")
def test_generate_without_a_cache(side):
    options = padded(side=side) | {"max_new_tokens": 3, "use_cache": False}
    assert_close(*(model.generate(**options) for model in twins()[:2]))


@torch.no_grad()
def test_decoding_by_hand_needs_use_cache():
    stock, model, _ = twins()
    batch = padded(side="left")
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)

    def decode(each, **options):
        name, cache = list(each(**batch, **options).items())[1]
        return each(batch["input_ids"][:, -1:], mask, **{name: cache}).logits

    assert_close(decode(model, use_cache=True), decode(stock))
    with pytest.raises(UnsupportedError, match="fill it with use_cache=True"):
        decode(model)


def test_a_checkpoint_has_the_same_bytes(tmp_path):
    for name, model in zip("ab", twins(), strict=False):
        model(**padded())
        model.save_pretrained(tmp_path / name)
    files = [{x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in "ab"]
    assert files[0] == files[1]


def test_the_signature_is_kept():
    stock, model, _ = twins("bert", "")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize(
    ("model_type", "kind"), [("llama", "CausalLM"), ("opt", "CausalLM"), ("bert", "MaskedLM")]
)
def test_remove_leaves_no_trace(model_type, kind):
    stock, model, handle = twins(model_type, kind)
    auto_pack(model).remove()  # this one replaces the first
    handle.remove()
    handle.remove()
    assert b"packattn" not in pickle.dumps(model)
    assert torch.equal(model(**padded()).logits, stock(**padded()).logits)


def test_an_old_handle_does_not_remove_a_newer_one():
    _, model, first = twins()
    second = auto_pack(model)
    first.remove()
    model(**padded())
    assert (first.stats.computed, second.stats.computed) == (0, UNIQUE)


def test_models_that_share_a_config_get_its_attention_back():
    config = tiny.config("llama", attn_implementation="eager")
    both = torch.nn.ModuleList(transformers.LlamaModel(config) for _ in range(2))
    auto_pack(both).remove()
    assert config._attn_implementation == "eager"


def test_a_models_own_choice_of_backend_is_kept():
    name = packattn.hf.implementation(backend="reference")
    handle = auto_pack(model := tiny.model("llama", name))
    assert model.config._attn_implementation == name
    handle.remove()
    assert model.config._attn_implementation == name


@pytest.mark.parametrize("before", [True, False])
def test_another_librarys_wrapper_of_forward_survives(before):
    model, calls = tiny.model("llama", "sdpa", ""), []

    def wrap():
        inner = model.forward
        model.forward = functools.wraps(inner)(lambda *a, **k: calls.append(1) or inner(*a, **k))

    handle = (wrap(), auto_pack(model))[1] if before else (auto_pack(model), wrap())[0]
    counts = tokens_reaching_a_layer(model)
    model(**padded())
    handle.remove()
    model(**padded())
    auto_pack(model)
    model(**padded())
    assert (counts, len(calls)) == ([UNIQUE, GIVEN, UNIQUE], 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_packs_with_its_own_weights(duplicate):
    stock, model, handle = twins()
    model(**padded())
    twin = duplicate(model)
    handle.remove()
    model.model.norm.weight.data.zero_()
    counts = tokens_reaching_a_layer(twin)
    assert_same_step(stock, twin, **padded(), labels=labels(padded()))
    assert counts == [UNIQUE]


def test_a_replica_for_data_parallel_runs_itself():
    _, model, handle = twins(kind="")
    replica = model._replicate_for_data_parallel()
    replica.norm = torch.nn.Threshold(torch.inf, 0)
    assert not replica.forward(**padded()).last_hidden_state[padded()["attention_mask"] != 0].any()
    assert handle.stats.computed == UNIQUE


def test_a_backbone_is_packed_under_a_head_that_was_not_given():
    stock = tiny.model("llama", "sdpa")
    stats = auto_pack((model := copy.deepcopy(stock)).model).stats
    assert_same_step(stock, model, **padded(), labels=labels(padded()))
    assert stats.computed == UNIQUE


def test_packing_outlives_a_wrapper_that_is_taken_off():
    hooks = pytest.importorskip("accelerate.hooks")
    model = hooks.add_hook_to_module(tiny.model("llama", "sdpa", ""), hooks.ModelHook())
    auto_pack(model)
    counts = tokens_reaching_a_layer(model)
    model(**padded())
    hooks.remove_hook_from_module(model)
    model(**padded())
    assert counts == [UNIQUE, UNIQUE]


def test_a_change_of_attention_stops_the_packing_with_a_warning():
    stock, model, _ = twins()
    model.set_attn_implementation("sdpa")
    with pytest.warns(UserWarning, match="auto_pack has stopped"):
        assert torch.equal(model(**padded()).logits, stock(**padded()).logits)
