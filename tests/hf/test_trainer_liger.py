"""With `use_liger_kernel`, training builds no logits and learns the same.

These run on a model of Liger's interface. With liger-kernel installed, they also run on its kernel:

    TRITON_INTERPRET=1 pytest tests/hf/test_trainer_liger.py
"""

import importlib.util
import os
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from packattn.packing import Collator
from tests.hf.trainers import (
    EXAMPLES,
    EXPERTS,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    small,
    trained,
)

FUNCTIONAL = "liger_kernel.transformers.functional"
HAS_LIGER = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("liger_kernel")
ONLY_THE_LOSS = {"rope": False, "rms_norm": False, "swiglu": False}  # the others need a GPU
ACCUMULATED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}


def fused_loss(hidden, weight, targets, reduction="mean"):
    return F.cross_entropy(hidden @ weight.T, targets, reduction=reduction)


def fused_forward(self, input_ids, attention_mask=None, labels=None, skip_logits=None, **kwargs):
    if skip_logits is False:
        return type(self).forward(self, input_ids, attention_mask, labels=labels, **kwargs)
    count, routed = kwargs.pop("num_items_in_batch"), hasattr(self, "router_aux_loss_coef")
    kwargs |= {"output_router_logits": True} if routed else {}
    outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
    targets = F.pad(labels[..., 1:], (0, 1), value=-100).flatten()
    fused = sys.modules[FUNCTIONAL].liger_fused_linear_cross_entropy
    loss = fused(outputs[0].flatten(0, 1), self.lm_head.weight, targets, reduction="sum") / count
    if routed:
        sizes = self.num_experts, self.num_experts_per_tok
        balancing = load_balancing_loss_func(outputs.router_logits, *sizes, attention_mask)
        loss = loss + self.router_aux_loss_coef * balancing
    return transformers.modeling_outputs.CausalLMOutput(loss=loss)


def apply_liger_kernel(model, config):
    if model.config.model_type != "gpt2" and config.get("fused_linear_cross_entropy", True):
        model.forward = MethodType(fused_forward, model)


@pytest.fixture(params=["interface", "kernel"] if HAS_LIGER else ["interface"])
def liger(request, monkeypatch):
    """The module that holds the fused loss."""
    if request.param == "interface":
        module = SimpleNamespace(liger_fused_linear_cross_entropy=fused_loss)
        monkeypatch.setitem(sys.modules, FUNCTIONAL, module)
        monkeypatch.setattr("transformers.trainer.apply_liger_kernel", apply_liger_kernel)
    return importlib.import_module(FUNCTIONAL)


def with_liger(model, average="token", fused=True):
    config = ONLY_THE_LOSS | {"fused_linear_cross_entropy": fused}
    args = arguments(use_liger_kernel=True, liger_kernel_config=config, **ACCUMULATED)
    return packed(model, args=args, average=average)


def without_liger(model, average="token"):
    return packed(model, args=arguments(**ACCUMULATED), average=average)


def projections(model):
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("average", ["token", "document"])
@pytest.mark.parametrize(("model_type", "changes"), [("llama", {}), ("mixtral", EXPERTS)])
def test_the_fused_loss_is_used_and_gives_the_same_step(liger, model_type, changes, average):
    expected = trained(without_liger(small(model_type, **changes), average))
    calls, function = projections(model := small(model_type, **changes)), vars(liger).copy()
    torch.testing.assert_close(trained(trainer := with_liger(model, average)), expected)
    assert not calls
    assert vars(liger) == function

    model.zero_grad()
    batches = [Collator()(EXAMPLES[:2]), Collator()([])]
    trainer.get_batch_samples(iter(batches), 2, torch.device("cpu"))
    (filler := trainer.compute_loss(model.train(), batches[1])).backward()
    assert filler == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_model_with_no_fused_loss_trains_with_a_warning(liger):
    with pytest.warns(UserWarning, match="no fused loss in GPT2LMHeadModel"):
        result = trained(with_liger(small("gpt2")))
    torch.testing.assert_close(result, trained(without_liger(small("gpt2"))))


@pytest.mark.filterwarnings("error:use_liger_kernel")
def test_the_fused_loss_can_be_turned_off(liger):
    calls = projections(model := small())
    with_liger(model, fused=False).train()
    assert len(calls) == 3


def test_a_version_that_cannot_weigh_tokens_is_refused_unless_it_was_not_asked_for(
    liger, monkeypatch
):
    def old(hidden, weight, targets, reduction):
        losses = fused_loss(hidden, weight, targets, reduction)
        losses.register_hook(lambda gradient: gradient[:1].expand_as(gradient))
        return losses

    monkeypatch.setattr(liger, "liger_fused_linear_cross_entropy", old)
    with pytest.raises(ValueError, match="use_liger_kernel with average='document'"):
        with_liger(model := small(), "document").train()
    expected = trained(without_liger(small(), "document"))
    torch.testing.assert_close(trained(without_liger(model, "document")), expected)
