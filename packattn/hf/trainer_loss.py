"""One batch's part of a training step's loss, with whatever the model adds to its cross entropy."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from packattn.hf import trainer_liger, transformers_private
from packattn.packing import StepLoss, token_losses
from packattn.packing.examples import IGNORE
from packattn.packing.loss import Average

Call = Callable[..., Any]


class OptimizerStep(NamedTuple):
    """An optimiser step, on all ranks."""

    loss: StepLoss
    tokens: int  # real ones
    ranks: int

    def share(self, batch: Mapping[str, Any]) -> Tensor:
        """The weight of the batch's auxiliary loss. Gradients are averaged over the ranks."""
        return is_real(batch).sum() * self.ranks / max(self.tokens, 1)


def is_real(batch: Mapping[str, Any]) -> Tensor:
    """For each token, whether it is in a document. A subclass's loader may give no `seq_idx`."""
    real: Tensor = batch.get("seq_idx", batch["input_ids"]) >= 0
    return real


class ModelLoss:
    """Takes the loss in the way that the model's `forward` allows.

    Args:
        model: The model without its wrappers.
        args: The `TrainingArguments`.
        average: As for `StepLoss`.
        takes_count: Whether `Trainer` would give the model `num_items_in_batch`.
    """

    def __init__(self, model: Any, args: Any, average: Average, takes_count: bool) -> None:
        self._model, self._average, self._calls = model, average, 0
        self._stock, self._takes_count = has_stock_forward(model), takes_count
        parameters = inspect.signature(model.forward).parameters
        self._takes_labels = any(
            name == "labels" or p.kind is p.VAR_KEYWORD for name, p in parameters.items()
        )
        self._is_known_to_shift = False
        self._wants_fused = trainer_liger.asks_for_fused_loss(args)
        self._fused = "skip_logits" in parameters
        self._keywords = {"use_cache": False}
        if self._fused and average == "document" and not trainer_liger.takes_weights(args.device):
            if self._wants_fused:
                raise trainer_liger.refuse_weights()
            self._fused = self._keywords["skip_logits"] = False

    def __call__(
        self, wrapped: Call, batch: Mapping[str, Any], step: OptimizerStep
    ) -> tuple[Tensor, Any]:
        """The loss, and the model's outputs."""

        def call(**changes: Any) -> Any:
            keywords = {**batch, **self._keywords, **changes}
            if not self._takes_labels:
                del keywords["labels"]
            return wrapped(**keywords)

        take = self._from_stock if self._stock else self._from_mean
        loss, outputs = (self._from_liger if self._fused else take)(call, batch, step)
        if self._wants_fused and outputs.get("logits") is not None and "loss" in outputs:
            self._wants_fused = False
            warnings.warn(
                f"use_liger_kernel is set, but Liger has put no fused loss in "
                f"{type(self._model).__name__}, so its full logits are built. If Liger has one, "
                "set liger_kernel_config={'fused_linear_cross_entropy': True}",
                stacklevel=2,
            )
        return loss, outputs

    def _from_stock(
        self, call: Call, batch: Mapping[str, Any], step: OptimizerStep
    ) -> tuple[Tensor, Any]:
        """transformers' models only add to their cross entropy. With 0 for that, the rest shows."""
        self._calls = 0
        with transformers_private.loss_function_replaced(self._model, self._zero):
            outputs = call()
        if self._calls == 0:  # it has a cross entropy of its own
            self._stock = False
            return self._weigh_mean(outputs, batch, step), outputs
        if self._calls > 1:
            raise ValueError(
                f"the loss of {type(self._model).__name__} is not one cross entropy of the next "
                f"token: it calls loss_function {self._calls} times. Its targets may cross from "
                "one document into the next. Turn off any multi-token prediction, or use Trainer"
            )
        loss = step.loss(outputs["logits"], batch)
        return loss + step.share(batch).to(loss) * outputs["loss"].to(loss), outputs

    def _zero(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._calls += 1
        return logits.new_zeros((), dtype=torch.float32)

    def _from_liger(
        self, call: Call, batch: Mapping[str, Any], step: OptimizerStep
    ) -> tuple[Tensor, Any]:
        """Liger divides by `num_items_in_batch`, so that can undo the share for its part alone."""
        share = step.share(batch)
        count = step.loss.count.to(share).clamp(min=1) / step.ranks
        with contextlib.ExitStack() as stack:
            if self._average == "document":
                stack.enter_context(trainer_liger.weighted(step.loss.weights(batch) * count))
            outputs = call(skip_logits=True, num_items_in_batch=(share * count).where(share > 0, 1))
        return share * outputs["loss"].to(share.device), outputs

    def _from_mean(
        self, call: Call, batch: Mapping[str, Any], step: OptimizerStep
    ) -> tuple[Tensor, Any]:
        """Any other model gives a mean over the batch's targets, with its terms in one sum."""
        if count := step.loss.weights(batch).count_nonzero():
            outputs = call(num_items_in_batch=count) if self._takes_count else call()
        else:
            outputs = call(labels=None)  # a mean of nothing is NaN
        return self._weigh_mean(outputs, batch, step), outputs

    def _weigh_mean(self, outputs: Any, batch: Mapping[str, Any], step: OptimizerStep) -> Tensor:
        weights, logits = step.loss.weights(batch), outputs.get("logits")
        mean: Tensor | None = outputs.get("loss")
        if mean is None and weights.any() and outputs.get("aux_loss") is not None:
            raise ValueError("the model gives an aux_loss, but no loss that shows its weight")
        if mean is None or not weights.any() or self._is_unshifted(mean, logits, batch["labels"]):
            return step.loss(outputs["logits"], batch)
        loss = weights.sum().to(mean.device, torch.float32) * mean
        if self._average == "document":  # exchange its cross entropy's equal weights for ours
            if logits is None:
                raise ValueError("average='document' needs the model's logits, and it gives none")
            targets = batch["labels"] != IGNORE
            losses = token_losses(logits, batch["labels"])
            weights = weights - weights.sum() * targets / targets.sum()
            loss = loss + (losses * weights.to(losses)).sum()
        return loss

    @torch.no_grad()
    def _is_unshifted(self, mean: Tensor, logits: Tensor | None, labels: Tensor) -> bool:
        """Whether the model scores each label at its own token, which would teach it to copy."""
        if self._is_known_to_shift or logits is None or logits.shape[:-1] != labels.shape:
            return False
        count = int((labels != IGNORE).sum())
        same, following = (
            float(token_losses(logits, labels, shift=shift).sum()) / count
            for shift in (False, True)
        )
        rounding = max(1e-5, 2 * torch.finfo(mean.dtype).eps)
        if math.isclose(mean, same, rel_tol=rounding):
            return True
        self._is_known_to_shift = True
        if not math.isclose(mean, following, rel_tol=rounding):
            warnings.warn(
                f"the loss of {type(self._model).__name__} is {mean:.5g}, and the mean cross "
                f"entropy of its next tokens is {following:.5g}. PackedTrainer trains on the "
                "model's loss, which must shift the labels itself and be a mean over the targets",
                stacklevel=2,
            )
        return False


def has_stock_forward(model: Any) -> bool:
    """Whether it is transformers' own, under nothing but such wrappers as autocast's."""
    modules, function = [], model.forward
    while function is not None:
        if hasattr(function, "__globals__"):  # `functools.wraps` has overwritten `__module__`
            modules.append(function.__globals__["__name__"].partition(".")[0])
        function = getattr(function, "__wrapped__", None)
    known = {*modules} <= {"transformers", "accelerate", "torch"}
    return isinstance(model, PreTrainedModel) and known and modules[-1:] == ["transformers"]
