"""What to do with one call of a backbone: pack its batch, leave it padded, or pass it on."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from packattn.hf import batch, cache, heads, model_call, quirks
from packattn.hf.auto import fold as folds
from packattn.hf.auto import head_hooks, obstacles, positions, rows, survey, unfold
from packattn.hf.auto.fold import Array, Fold
from packattn.hf.auto.rows import PaddedRows
from packattn.hf.auto.state import State
from packattn.hf.batch import ModelArguments


@dataclass
class CallPlan:
    arguments: ModelArguments
    shape: tuple[int, int]
    device: torch.device
    counted: bool = True  # in the stats
    whole_rows: bool = False  # there is nothing to drop
    fold: Fold | None = None  # None unless the batch is packed
    positions: Array | None = None  # [rows, length], with `fold`
    shares: bool = False


def is_already_packed(arguments: ModelArguments, state: State) -> bool:
    """Whether a batch is a packing collator's, as far as that shows without reading a tensor."""
    flattened = (
        arguments.get("position_ids") is not None and arguments.get("attention_mask") is None
    )
    return batch.gives_boundaries(arguments) or (flattened and state.was_on_packattn)


@model_call.never_compiled
def make(
    model: Any, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> CallPlan | None:
    """None for a batch that runs as it would under plain `attn_implementation="packattn"`."""
    head_hooks.record(None)
    arguments = ModelArguments(model, args, kwargs)
    tokens, outer = arguments.tokens, model_call.current()
    if outer is not None and model_call.holds(outer.model, model):
        return None
    if tokens is None or is_already_packed(arguments, state):
        return None
    quirks.refuse_cross_attention(model, arguments)
    plan = CallPlan(arguments, batch.shape_of(model, arguments), tokens.device)
    given_cache = cache.is_given(model, arguments)
    if given_cache:
        cache.refuse_continuing_packed(model, arguments)
    if (given_cache or arguments.get("use_cache")) and not torch.is_grad_enabled():  # generation
        plan.counted = False
        return plan

    # The layers are read first, while a GPU is still busy with the step before.
    layers, head = survey.of(model, arguments), obstacles.calling_head(model, state, plan.shape)
    extras = {"scored": head.scored, "read_padding": state.read_padding}
    host = rows.read(arguments, plan.shape, {k: x for k, x in extras.items() if x is not None})
    if "read_padding" in host.extras:
        unfold.note_padding_read(type(model).__name__, state, bool(host.extras["read_padding"]))
    if host.real.any():
        if not given_cache and _has_several_documents(state, host):
            return None
        plan.positions = positions.of_padded(model, host)
        reasons = itertools.chain(
            filter(None, [state.obstacle, layers.by_row, head.obstacle]),
            ["it was given a KV cache, which holds one document a row"] * given_cache,
            obstacles.in_arguments(model, arguments, plan.shape),
            obstacles.in_layers(model, host, plan.positions),
            obstacles.in_head(model, head, host, layers.causal),
        )
        if reason := next(reasons, None):
            _leave_padded(model, state, reason)
        else:
            _fold(model, state, plan, host, layers)
    state.stats.given += host.real.size
    state.stats.real += int(host.real.sum())
    state.stats.computed += host.real.size if plan.fold is None else plan.fold.tokens
    return plan


def _has_several_documents(state: State, host: PaddedRows) -> bool:
    found = host.hold_several_documents(at_any_jump=state.was_on_packattn)
    if found and not state.was_on_packattn and "attention_mask" in host.inputs:
        state.warn_once(
            "auto_pack finds several documents in a row, and keeps them apart. Given an "
            'attention_mask, "sdpa" and "eager" would not'
        )
    return found


def _leave_padded(model: Any, state: State, reason: str) -> None:
    state.stats.left_padded[reason] += 1
    if state.stats.left_padded[reason] == 1 and reason != obstacles.READS_PADDING:
        state.warn_once(f"auto_pack leaves {type(model).__name__}'s batch padded: {reason}")


def _fold(
    model: Any, state: State, plan: CallPlan, host: PaddedRows, layers: survey.Survey
) -> None:
    assert plan.positions is not None
    shares = not layers.random if state.share_prefixes == "auto" else state.share_prefixes
    if shares and layers.causal and "input_ids" in host.inputs:
        plan.positions = positions.from_zero_if_relative(model, plan.positions, host.real)
        inputs = [host.inputs[x] for x in ("input_ids", *rows.TOKEN_TYPES) if x in host.inputs]
        fold = folds.shared(host.real, [*inputs, plan.positions])
    else:
        fold = folds.unpadded(host.real)
    if fold.tokens == host.real.size:
        plan.whole_rows = True
        return
    plan.fold, plan.shares = fold, fold.tokens < host.real.sum()
    unchecked = [f"PEFT's {method}" for method in sorted(layers.unchecked)]
    if heads.has_own_forward(model):
        unchecked.append(type(model).__name__)
    elif not quirks.is_checked(model):
        unchecked.append(f"models of type {model.config.model_type!r}")
    for what in unchecked:
        state.warn_once(
            f"auto_pack has not been checked with {what}. Compare one batch's outputs with and "
            "without it"
        )
