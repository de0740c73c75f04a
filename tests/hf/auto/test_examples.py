"""The examples and the benchmarks run, on tiny models."""

import json
import re

import pytest
import torch

from bench.auto_pack import __main__ as benchmark
from bench.auto_pack import curves
from packattn.hf.auto import positions
from tests.hf import tiny
from tests.hf.trainers import in_a_scratch_folder  # noqa: F401


@pytest.mark.parametrize("name", ["dpo", "grpo", "embeddings"])
def test_an_example(name, capsys, monkeypatch):
    example = pytest.importorskip(f"examples.{name}")
    model = tiny.model("bert", "sdpa", "") if name == "embeddings" else tiny.model("llama", "sdpa")
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    monkeypatch.setattr("examples.text.python_docstrings", lambda: [b"w1 w2 w3", b"w4"])
    example.main(["model"])
    output = capsys.readouterr().out
    given, real, computed = map(int, re.findall(r"(?:given|real|computed)=(\d+)", output))
    if name == "embeddings":
        assert computed == real < given
        assert float(output.split()[-1]) < 1e-5
    else:
        assert computed < real


def test_the_benchmark_compares_the_results_and_counts_the_tokens(tmp_path, monkeypatch):
    command = ["--weights", "tiny", "--device", "cpu", "--seconds", "0.01"]
    assert benchmark.main([*command, "--json", "found.json"]) == 0
    cases = json.loads((tmp_path / "found.json").read_text())["cases"]
    saved = {x["case"]: x["tokens"]["computed"] < x["tokens"]["given"] for x in cases}
    assert saved == {"dpo": True, "grpo": True, "nothing-to-drop": False, "bert-base": True}

    monkeypatch.setattr(positions, "from_zero_if_relative", lambda _, padded, real: padded * 0)
    assert benchmark.main([*command, "dpo"]) == 1


def test_packed_bert_follows_the_padded_curve(monkeypatch):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    monkeypatch.setattr(curves, "SHAPE", curves.SHAPE | small)
    monkeypatch.setattr(curves.bert, "words_of_docstrings", lambda n: torch.randint(5, n, (2000,)))
    runs = {name: curves.train(x, 3, torch.device("cpu")) for name, x in curves.TASKS.items()}
    pretraining, spans = runs.values()
    torch.testing.assert_close(*pretraining.losses.values(), rtol=1e-5, atol=0)
    assert spans.losses["packed"][0] < spans.losses["padded"][0]  # whose softmax has padding
    assert min(pretraining.packing_factor, spans.packing_factor) > 1.5
