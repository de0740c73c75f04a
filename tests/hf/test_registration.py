"""Importing packattn.hf leaves other models alone, and reaches a packattn model however it runs."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DynamicCache

from packattn import Layout
from packattn.hf import UnsupportedError
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.test_models import DOCUMENTS, LENGTHS, assert_close, flat, pair


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def assert_keeps_documents_apart(model, documents=DOCUMENTS):
    """`use_cache` is on, so transformers' own attention would mix them."""
    batch = Collator()(documents)
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits[0]
    assert_close(logits, tiny.alone(tiny.model("llama", "eager"), documents))


def run_python(script, *arguments):
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


@pytest.mark.parametrize("built_with", ["sdpa", "packattn"])
def test_an_sdpa_model_pickles_with_no_mention_of_packattn(built_with):
    model = tiny.model("llama", built_with)
    model(**flat("position_ids"))
    model.set_attn_implementation("sdpa")
    assert b"packattn" not in pickle.dumps(model)


def test_a_subclass_that_loads_its_own_state_pickles_with_no_mention_either():
    model, loaded = tiny.model("llama"), tiny.model("llama")
    vars(loaded).update(model.__getstate__())  # as such a class's `__setstate__` does
    loaded.set_attn_implementation("sdpa")
    assert b"packattn" not in pickle.dumps(loaded)


@pytest.mark.parametrize("attention", ["sdpa", "packattn"])
def test_no_model_keeps_a_hook(attention):
    model = tiny.model("llama", attention)
    model(**flat("position_ids"))
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_packattn_model(clone):
    model = tiny.model("llama")
    twin = clone(model)
    assert vars(twin).keys() == vars(model).keys()
    assert_keeps_documents_apart(twin)


@pytest.mark.slow
def test_a_pickle_imports_packattn_only_if_the_model_uses_it(tmp_path):
    for attention in ("sdpa", "packattn"):
        torch.save(tiny.model("llama", attention), tmp_path / attention)
    script = """
import sys, torch
torch.load(sys.argv[1], weights_only=False)(torch.tensor([[5, 6]]))
assert "packattn" not in sys.modules
model = torch.load(sys.argv[2], weights_only=False)
assert sys.modules["packattn"].verify(model).ok
"""
    run_python(script, tmp_path / "sdpa", tmp_path / "packattn")


@pytest.mark.parametrize("by_assignment", [False, True])
def test_switching_to_packattn_and_back(by_assignment):
    model = tiny.model("llama", "sdpa")

    def switch(name):
        if by_assignment:
            model.config._attn_implementation = name
        else:
            model.set_attn_implementation(name)

    stock = model(**flat("position_ids")).logits
    switch("packattn")
    assert_keeps_documents_apart(model)
    switch("sdpa")
    assert torch.equal(model(**flat("position_ids")).logits, stock)


@pytest.mark.slow
def test_a_model_built_before_the_import():
    run_python("""
import packattn, transformers
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))
assert not packattn.verify(model).ok
import packattn.hf
model.set_attn_implementation("packattn")
assert packattn.verify(model).ok
""")


def test_peft_which_calls_the_outer_models_forward_directly():
    model = get_peft_model(tiny.model("llama"), LoraConfig(task_type="CAUSAL_LM"))
    assert_keeps_documents_apart(model)
    logits = model(**flat(), layout=Layout.from_lengths(LENGTHS)).logits
    assert_close(logits, model(**flat("position_ids")).logits)


@pytest.mark.parametrize("prepend", [False, True])
def test_the_batch_is_read_after_the_models_own_pre_hooks(prepend):
    model, eager = pair()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, flat("position_ids")), with_kwargs=True, prepend=prepend
    )
    assert_close(model(**flat()).logits[0], tiny.alone(eager, DOCUMENTS))
    assert len(model._forward_pre_hooks) == 1


@pytest.mark.parametrize("tokens", [sum(LENGTHS), LENGTHS[0]])
def test_a_forward_hook_that_runs_the_backbone_has_its_own_documents(tokens):
    model, eager = pair()
    ids, found = flat()["input_ids"][:, :tokens], []
    model.register_forward_hook(lambda *_: found.append(model.model(ids)[0]))
    model(**flat("position_ids"))
    assert_close(found, [eager.model(ids)[0]])
    assert len(model._forward_hooks) == 1


def test_a_forward_hook_cannot_hide_a_cache_that_packed_documents_filled():
    model, cache = tiny.model("llama").model, DynamicCache()
    model.register_forward_hook(lambda module, args, output: output[0])
    model(**flat("position_ids"), past_key_values=cache)
    with pytest.raises(UnsupportedError, match="cannot continue from a cache"):
        model(torch.tensor([[5]]), past_key_values=cache)


class AddsPositions(nn.Module):
    def __call__(self, **batch):
        return nn.Module.__call__(self, **batch | flat("position_ids"))


@pytest.mark.parametrize("order", [1, -1])
def test_the_batch_is_read_after_any_mixins_call(order):
    model, eager = pair()
    model.__class__ = type("Mixed", (type(model), AddsPositions)[::order], {})
    assert_close(model(**flat()).logits[0], tiny.alone(eager, DOCUMENTS))


@pytest.mark.parametrize("hooked", [False, True])
def test_threads_that_share_a_model_each_have_their_own_documents(hooked):
    model, eager = pair()
    both_inside = threading.Barrier(2, timeout=60)

    def meet(*_):
        both_inside.wait()

    model.model.embed_tokens.register_forward_hook(meet)
    if hooked:
        model.register_forward_pre_hook(meet)
        model.register_forward_hook(meet)
    orders = [DOCUMENTS, DOCUMENTS[::-1]]
    with ThreadPoolExecutor(2) as threads:
        logits = list(threads.map(lambda order: model(**Collator()(order)).logits[0], orders))
    assert_close(logits, [tiny.alone(eager, order) for order in orders])


def test_an_interrupted_forward_leaves_no_boundaries_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, eager = pair()
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**flat("position_ids"))
    assert_close(model.model(**flat())[0], eager.model(**flat())[0])


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch)


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


def compile_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


WAYS_TO_COMPILE = {
    "the model": torch.compile,
    "in place": compile_in_place,
    "its forward": compile_forward,
    "a wrapper": lambda model, backend: torch.compile(Wrapper(model), backend=backend),
}


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_COMPILE)
def test_a_whole_model_compiles_once(way, hooked):
    model, graphs, counts = tiny.model("llama"), [], []
    if hooked:
        model.register_forward_pre_hook(lambda *_: None)
        model.register_forward_hook(lambda *_: None)
    compiled = WAYS_TO_COMPILE[way](model, backend=lambda graph, _: graphs.append(graph) or graph)
    for order in (DOCUMENTS, DOCUMENTS[::-1], DOCUMENTS):
        assert_keeps_documents_apart(compiled, order)
        counts.append(len(graphs))
    assert counts[0] == counts[-1]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_keeps_documents_apart(compiled)
    assert any("packattn" in graph.code for graph in graphs)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_switching_a_model_that_has_been_compiled():
    model = tiny.model("llama", "sdpa")
    compiled = torch.compile(Wrapper(model), backend="eager")
    compiled(**flat("position_ids"))
    model.set_attn_implementation("packattn")
    assert_keeps_documents_apart(compiled)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:packattn has not been checked")
@pytest.mark.parametrize("way", WAYS_TO_COMPILE)
@pytest.mark.parametrize(
    ("name", "reason"), [("deepseek_v32", "not plain"), ("openai-gpt", "never calls")]
)
def test_compiling_does_not_escape_a_refusal(way, name, reason):
    compiled = WAYS_TO_COMPILE[way](tiny.model(name), backend="eager")
    with pytest.raises(UnsupportedError, match=reason):
        compiled(**flat("position_ids"))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_an_sdpa_model_compiles_and_exports_as_one_graph():
    model, batch = tiny.model("llama", "sdpa"), flat() | {"use_cache": False}
    expected = model(**batch).logits
    for whole in (model, Wrapper(model)):
        assert_close(
            torch.compile(whole, backend="eager", fullgraph=True)(**batch).logits, expected
        )
    assert_close(torch.export.export(model, (), batch).module()(**batch).logits, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_sdpa_model_runs_a_hook_that_is_added_later():
    model, batch = tiny.model("llama", "sdpa"), flat() | {"use_cache": False}
    compiled = torch.compile(model, backend="eager")
    compiled(**batch)
    model.register_forward_hook(lambda *_: "hooked")
    assert compiled(**batch) == "hooked"
