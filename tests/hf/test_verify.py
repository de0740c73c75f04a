import copy

import pytest
import torch
import transformers
from torch import nn

import packattn
from packattn.cli import main
from packattn.packing import Collator
from tests.hf import tiny


def failed(report):
    assert report.ok == bool(report) == ("FAILED" not in str(report))
    return {finding.name: finding.module for finding in report.findings if not finding.ok}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdpa_leaks_with_a_cache_and_packattn_does_not(dtype):
    stock = tiny.model("llama", "sdpa").to(dtype)
    report = packattn.verify(stock)
    assert failed(report).keys() == {"neighbour", "alone"}
    assert report.module == "model.layers.0.self_attn"
    assert packattn.verify(stock, use_cache=False).ok
    assert packattn.verify(tiny.model("llama").to(dtype)).ok


@pytest.mark.parametrize(("name", "kind"), [("gpt_oss", "CausalLM"), ("bert", ""), ("roberta", "")])
@pytest.mark.parametrize("collate", [None, Collator(48, rows=2)])
def test_experts_and_encoders_raise_no_false_alarm(name, kind, collate):
    assert failed(packattn.verify(tiny.model(name, kind=kind), collate=collate)) == {}


def test_it_names_a_convolution_in_a_later_layer():
    model = tiny.model("lfm2", "sdpa", layer_types=["full_attention"] * 3 + ["conv"])
    assert packattn.verify(model, use_cache=False).module.startswith("model.layers.3.conv")


class Toy(nn.Module):
    def __init__(self, causal=True, restart=True):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.attention, self.restart = Attention(causal), restart

    def forward(self, input_ids, position_ids):
        used = position_ids if self.restart else torch.arange(input_ids.shape[1])[None]
        return self.attention(self.tokens(input_ids) + self.positions(used), position_ids)


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x, position_ids):
        heads, layout = x.view(-1, 2, 8), packattn.Layout.from_position_ids(position_ids)
        return packattn.attention(heads, heads, heads, layout, causal=self.causal).view(x.shape)


def test_a_plain_module_and_its_faults():
    assert failed(packattn.verify(Toy())) == {}
    assert failed(packattn.verify(Toy(causal=False))) == {"future": "attention"}
    assert failed(packattn.verify(Toy(causal=False), causal=False)) == {}
    assert failed(packattn.verify(Toy(restart=False))) == {"alone": "positions"}


def test_nan_is_a_failure():
    model = Toy()
    nn.init.constant_(model.tokens.weight, torch.nan)
    assert not packattn.verify(model).ok


def test_the_model_is_left_as_it_was_found():
    model = tiny.model("gpt2", "sdpa").train()
    model.transformer.h[1].eval()

    def state():
        modules = [
            (m.training, list(m._forward_hooks), list(m._forward_pre_hooks))
            for m in model.modules()
        ]
        return modules, model.config.to_dict(), torch.get_rng_state().tolist()

    model(torch.tensor([[5]]))
    before, weights = state(), copy.deepcopy(model.state_dict())
    assert not packattn.verify(model).ok
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="at least 2 documents"):
        packattn.verify(Toy(), lengths=[5])
    with pytest.raises(ValueError, match="embeds token ids"):
        packattn.verify(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="output for each token"):
        packattn.verify(tiny.model("llama", "sdpa", "SequenceClassification"))
    with pytest.raises(ValueError, match="each document whole"):
        packattn.verify(tiny.model("llama"), collate=Collator(20, overlong="truncate"))


def test_the_command(tmp_path, capsys):
    tiny.model("llama").save_pretrained(tmp_path / "llama")
    tiny.model("mamba", "eager").save_pretrained(tmp_path / "mamba")
    assert main(["verify", str(tmp_path / "llama"), "--boundaries", "offsets"]) == 0
    assert main(["verify", str(tmp_path / "llama"), "--attn-implementation", "sdpa"]) == 1
    assert "leak in, first in model.layers.0.self_attn" in capsys.readouterr().out
    assert main(["verify", str(tmp_path / "mamba")]) == 2
    assert "recurrent or convolution" in capsys.readouterr().err


@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_with_default_settings():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = [
        "The train to Lyon leaves at nine, and the next one is not until noon.",
        "def add(a, b):\n    return a + b",
        "Whisk two eggs with a pinch of salt, then pour them into a hot pan.",
        "What is the capital of Japan? The capital of Japan is Tokyo.",
    ]
    encoded = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in encoded])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    rows = [torch.tensor([ids]) for ids in encoded]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    alone = (total / sum(ids.numel() - 1 for ids in rows)).item()

    stock = model(**batch).loss.item()
    assert stock != pytest.approx(alone, abs=0.1)
    assert packattn.verify(model).module == "model.layers.0.self_attn"
    model.set_attn_implementation("packattn")
    ours = model(**batch).loss.item()
    print(f"alone {alone:.4f}, packed with sdpa {stock:.4f}, with packattn {ours:.4f}")
    assert ours == pytest.approx(alone, abs=1e-4)
    assert packattn.verify(model).ok
    assert packattn.verify(model.bfloat16()).ok
