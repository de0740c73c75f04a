import copy
import json

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import packattn
from packattn.cli import COMMANDS, main
from packattn.packing import Collator
from tests.hf import tiny


def failed(report):
    assert report.ok == bool(report) == ("FAILED" not in str(report))
    assert " raised " not in str(report)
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


def longrope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    return tiny.model(
        "phi3", num_hidden_layers=1, rope_parameters=rope, original_max_position_embeddings=32
    )


@pytest.mark.filterwarnings("ignore:.*RoPE frequencies")
def test_longrope_past_its_original_context():
    model = longrope()
    report = packattn.verify(model)
    assert failed(report) == {}
    assert "none past" in str(report)
    assert "original_max_position_embeddings=32" in str(report)

    rope = model.model.rotary_emb
    frequencies, attributes = rope.inv_freq, set(vars(rope))
    report = packattn.verify(model, examples=tiny.documents((10, 40)))
    assert failed(report) == {"alone": "model.rotary_emb"}
    assert "LongRoPE" in str(report)
    assert rope.inv_freq is frequencies
    assert set(vars(rope)) == attributes
    assert model.config._attn_implementation == "packattn"


def test_padding_in_a_balancing_loss():
    options = {"examples": tiny.documents((9, 7)), "collate": Collator(64, rows=1)}
    options |= {"use_cache": False, "output_router_logits": True}
    report = packattn.verify(
        tiny.model("mixtral", "sdpa", num_hidden_layers=1, sliding_window=None), **options
    )
    assert failed(report).keys() == {"padding", "loss"}
    assert "48 tokens of padding get a gradient from loss and aux_loss" in str(report)
    report = packattn.verify(tiny.model("mixtral", num_hidden_layers=1), **options)
    assert failed(report) == {}
    assert report.findings[-1].name == "loss_gradient"


def test_labels_that_a_collator_gets_wrong():
    model = tiny.model("llama", "sdpa", num_hidden_layers=1)
    flatten = transformers.DataCollatorWithFlattening()
    examples = [{"input_ids": [5, 6, 7, n], "completion_mask": [0, 0, 1, 1]} for n in (8, 9)]
    report = packattn.verify(model, examples=examples, collate=flatten, use_cache=False)
    assert failed(report).keys() == {"columns"}
    assert "ignores completion_mask" in str(report)

    def unmasked(examples):
        return (batch := flatten(examples)) | {"labels": batch["input_ids"]}

    assert "targets" in failed(packattn.verify(model, collate=unmasked, use_cache=False))

    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    padded = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert "targets" not in failed(packattn.verify(model, collate=padded))  # one document a row


def test_a_fault_of_the_attention_itself(monkeypatch):
    def without_the_scale(module, *args, scaling, **kwargs):
        return attend(module, *args, scaling=1.0, **kwargs)

    registry = transformers.AttentionInterface._global_mapping
    attend = registry["packattn"]
    monkeypatch.setitem(registry, "packattn", without_the_scale)
    report = packattn.verify(tiny.model("llama", num_hidden_layers=1))
    assert failed(report) == {"alone": "model.layers.0.self_attn"}


def qwen2_vl(attention):
    config = tiny.whole_config("qwen2_vl")
    config.image_token_id, config.vision_start_token_id = 3, 4
    return tiny.build_class(transformers.Qwen2VLForConditionalGeneration, config, attention)


def with_images(model):
    vision = model.config.vision_config
    size = 3 * vision.temporal_patch_size * vision.patch_size**2
    pixels = torch.randn(2, 16, size, generator=torch.Generator().manual_seed(0))
    rows = [[9, 4, 3, 3, 3, 3, 10, 11], [4, 3, 3, 3, 3, 12, 13, 14, 15]]
    return [
        {"input_ids": ids, "pixel_values": image, "image_grid_thw": [[1, 4, 4]]}
        | {"mm_token_type_ids": [int(token == 3) for token in ids]}
        for ids, image in zip(rows, pixels, strict=True)
    ]


def test_images_that_are_dropped_or_misplaced():
    model = qwen2_vl("packattn")
    examples = with_images(model)
    assert "random tokens, with no images" in str(packattn.verify(model))
    assert packattn.verify(model, examples=examples)
    assert packattn.verify(model, examples=examples, collate=Collator())

    flatten = transformers.DataCollatorWithFlattening()
    report = packattn.verify(model, examples=examples, collate=flatten)
    assert failed(report).keys() == {"alone", "columns"}
    assert "image_grid_thw, mm_token_type_ids, pixel_values" in str(report)


@pytest.mark.parametrize("on_the_grid", [pytest.param(True, marks=pytest.mark.slow), False])
def test_image_positions_are_held_to_the_models_own(on_the_grid):
    model = qwen2_vl("packattn")
    examples = with_images(model)
    for example in examples:
        names = ("input_ids", "mm_token_type_ids")
        alone = {name: torch.tensor([example[name]]) for name in names}
        grid = model.model.get_rope_index(**alone, image_grid_thw=torch.tensor([[1, 4, 4]]))[0][
            :, 0
        ]
        text = torch.arange(grid.shape[1])[None]
        example["position_ids"] = torch.cat([text, grid if on_the_grid else text.expand(3, -1)])
    report = packattn.verify(model, examples=examples)
    assert list(failed(report)) == ([] if on_the_grid else ["alone"])
    assert on_the_grid or "other positions" in str(report)
    assert model.model.rope_deltas is None


def test_a_head_that_pools_each_document():
    class Pooling(nn.Module):
        def __init__(self, reduce):
            super().__init__()
            self.toy, self.reduce = Toy(), reduce

        def forward(self, input_ids, position_ids):
            lengths = packattn.Layout.from_position_ids(position_ids).lengths.tolist()
            return self.reduce(self.toy(input_ids, position_ids)[0], lengths)

    def by_document(x, lengths):
        return torch.stack([part.mean(0) for part in x.split(lengths)])

    assert failed(packattn.verify(Pooling(by_document))) == {}
    leaky = Pooling(lambda x, lengths: by_document(x, lengths).cumsum(0))
    assert "neighbour" in failed(packattn.verify(leaky))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant):
    import peft

    model = tiny.model("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    report = packattn.verify(model, collate=Collator(64, rows=1))
    assert failed(report) == {}
    assert report.findings[-1].name == "loss_gradient"
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_a_distributed_model_still_trains_afterwards():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(tiny.model("llama"))
        fsdp = fully_shard(tiny.model("llama"), mesh=init_device_mesh("cpu", (1,)))
        for model, last in (ddp, "loss_gradient"), (fsdp, "training"):
            report = packattn.verify(model)
            assert failed(report) == {}
            assert report.findings[-1].name == last
            model(ids := torch.tensor([[5, 6, 7]]), labels=ids).loss.backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
        assert "of a sharded model" in str(report)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("error", [IndexError, RuntimeError, AssertionError, MemoryError])
def test_no_error_looks_like_a_verdict(command, error, monkeypatch, capsys):
    def run(arguments):
        raise error("no such thing")

    monkeypatch.setattr(f"packattn.cli.{command}.run", run)
    required = {"verify": ["model"], "pack": ["data", "--capacity", "8"]}
    assert main([command, *required.get(command, [])]) == 2
    assert f"error: {error.__name__}: no such thing" in capsys.readouterr().err


def test_the_command_on_a_model_that_raises(tmp_path, capsys):
    tiny.model("gpt2", n_positions=8).save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--device", "cpu"]) == 2
    assert "IndexError" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*RoPE frequencies")
@pytest.mark.parametrize(
    ("rows", "status", "words"),
    [
        ('input_ids,id\n"[5, 6, 7]",a\n8 9,b\n', 0, "does not take: id"),
        ([{"input_ids": [*range(5, 5 + n)]} for n in (10, 40)], 1, "LongRoPE"),
        ([{"prompt": "w1 w2 ", "completion": f"w{n}"} for n in (3, 4)], 0, "over 4 tokens"),
        ([{"text": "w1 w2", "images": ["cat.png"]}], 2, "line 1: a tokenizer would drop images"),
        ([{"question": "w1"}], 2, "line 1: expected input_ids"),
    ],
)
def test_the_command_on_a_file(rows, status, words, tmp_path, capsys):
    longrope().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    data = tmp_path / "data"
    data.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    assert main(["verify", str(tmp_path), "--examples", str(data), "--capacity", "48"]) == status
    assert words in "".join(capsys.readouterr())


def test_the_command(tmp_path, capsys):
    tiny.model("llama").save_pretrained(tmp_path / "llama")
    tiny.model("deepseek_v32", "eager").save_pretrained(tmp_path / "sparse")
    assert main(["verify", str(tmp_path / "llama"), "--boundaries", "offsets"]) == 0
    assert main(["verify", str(tmp_path / "llama"), "--attn-implementation", "sdpa"]) == 1
    assert "leak in, first in model.layers.0.self_attn" in capsys.readouterr().out
    assert main(["verify", str(tmp_path / "sparse")]) == 2
    assert "not plain attention" in capsys.readouterr().err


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
