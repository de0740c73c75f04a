"""The hand-over of boundaries, to stand-ins. tests/gpu/test_hybrids.py runs the real kernels."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from packattn import Layout
from packattn.hf.mixers import kernels, layers
from packattn.packing import Collator
from tests.hf import judge
from tests.hf.mixers import hybrids, stand_ins
from tests.hf.mixers.hybrids import DOCUMENTS, IDS, LENGTHS

pytestmark = pytest.mark.filterwarnings("ignore:packattn has not been checked")
CONV, SCAN, FUSED = "causal_conv1d_fn", *list(stand_ins.SIGNATURES)[-2:]
KERNELS = {
    "lfm2": {CONV},
    "qwen3_5_text": {CONV, "chunk_gated_delta_rule"},
    "kimi_linear": {CONV, "chunk_kda"},
    "nemotron_h": {CONV, SCAN, FUSED},
}
HYBRIDS = """
    bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid inkling2_loop_text inkling2_text
    inkling_text jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba mamba2 minimax nemotron_h
    olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next recurrent_gemma rwkv xlstm
    zamba zamba2 zaya
"""
ROWS = Collator(96, rows=2, max_documents=8)(DOCUMENTS)  # with padding, and empty documents


def run(model):
    batch = {key: x for key, x in ROWS.items() if key != "labels"}
    return hybrids.results(model, model(**batch).logits[ROWS["seq_idx"] >= 0])


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_gets_boundaries_in_one_call(name, monkeypatch):
    model, eager = hybrids.pair(name)
    expected = hybrids.alone(eager)
    calls = stand_ins.install(monkeypatch, model)
    hybrids.assert_same(run(model.train()), expected)
    mixers = len(layers.mixers_of(model).kinds)
    assert calls == {(kernel, True): mixers for kernel in KERNELS[name]}


@pytest.mark.parametrize(
    ("name", "leaky"),
    [("lfm2", CONV), ("qwen3_5_text", "chunk_gated_delta_rule"), ("nemotron_h", SCAN)],
)
def test_a_kernel_that_ignores_its_boundaries_would_show(name, leaky, monkeypatch):
    model, eager = hybrids.pair(name)
    expected = hybrids.alone(eager)
    stand_ins.install(monkeypatch, model, leaky=[leaky])
    with pytest.raises(judge.Mismatch, match=r"error \d\.\de(\+00|-01|-02) in the logits"):
        hybrids.assert_same(run(model), expected)


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        ("qwen3_5_text", [CONV]),
        ("qwen3_5_text", ["chunk_gated_delta_rule"]),
        ("mamba", stand_ins.SIGNATURES),  # its scan takes no boundaries
    ],
)
def test_with_one_kernel_short_none_gets_boundaries(name, installed, monkeypatch):
    model, eager = hybrids.pair(name)
    expected = hybrids.alone(eager)
    calls = stand_ins.install(monkeypatch, model, only=installed)
    hybrids.assert_same(run(model), expected)
    assert {given for _, given in calls} == {False}


def test_a_package_is_not_relied_on_where_transformers_would_not_call_it(monkeypatch):
    if not hasattr(stand_ins.hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):
        pytest.skip("this transformers calls a package on any device")
    model = hybrids.model("lfm2")
    stand_ins.install(monkeypatch, model, devices={"causal_conv1d": ("cuda",)})
    (kind,) = set(layers.mixers_of(model).kinds.values())
    assert kernels.boundary_keywords(kind, torch.device("cuda")) == {"seq_idx"}
    assert not kernels.boundary_keywords(kind, torch.device("cpu"))


def test_a_mixer_that_does_not_pass_its_keywords_on(monkeypatch):
    stand_ins.install(monkeypatch, hybrids.model("lfm2"))
    monkeypatch.setitem(globals(), CONV, transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn)

    class PassingShortConv:
        def forward(self, x, **kwargs):
            return causal_conv1d_fn(x, self.weight, **kwargs)  # noqa: F821

    class ForgetfulShortConv:
        def forward(self, x, **kwargs):
            return causal_conv1d_fn(x, self.weight)  # noqa: F821

    assert kernels.boundary_keywords(PassingShortConv, IDS.device) == {"seq_idx"}
    assert not kernels.boundary_keywords(ForgetfulShortConv, IDS.device)


def test_a_mixer_whose_forward_was_replaced_gets_no_boundaries(monkeypatch):
    model = hybrids.model("lfm2")
    calls = stand_ins.install(monkeypatch, model)
    for mixer in map(model.get_submodule, layers.mixers_of(model).kinds):
        mixer.forward = mixer.forward
    run(model)
    assert {given for _, given in calls} == {False}


def test_a_tree_is_handed_over_as_its_paths(monkeypatch):
    model, eager = hybrids.pair("qwen3_5_text")
    layout = Layout.from_groups([(LENGTHS[0], LENGTHS[1:3])])
    paths = [torch.cat([DOCUMENTS[0], response]) for response in DOCUMENTS[1:3]]
    expected = hybrids.alone(eager, paths)[0]
    calls = stand_ins.install(monkeypatch, model)
    logits = model(IDS[:, :22], layout=layout).logits[0]
    judge.compare(logits, torch.cat([expected[:20], expected[-2:]]), "the logits")
    assert {given for _, given in calls} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS.split())
def test_every_hybrid_type_with_the_packages_installed(name, monkeypatch):
    # causal-conv1d refuses LFM3's width of 7, with or without packattn.
    model, eager = hybrids.pair(name, **{"conv_L_cache": 4} if name == "lfm3" else {})
    expected = hybrids.alone(eager)
    stand_ins.install(monkeypatch, model)
    hybrids.assert_same(run(model.train()), expected)


@pytest.mark.slow
def test_the_stand_ins_have_the_published_signatures(tmp_path):
    pins = [f"{name}=={version}" for name, version in stand_ins.VERSIONS.items()]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation", *pins],
        env=os.environ | {f"{x}_SKIP_CUDA_BUILD": "TRUE" for x in ("MAMBA", "CAUSAL_CONV1D")},
        cwd=tmp_path,
        check=True,
    )
    for archive in list(tmp_path.iterdir()):
        shutil.unpack_archive(archive, tmp_path, "zip" if archive.suffix == ".whl" else "gztar")
    for name, (file, parameters) in stand_ins.SIGNATURES.items():
        (path,) = tmp_path.glob(f"**/{file}")
        (node,) = (x for x in ast.parse(path.read_text()).body if getattr(x, "name", "") == name)
        assert [argument.arg for argument in node.args.args] == parameters.split()
