"""One call of a backbone under `auto_pack`: fold the batch, run the layers, and unfold it.

The call is opened here with its documents already known, so none of forward.py's reading runs, and
none of its syncs. A batch that is left padded has no documents, and runs under `sdpa`'s mask.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packattn import torch_private
from packattn.hf import attention, batch, cache, forward, heads, model_call, outputs, quirks
from packattn.hf.auto import fold as folds
from packattn.hf.auto import head_hooks, obstacles, positions, rows, survey, unfold
from packattn.hf.auto.fold import Array, Fold
from packattn.hf.auto.rows import PaddedRows
from packattn.hf.auto.state import State
from packattn.hf.batch import BatchDocuments, ModelArguments
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import refuse
from packattn.layout import build_layout


@dataclass
class _CallPlan:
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


@functools.partial(torch.compiler.disable, recursive=False)  # the model itself is still compiled
@torch_private.skip_frame
def run(
    model: Any,
    state: State,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `function`, the backbone's own `forward`."""
    if (plan := _plan(model, state, args, kwargs)) is None:
        return forward.run(model, function, args, kwargs, runs_hooks=False)
    undo: list[Callable[[], None]] = []
    try:
        call, args, kwargs = _enter(model, plan, undo)
        return _exit(call, state, plan, function(*args, **kwargs))
    finally:
        forward.end(undo)


@model_call.never_compiled
def _plan(
    model: Any, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _CallPlan | None:
    """None for a batch that runs as it would under plain `attn_implementation="packattn"`."""
    head_hooks.record(None)
    arguments = ModelArguments(model, args, kwargs)
    tokens, outer = arguments.tokens, model_call.current()
    if outer is not None and model_call.holds(outer.model, model):
        return None
    if tokens is None or is_already_packed(arguments, state):
        return None
    quirks.refuse_cross_attention(model, arguments)
    if tokens.ndim != (3 if arguments.get("input_ids") is None else 2):
        raise refuse(model, "its input must be input_ids of [rows, length], or their embeddings")
    plan = _CallPlan(arguments, (tokens.shape[0], tokens.shape[1]), tokens.device)
    given_cache = cache.find(arguments) is not None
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
        if not given_cache and host.hold_several_documents(at_any_jump=state.was_on_packattn):
            if not state.was_on_packattn and "attention_mask" in host.inputs:
                state.warn_once(
                    "auto_pack finds several documents in a row, and keeps them apart. Given an "
                    'attention_mask, "sdpa" and "eager" would not'
                )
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


def _leave_padded(model: Any, state: State, reason: str) -> None:
    state.stats.left_padded[reason] += 1
    if state.stats.left_padded[reason] == 1 and reason != obstacles.READS_PADDING:
        state.warn_once(f"auto_pack leaves {type(model).__name__}'s batch padded: {reason}")


def _fold(
    model: Any, state: State, plan: _CallPlan, host: PaddedRows, layers: survey.Survey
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


@model_call.never_compiled
def _enter(
    model: Any, plan: _CallPlan, undo: list[Callable[[], None]]
) -> tuple[ModelCall, tuple[Any, ...], dict[str, Any]]:
    """Opens the call, and returns the arguments that `forward` is to get."""
    call, arguments = model_call.begin(model, undo), plan.arguments
    call.arguments_read, call.shape, call.shares_prefixes = True, plan.shape, plan.shares
    changes, without = forward.read_deterministic(call, arguments)
    if plan.whole_rows:
        offsets = torch.arange(plan.shape[0] + 1, device=plan.device) * plan.shape[1]
        call.documents = BatchDocuments(build_layout(offsets), packed=False)
    elif plan.fold is not None:
        layout = plan.fold.layout.to(plan.device, non_blocking=True)
        call.shape, call.documents = (1, plan.fold.tokens), BatchDocuments(layout, packed=True)
        changes |= _packed_inputs(plan, plan.fold)
        _keep_neftune_scale(model, plan.fold.tokens / plan.shape[1], undo)
    if batch.accepts(model.__class__, "return_dict"):
        changes["return_dict"] = True
    changes |= attention.users_keywords(
        {x: arguments[x] for x in arguments.extra_keywords - without}
    )
    return call, *arguments.replace(changes, without=without)


def _packed_inputs(plan: _CallPlan, fold: Fold) -> dict[str, Tensor]:
    assert plan.positions is not None
    both = np.stack([fold.sources, plan.positions.reshape(-1)[fold.sources]])
    sources, position_ids = rows.to_device(both, plan.device)[:, None]
    # With no mask, transformers would look for documents in the positions, which syncs.
    packed = {"position_ids": position_ids, "attention_mask": torch.ones_like(position_ids)}
    for name in ("input_ids", *rows.TOKEN_TYPES):
        if (x := plan.arguments.get(name)) is not None:
            packed[name] = x.to(plan.device).expand(plan.shape).flatten()[sources]
    if (embeddings := plan.arguments.get("inputs_embeds")) is not None:
        packed["inputs_embeds"] = embeddings.flatten(0, 1).index_select(0, sources[0])[None]
    return packed


def _keep_neftune_scale(model: Any, growth: float, undo: list[Callable[[], None]]) -> None:
    """NEFTune divides its noise by the root of a row's length, which has grown by `growth`."""
    for module in model.get_input_embeddings().modules():
        if (alpha := vars(module).get(survey.NEFTUNE)) is not None:
            undo.append(functools.partial(setattr, module, survey.NEFTUNE, alpha))
            setattr(module, survey.NEFTUNE, alpha * growth**0.5)


@model_call.never_compiled
def _exit(call: ModelCall, state: State, plan: _CallPlan, output: Any) -> Any:
    model, arguments, fold = call.model, plan.arguments, plan.fold
    forward.finish(call)
    if fold is not None:
        if not hasattr(output, "to_tuple"):
            raise refuse(model, "auto_pack needs it to return a ModelOutput")
        cache.mark_packed(output)
        spread = rows.to_device(fold.spread, plan.device)
        output = unfold.outputs(model, state, output, spread, fold.tokens)
    if plan.counted and isinstance(hidden := next(iter(outputs.entries(output).values())), Tensor):
        last = head_hooks.Exit(
            hidden=weakref.ref(hidden),
            version=torch_private.version_of(hidden),
            spread=None if fold is None else fold.spread,
            span_mask=arguments.get("attention_mask") if state.mask_span_padding else None,
            stats=state.stats,
        )
        head_hooks.record(last)
    as_dict = arguments.get("return_dict")
    as_dict = getattr(model.config, "return_dict", True) if as_dict is None else as_dict
    return output if as_dict or not hasattr(output, "to_tuple") else output.to_tuple()
