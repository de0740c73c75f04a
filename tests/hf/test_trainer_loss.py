"""`PackedTrainer`'s loss is the model's own, with every term that the model adds."""

import os
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model

from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.trainers import (
    EXAMPLES,
    EXPERTS,
    after_a_step,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    pad,
    small,
    trained,
    unpacked,
    weights,
)
from tests.ranks import run_on_ranks, set_torchrun_variables


class ZLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, labels=None, **kwargs):
        output = super().forward(input_ids, position_ids=position_ids, labels=labels, **kwargs)
        if labels is not None:
            targets = labels[:, 1:] != -100
            output.loss = output.loss + 0.1 * output.logits[:, :-1].logsumexp(-1)[targets].mean()
        return output


def with_z_loss(attention):
    return tiny.build_class(ZLoss, small().config, attention)


def experts_loss(model, packs):
    """The cross entropy of all targets, and each pack's balancing loss by its real tokens."""
    outputs = model(**pad([row for pack in packs for row in pack]))
    tokens = torch.tensor([sum(len(row["input_ids"]) for row in pack) for pack in packs])
    balancing = torch.stack([model(**pad(pack)).aux_loss for pack in packs])
    return outputs.loss + 0.5 * (balancing @ (tokens / tokens.sum()) - outputs.aux_loss)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mixtral", EXPERTS),
        ("jetmoe", {"output_router_logits": True, "aux_loss_coef": 0.5, "num_attention_heads": 4}),
    ],
)
def test_the_balancing_loss_has_the_models_own_weight(model_type, changes):
    expected = trained(unpacked(small(model_type, "eager", **changes)))
    torch.testing.assert_close(trained(packed(small(model_type, **changes))), expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_accumulated_balancing_losses_go_by_real_tokens(bf16):
    """Autocast wraps `forward`, which must not change how the loss is taken."""
    data = [EXAMPLES[5] | {"labels": [-100] * 22}, EXAMPLES[0]]  # two packs, one with no target
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=2, bf16=bf16)
    loss = packed(small("mixtral", **EXPERTS), data, args).train().training_loss
    with torch.autocast("cpu", enabled=bf16):
        long, short = (small("mixtral", **EXPERTS)(**Collator()([row])) for row in data)
    expected = short.loss + 0.5 * 22 / 29 * (long.aux_loss - short.aux_loss)
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_the_filler_batch_has_no_loss_and_no_gradient():
    trainer = packed(model := small("mixtral", **EXPERTS))
    filler = trainer.get_train_dataloader().collate_fn([])
    trainer.get_batch_samples(iter([Collator()(EXAMPLES[:2]), filler]), 2, torch.device("cpu"))
    loss = trainer.compute_loss(model.train(), filler)
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def on_a_rank(rank, folder):
    set_torchrun_variables(rank)
    os.chdir(folder)
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 1}
    options |= {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "all"}
    trainer = packed(small("mixtral", **EXPERTS), args=arguments(**options))
    for name, value in {
        "average_tokens_across_devices": False,
        "accelerator_config": {"split_batches": True},
    }.items():
        with pytest.raises(ValueError, match=r"cannot honour (average_tokens|split_batches)"):
            packed(args=arguments(**options | {name: value}))
    return trained(trainer), trainer.state.num_input_tokens_seen


@pytest.mark.slow
def test_a_rank_that_runs_short_adds_nothing(tmp_path):
    loader = packed(args=arguments(per_device_train_batch_size=1)).get_train_dataloader()
    packs = [[EXAMPLES[index] for index in pack] for pack in loader.batch_sampler]
    assert len(packs) == 3
    model = small("mixtral", "eager", **EXPERTS)
    expected = after_a_step(model, experts_loss(model, packs))
    for result, tokens in run_on_ranks(on_a_rank, tmp_path):
        torch.testing.assert_close(result, expected)
        assert tokens == 68


def test_a_term_that_a_subclass_adds_is_kept():
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=3)
    expected = after_a_step(model := with_z_loss("eager"), model(**pad(EXAMPLES)).loss)
    with pytest.warns(UserWarning, match=r"the loss of ZLoss is 5\.\d+, and .* is 4\.") as caught:
        torch.testing.assert_close(trained(packed(with_z_loss("packattn"), args=args)), expected)
    assert sum("the loss of" in str(each.message) for each in caught) == 1


class Unshifted(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, labels=None, **kwargs):
        logits = super().forward(input_ids, position_ids=position_ids, **kwargs).logits
        return {"loss": F.cross_entropy(logits[0], labels[0]), "logits": logits}


class Summed(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, labels=None, num_items_in_batch=1, **kwargs):
        logits = super().forward(input_ids, position_ids=position_ids, **kwargs).logits
        total = F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}


class Unlabelled(transformers.LlamaForCausalLM):
    def forward(
        self,
        input_ids,
        position_ids,
        seq_idx,
        cu_seq_lens_q,
        cu_seq_lens_k,
        max_length_q,
        max_length_k,
        use_cache,
    ):
        return super().forward(input_ids, position_ids=position_ids, use_cache=use_cache)


@pytest.mark.filterwarnings("error:the loss of")
@pytest.mark.parametrize("kind", [Unshifted, Summed, Unlabelled])
def test_a_forward_learns_the_next_token_however_it_takes_labels(kind):
    plain = tiny.build_class(transformers.LlamaForCausalLM, small().config, "eager")
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=3)
    trainer = packed(tiny.build_class(kind, small().config, "packattn"), args=args)
    torch.testing.assert_close(trained(trainer), after_a_step(plain, plain(**pad(EXAMPLES)).loss))


def test_a_stock_model_with_a_cross_entropy_of_its_own():
    kind, config = transformers.Qwen2AudioForConditionalGeneration, tiny.whole_config("qwen2_audio")
    expected = tiny.build_class(kind, config, "eager")(**pad(EXAMPLES)).loss
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=3)
    loss = packed(tiny.build_class(kind, config, "packattn"), args=args).train().training_loss
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_a_subclass_is_averaged_by_document_too():
    plain, model = small(attention="eager"), with_z_loss("eager")
    by_document = torch.stack([plain(**pad([row])).loss for row in EXAMPLES]).mean()
    expected = by_document + model(**pad(EXAMPLES)).loss - plain(**pad(EXAMPLES)).loss
    loss = packed(with_z_loss("packattn"), average="document").train().training_loss
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_the_balancing_loss_is_kept_under_peft():
    def adapted(attention):
        model = small("mixtral", attention, **EXPERTS)
        settings = {"target_modules": ["q_proj"], "init_lora_weights": False}
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))

    expected = trained(unpacked(adapted("eager")))
    torch.testing.assert_close(trained(packed(adapted("packattn"))), expected)


def test_a_loss_that_is_not_one_cross_entropy_is_refused():
    model = small()

    def second_head(module, args, logits):
        model.loss_function(logits)

    model.lm_head.register_forward_hook(second_head)
    with pytest.raises(ValueError, match="calls loss_function 2 times"):
        packed(model).train()
    (model := small()).loss_function = F.cross_entropy
    with pytest.raises(ValueError, match=r"cannot honour model\.loss_function"):
        packed(model)


def test_the_model_keeps_its_own_loss_after_training():
    packed(model := small(), args=arguments(learning_rate=0)).train()
    copy = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(weights(copy), weights(small()))
    torch.testing.assert_close(copy(**pad(EXAMPLES)).loss, small()(**pad(EXAMPLES)).loss)
