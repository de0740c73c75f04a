"""Each of `Trainer`'s arguments does what it does without packing, or is refused by name."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
import transformers
from transformers.trainer_pt_utils import AcceleratorConfig
from trl import SFTConfig

from packattn.hf import PackedTrainer, trainer_arguments
from packattn.hf.trainer_arguments import EVALUATION_ONLY, HONOURED, REFUSED, UNAFFECTED
from tests.hf import tiny
from tests.hf.trainers import (
    EXAMPLES,
    LENGTHS,
    QUIET,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    pad,
    small,
    trained,
    unpacked,
    watch,
)


def slow(**options):
    return pytest.param(options, marks=pytest.mark.slow)


def test_every_argument_is_classified_once():
    kinds = transformers.TrainingArguments, AcceleratorConfig
    names = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init}
    names |= inspect.signature(transformers.Trainer).parameters.keys()
    assert names - trainer_arguments.CLASSIFIED == set()
    groups = [*UNAFFECTED, *HONOURED, *EVALUATION_ONLY, *REFUSED]
    assert len(groups) == len(set(groups))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("label_smoothing_factor", 0.1),
        ("dataloader_drop_last", True),
        ("train_sampling_strategy", "sequential"),
        ("label_names", ["rewards"]),
    ],
)
def test_what_packing_cannot_honour_is_refused_even_if_set_late(name, value):
    with pytest.raises(ValueError, match=f"cannot honour {name}"):
        packed(args=arguments(**{name: value}))
    setattr((trainer := packed()).args, name, value)
    with pytest.raises(ValueError, match=f"cannot honour {name}"):
        trainer.train()


def test_a_loss_function_is_refused():
    with pytest.raises(ValueError, match="cannot honour compute_loss_func"):
        packed(compute_loss_func=print)


def test_each_model_from_model_init_is_checked():
    models = [small(attention="sdpa"), small()]
    trainer = PackedTrainer(
        args=arguments(), model_init=lambda: models.pop(), train_dataset=EXAMPLES, capacity=24
    )
    with pytest.raises(ValueError, match="may let documents mix"):
        trainer.train()


def test_a_field_of_another_library_is_named_if_it_is_set():
    with pytest.warns(UserWarning, match="does not know .*max_length"):
        packed(args=SFTConfig("out", max_length=8, bf16=False, **QUIET))


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.1, "weight_decay": 0.1, "max_steps": 2, "warmup_steps": 1},
        {"gradient_checkpointing": True, "use_cache": True},
        {"eval_strategy": "steps", "eval_on_start": True, "max_steps": 2},
        slow(dataloader_num_workers=2, dataloader_persistent_workers=True, max_steps=2),
        slow(dataloader_num_workers=1, dataloader_multiprocessing_context="spawn"),
        slow(torch_compile=True, torch_compile_backend="aot_eager", max_steps=2),
        slow(debug="underflow_overflow", torch_empty_cache_steps=1, skip_memory_metrics=False),
        slow(
            eval_strategy="steps",
            save_strategy="best",
            metric_for_best_model="loss",
            greater_is_better=True,
            load_best_model_at_end=True,
            max_steps=2,
        ),
    ],
    ids=lambda options: next(iter(options)),
)
def test_training_is_as_without_packing(options):
    plain = {k: v for k, v in options.items() if not k.startswith(("dataloader", "torch_compile"))}
    expected = trained(unpacked(args=arguments(**plain), eval_dataset=EXAMPLES))
    trainer = packed(args=arguments(**options), eval_dataset=EXAMPLES)
    torch.testing.assert_close(trained(trainer), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"include_for_metrics": ["inputs", "loss"], "eval_accumulation_steps": 1},
        {"prediction_loss_only": True},
    ],
)
def test_predictions_and_metrics_are_as_without_packing(options):
    def metrics(result):
        targets = result.label_ids[:, 1:] != -100
        return {
            "logit": result.predictions[:, :-1][targets].mean(),
            "label": result.label_ids[:, 1:][targets].mean(),
            "id": result.inputs.clip(0).mean(),
            "losses": np.mean(result.losses),
        }

    ours, theirs = (
        make(
            args=arguments(per_device_eval_batch_size=4, **options),
            compute_metrics=metrics,
            preprocess_logits_for_metrics=lambda logits, _: logits.amax(-1),
        ).predict(EXAMPLES)
        for make in (packed, unpacked)
    )
    names = [name for name in theirs.metrics if not name.endswith(("time", "second"))]
    assert len(names) == (1 if "prediction_loss_only" in options else 5)
    for name in names:
        assert ours.metrics[name] == pytest.approx(theirs.metrics[name], abs=1e-5)


@pytest.mark.parametrize("mode", ["all", "non_padding"])
def test_counts_go_by_real_tokens_and_documents(mode):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    data = [{"input_ids": [*row["input_ids"], tokenizer.eos_token_id]} for row in EXAMPLES]
    args = arguments(include_num_input_tokens_seen=mode)
    trainer = packed(data=data, args=args, processing_class=tokenizer)
    metrics, tokens = trainer.train().metrics, sum(LENGTHS) + len(data)
    assert trainer.state.num_input_tokens_seen == tokens
    parameters = small().num_parameters(exclude_embeddings=True)
    assert trainer.state.total_flos == 6 * tokens * parameters
    assert metrics["train_samples_per_second"] == round(len(data) / metrics["train_runtime"], 3)


def test_the_batch_shrinks_until_it_fits():
    def run_out_of_memory(module, args, kwargs):
        if kwargs["input_ids"].numel() > 24:
            raise RuntimeError("CUDA out of memory.")

    (model := small()).register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = packed(model, args=arguments(auto_find_batch_size=True, **options))
    torch.testing.assert_close(trained(trainer), trained(unpacked()))
    assert trainer.state.train_batch_size == 1


def test_data_seed_decides_the_order_in_place_of_seed():
    def order(**seeds):
        loader = packed(data=EXAMPLES * 5, args=arguments(**seeds)).get_train_dataloader()
        return list(loader.batch_sampler)

    assert order(seed=1, data_seed=3) == order(seed=2, data_seed=3) != order(seed=2)


def test_neftune_noise_goes_by_the_documents_length():
    model = small()
    calls, embedded = watch(model), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: embedded.append(args[0]))
    data = [EXAMPLES[1], EXAMPLES[2]]
    packed(model, data, arguments(neftune_noise_alpha=5, learning_rate=0)).train()
    noise = (embedded[-1] - model.get_input_embeddings()(calls[0]["input_ids"]))[0]
    for part in noise.split(calls[0]["cu_seq_lens_q"].diff().tolist()):
        assert 0.9 < part.abs().max() / (5 / part.numel() ** 0.5) < 1.001
    torch.testing.assert_close(model(**pad(data)).loss, small()(**pad(data)).loss)
