"""Every option travels in `Call`, by name, and code that has not declared one refuses it."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import packattn
from packattn import Layout, api, ops
from packattn.arguments import build_call
from packattn.backends import BACKENDS
from packattn.backends.call import DIFFERENTIABLE, OPTIONS, Call, SupportedOptions
from packattn.backends.protocol import Gradients

X = torch.zeros(4, 2, 8)
PER_HEAD = torch.ones(2)

# For each keyword of `attention`: a value other than its default, and the fields that it sets.
KEYWORDS = {
    "cu_seqlens_k": (Layout.from_segment_ids([0, 1, 1, 1]), {"cu_seqlens_k", "seqused_k"}),
    "causal": (False, {"window_right"}),
    "scale": (2.0, {"scale"}),
    "window": ((1, 0), {"window_left"}),
    "softcap": (5.0, {"softcap"}),
    "alibi_slopes": (PER_HEAD, {"alibi_slopes"}),
    "sinks": (PER_HEAD, {"sinks"}),
    "dropout_p": (0.5, {"dropout_p", "dropout_seed"}),
    "deterministic": (False, {"deterministic"}),
    "backend": ("torch", {"backend"}),
}


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def test_the_signatures_agree():
    keywords, of_reference = map(keywords_of, (packattn.attention, packattn.reference_attention))
    assert keywords == of_reference | {"deterministic": True, "backend": "auto"}
    assert keywords == keywords_of(build_call) | {"return_lse": False}
    assert {*api.AttentionKeywords.__annotations__, "return_lse"} == set(keywords)
    assert {*api.ReferenceKeywords.__annotations__, "return_lse"} == set(of_reference)


@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        (function, keyword)
        for function in (packattn.attention, packattn.reference_attention)
        for keyword in keywords_of(function)
        if keyword != "return_lse"
    ],
)
def test_each_keyword_sets_its_fields_and_no_other(monkeypatch, function, keyword):
    calls = []
    for module, name in (ops, "attend"), (api, "dense"):
        monkeypatch.setattr(module, name, lambda call: calls.append(call) or (X, X))
    value, fields = KEYWORDS[keyword]
    function(X, X, X, [0, 1, 4])
    function(X, X, X, [0, 1, 4], **{keyword: value})
    plain, changed = (call._asdict() for call in calls)
    assert {name for name in plain if repr(plain[name]) != repr(changed[name])} == fields


def test_every_option_can_be_set():
    by_keyword = set().union(*(fields for _, fields in KEYWORDS.values()))
    assert set(OPTIONS) - by_keyword == {"seqused_q", "tree"}  # which a `Layout` sets


def test_gradients_come_back_in_the_order_of_the_differentiable_fields():
    assert Gradients._fields == DIFFERENTIABLE
    arguments = tuple(inspect.signature(ops._AttentionFunction.forward).parameters)
    assert arguments == ("ctx", *DIFFERENTIABLE, "call", "backend")


def test_a_misspelt_declaration_is_an_error():
    with pytest.raises(ValueError, match="Call has no option named soft_cap"):
        SupportedOptions("scale", "soft_cap")


def test_an_option_is_refused_only_when_it_is_on():
    call = Call(X, X, X, torch.tensor([0, 4]))
    assert SupportedOptions().why_refused(call) is None
    assert SupportedOptions().why_refused(call._replace(softcap=1.0)) == "it does not take softcap"
    assert SupportedOptions("softcap").why_refused(call._replace(softcap=1.0)) is None


TRY_THE_NEW_FIELDS = """
import json, torch
from packattn import Layout, api, ops
from packattn.arguments import build_call
from packattn.backends import BACKENDS, gpu
from packattn.backends.torch import fused

def error_of(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        return str(error)

def through_the_op(call):
    return torch.ops.packattn.flash_attn_forward(*call)

x = torch.ones(4, 1, 64, dtype=torch.bfloat16, requires_grad=True)
plain, in_a_tree = (build_call(x, x, x, at) for at in ([0, 4], Layout.from_groups([(4, [])])))
for attend in ops.attend, through_the_op:  # with the new options off, all is as before
    assert torch.equal(torch.autograd.grad(attend(plain)[0].sum(), x)[0].sum(), x.sum())
assert fused.takes(plain)

for backend in BACKENDS.values():
    backend.why_unusable = lambda device: None
errors = {}
for name, value in ("temperature", 0.5), ("bias", torch.ones(1)):
    call = plain._replace(**{name: value})
    assert not fused.takes(call)
    found = errors[name] = {}
    found["tree"] = error_of(api._dispatch, in_a_tree._replace(**{name: value}))
    for backend in api.BACKEND_NAMES:
        found[backend] = error_of(api._dispatch, call._replace(backend=backend))
    for backend in BACKENDS:
        found[f"{backend} op"] = error_of(through_the_op, call._replace(backend=backend))
    describe, gpu.driver.describe = gpu.driver.describe, lambda _: gpu.Gpu("test", "sm_80", 1, 0)
    found["auto on a GPU"] = error_of(ops.attend, call)
    gpu.driver.describe = describe
print(json.dumps(errors))
"""


def test_every_backend_refuses_a_field_that_is_added(tmp_path):
    """In a copy of the package whose only change is two more fields in `Call`."""
    shutil.copytree(Path(packattn.__file__).parent, tmp_path / "packattn")
    record = tmp_path / "packattn/backends/call.py"
    fields = "    temperature: float = 1.0\n    bias: Tensor | None = None\n"
    record.write_text(record.read_text().replace("    # New options", f"{fields}    # New options"))
    done = subprocess.run(
        [sys.executable, "-c", TRY_THE_NEW_FIELDS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    for name in "temperature", "bias":
        for route, error in errors[name].items():
            assert f"does not take {name}" in str(error), route
        for backend in *BACKENDS, "reference":
            assert f"backend={backend!r}" in errors[name][backend]
