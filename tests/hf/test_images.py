"""Image-text models, packed, against each example alone under "eager"."""

import functools

import peft
import pytest
import torch

import packattn
from packattn import Layout
from packattn.hf import UnsupportedError, grids, spans
from packattn.hf.trainer_data import ExampleReader
from packattn.packing import Collator
from tests.hf import judge, pictures, tiny

TYPES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "gemma3", "paligemma"]


@functools.cache
def examples(name):
    return pictures.examples(pictures.pair(name)[1])


def padded(model, rows):
    return ExampleReader(model, ["labels"], frozenset(), True).collate_padded(rows)


@pytest.mark.parametrize("name", [*TYPES, "qwen3_5", "hunyuan_vl"])
def test_logits_loss_and_gradients_with_and_without_checkpointing(name):
    (model, eager), rows = pictures.pair(name), examples(name)
    pictures.check(model, eager, rows, Collator()(rows))
    model.train().gradient_checkpointing_enable()
    pictures.check(model, eager, rows, Collator(64, rows=3, max_documents=4)(rows))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "paligemma"])
def test_a_padded_batch_and_generation_are_as_without_packattn(name):
    (model, eager), rows = pictures.pair(name), examples(name)
    pictures.check(model, eager, rows, padded(model, rows))
    prompt = padded(model, rows[:1])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    del prompt["labels"]
    actual, expected = (x.generate(**prompt, **options).logits for x in (model, eager))
    judge.compare(torch.stack(actual), torch.stack(expected), "generation")


@pytest.mark.parametrize(
    ("name", "module", "function", "planted"),
    [
        ("qwen2_vl", grids, "as_if_alone", lambda *_: None),  # one count replaces the grid
        ("gemma3", spans, "as_trees", lambda documents, *_: documents),  # images are causal
        ("paligemma", spans, "as_trees", lambda documents, *_: documents),
    ],
)
def test_a_planted_fault_shows(name, module, function, planted, monkeypatch):
    monkeypatch.setattr(module, function, planted)
    with pytest.raises(judge.Mismatch, match="in the logits"):
        pictures.check(*pictures.pair(name), examples(name), Collator()(examples(name)))


def test_a_planted_leak_shows():
    batch = Collator()(examples("llava"))
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = batch["cu_seq_lens_q"][[0, -1]]
    with pytest.raises(judge.Mismatch, match="in the logits"):
        pictures.check(*pictures.pair("llava"), examples("llava"), batch)


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize("way", ["position_ids", "seq_idx", "layout"])
def test_each_way_to_give_boundaries_also_under_peft(name, way):
    rows, settings = examples(name), {"target_modules": ["q_proj"], "init_lora_weights": False}
    model, eager = (
        peft.get_peft_model(x, peft.LoraConfig(**settings)) for x in pictures.pair(name)
    )
    eager.load_state_dict(model.state_dict())
    batch = Collator()(rows) | {"layout": Layout.from_lengths(len(x["input_ids"]) for x in rows)}
    others = {"position_ids", "seq_idx", "layout", "cu_seq_lens_q", "cu_seq_lens_k"} - {way}
    pictures.check(model, eager, rows, {key: batch[key] for key in batch.keys() - others})


@pytest.mark.parametrize("more", [(), ("seq_idx",)])
def test_a_flattened_batch_of_one_example(more):
    rows = examples("qwen2_vl")[2:3]
    batch = Collator()(rows)
    kept = {key: batch[key] for key in (*rows[0], "position_ids", *more)}
    pictures.check(*pictures.pair("qwen2_vl"), rows, kept)


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
def test_two_examples_whose_images_touch(name):
    """Their tokens are one run of the same type, which the model would take for one image."""
    model, eager = pictures.pair(name)
    first, last = examples(name)[0], examples(name)[-1]
    rows = [{key: x[:-4] if x.ndim == 1 else x for key, x in first.items()}, last]
    assert rows[0]["input_ids"][-1] == rows[1]["input_ids"][0] == pictures.IMAGE
    pictures.check(model, eager, rows, Collator()(rows))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_beside_an_image(name):
    (model, eager), rows = pictures.pair(name), examples(name)[:2]
    video, frame = model.config.video_token_id, [6, *[model.config.video_token_id] * 4]
    # Qwen3-VL puts a timestamp before each frame.
    ids = torch.tensor([*frame, *frame, 7] if name == "qwen3_vl" else [*frame, *frame[1:], 7])
    clip = {
        "input_ids": ids,
        "labels": ids.masked_fill(ids == video, -100),
        "mm_token_type_ids": (ids == video) * 2,
        "pixel_values_videos": torch.randn(32, rows[0]["pixel_values"].shape[1]),
        "video_grid_thw": torch.tensor([[2, 4, 4]]),
    }
    clip |= {"second_per_grid_ts": torch.tensor([3.0])} if name == "qwen2_5_vl" else {}
    pictures.check(model, eager, [clip, *rows], Collator()([clip, *rows]))


def test_positions_of_the_users_own_are_kept_or_refused():
    (model, eager), rows = pictures.pair("qwen2_vl"), examples("qwen2_vl")[::2]
    batch = Collator()(rows)
    with pytest.raises(UnsupportedError, match="its positions have several axes"):
        model(**batch | {"position_ids": batch["position_ids"] * 2})
    with pytest.raises(UnsupportedError, match="needs mm_token_type_ids"):
        model(**batch | {"mm_token_type_ids": None})
    own = [model.model.get_rope_index(**padded(model, [row]))[0] for row in rows]
    pictures.check(model, eager, rows, batch | {"position_ids": torch.cat(own, dim=-1)})


def test_a_span_that_no_tree_holds_runs_padded_and_is_refused_packed():
    model, eager = pictures.pair("paligemma")
    rows = [row | {"token_type_ids": row["input_ids"] % 2} for row in examples("paligemma")]
    pictures.check(model, eager, rows, padded(model, rows))
    with pytest.raises(UnsupportedError, match="span that other tokens interrupt"):
        model(**Collator()(rows))


def test_a_window_that_spares_a_span():
    """PaliGemma 2's prefix sees all of itself, even past the window."""
    config = pictures.config("paligemma")
    config.text_config = tiny.config("gemma2", sliding_window=24)
    kind, rows = pictures.model_class("paligemma"), examples("paligemma")
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    pictures.check(model, eager, rows[:2], Collator()(rows[:2]))
    with pytest.raises(UnsupportedError, match="longer than its sliding window of 24"):
        model(**Collator()(rows))


def test_an_image_longer_than_gemmas_window():
    config = pictures.config("gemma3")
    config.text_config.sliding_window = 2
    kind, rows = pictures.model_class("gemma3"), examples("gemma3")
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    pictures.check(model, eager, rows, Collator()(rows))


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
def test_verify_agrees(name):
    report = packattn.verify(pictures.pair(name)[0], examples=examples(name), collate=Collator())
    assert report, str(report)
