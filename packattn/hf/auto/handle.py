"""`auto_pack` and its handle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from packattn.hf import batch, heads, positions, quirks, transformers_private
from packattn.hf.auto import head_hooks, install, obstacles
from packattn.hf.auto.state import AutoPackStats, State, state_of
from packattn.hf.mixers import layers
from packattn.hf.refusals import refuse


class _Target(NamedTuple):
    backbone: Any
    heads: tuple[Any, ...]  # transformers' models around it


class AutoPackHandle:
    """What `auto_pack` returns. Dropping it changes nothing.

    Attributes:
        stats: The tokens given, real and computed so far.
    """

    def __init__(self, stats: AutoPackStats, targets: list[_Target]) -> None:
        self.stats = stats
        self._targets = targets

    def remove(self) -> None:
        """Gives the models their own attention back. Call it after a backward, not before."""
        for backbone, around in self._targets:
            if (state := state_of(backbone)) is not None and state.stats is self.stats:
                install.remove(backbone, around)
        self._targets = []


def auto_pack(
    model_or_trainer: Any,
    *,
    share_prefixes: bool | Literal["auto"] = "auto",
    mask_span_padding: bool = False,
) -> AutoPackHandle:
    """Makes a model skip the padding and the repeated prefixes of the padded batches it is given.

    Its outputs keep their shape, so the collator, the head and the loss stay as they are. A batch
    whose results would change is left padded, with one warning for each reason. A second call on
    the same model replaces the first.

    Args:
        model_or_trainer: A transformers model, any module that holds one, or a trainer. Of a
            trainer it covers `model` and `ref_model`.
        share_prefixes: Whether a decoder computes equal prefixes once. "auto" does unless dropout
            or other noise would make them differ. True also shares their noise.
        mask_span_padding: Takes padding out of the softmax of a question-answering head, which then
            gives each example the loss that it has alone. Without it, such a model is left padded.

    Raises:
        UnsupportedError: No batch of this model could be packed. Nothing has been changed.
    """
    if not isinstance(share_prefixes, bool) and share_prefixes != "auto":
        raise ValueError(f'share_prefixes must be "auto", True or False, got {share_prefixes!r}')
    if not isinstance(mask_span_padding, bool):
        raise TypeError(f"mask_span_padding must be True or False, got {mask_span_padding!r}")
    targets = _targets_of(model_or_trainer)
    for target in targets:
        _check(target.backbone)
    every_head = (head for target in targets for head in target.heads)
    if mask_span_padding and not any(map(head_hooks.has_span_head, every_head)):
        raise ValueError("mask_span_padding needs a question-answering head, with `qa_outputs`")

    for target in targets:
        if state_of(target.backbone) is not None:
            install.remove(*target)
    stats = AutoPackStats()
    for target in targets:
        reasons = [obstacles.of_span_head(head, mask_span_padding) for head in target.heads]
        obstacle = next(filter(None, reasons), obstacles.of_subclass(target.backbone))
        install.add(*target, State(share_prefixes, mask_span_padding, stats, obstacle, []))
    return AutoPackHandle(stats, targets)


def _targets_of(given: Any) -> list[_Target]:
    modules = [given]
    if not isinstance(given, nn.Module):
        if not isinstance(getattr(given, "model", None), nn.Module):
            raise TypeError(f"auto_pack takes a model or a trainer, got {type(given).__name__}")
        if getattr(given, "model_init", None) is not None:
            raise ValueError(
                "this trainer builds a new model when it trains, so call auto_pack in model_init"
            )
        modules = [x for x in (given.model, getattr(given, "ref_model", None)) if x is not None]
    targets: dict[int, _Target] = {}
    for module in modules:
        if not (found := list(_backbones(module, ()))):
            raise refuse(module, "auto_pack finds no transformers model for text in it")
        targets |= {id(target.backbone): target for target in found}
    return list(targets.values())


def _backbones(module: nn.Module, around: tuple[Any, ...]) -> Iterator[_Target]:
    """The outermost models that take token ids and return hidden states."""
    if isinstance(module, PreTrainedModel):
        if heads.is_backbone(module) and _takes_text(module):
            inner = dict(module.named_children())
            if list(inner) == ["decoder"] and _takes_text(inner["decoder"]):
                module, around = inner["decoder"], (*around, module)  # OPT's head calls it directly
            yield _Target(module, around)
            return
        around = (*around, module)
    for child in module.children():
        yield from _backbones(child, around)


def _takes_text(module: Any) -> bool:
    is_model = isinstance(module, PreTrainedModel)
    return is_model and "input_ids" in batch.parameter_names(module.__class__)


def _check(model: Any) -> None:
    quirks.refuse_cross_attention(model, {})
    quirks.check_layers(model)
    quirks.refuse_trigrams(model)
    positions.check_can_restart(model)
    has_attention = not layers.mixers_of(model).are_all
    if has_attention and not transformers_private.may_use_attention_interface(model):
        raise refuse(model, "it never calls transformers' attention interface")
    if "_original_forward" in vars(model) and state_of(model) is None:  # it could not be unwrapped
        raise ValueError("with a bare backbone, call auto_pack before accelerator.prepare")
    if not batch.accepts(model.__class__, "attention_mask"):
        raise refuse(model, "it takes no attention_mask")
