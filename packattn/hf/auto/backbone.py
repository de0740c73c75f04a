"""One call of a backbone under `auto_pack`: fold the batch, run the layers, and unfold it.

The call is opened here with its documents already known, so none of forward.py's reading runs, and
none of its syncs. A batch that is left padded has no documents, and runs under `sdpa`'s mask.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packattn import torch_private
from packattn.hf import attention, batch, cache, forward, model_call, outputs
from packattn.hf.auto import head_hooks, planning, rows, survey, unfold
from packattn.hf.auto.fold import Fold
from packattn.hf.auto.planning import CallPlan
from packattn.hf.auto.state import State
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import call as mixer_call
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import refuse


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
    if (plan := planning.make(model, state, args, kwargs)) is None:
        return forward.run(model, function, args, kwargs, runs_hooks=False)
    undo: list[Callable[[], None]] = []
    try:
        call, args, kwargs = _enter(model, plan, undo)
        return _exit(call, state, plan, function(*args, **kwargs))
    finally:
        forward.end(undo)


@model_call.never_compiled
def _enter(
    model: Any, plan: CallPlan, undo: list[Callable[[], None]]
) -> tuple[ModelCall, tuple[Any, ...], dict[str, Any]]:
    """Opens the call, and returns the arguments that `forward` is to get."""
    call, arguments = model_call.begin(model, undo), plan.arguments
    call.arguments_read, call.shape, call.shares_prefixes = True, plan.shape, plan.shares
    changes, without = forward.read_deterministic(call, arguments)
    if plan.whole_rows:
        call.documents = batch.whole_rows(plan.shape, plan.device)
    elif plan.fold is not None:
        layout = plan.fold.layout.to(plan.device, non_blocking=True)
        call.shape, call.documents = (1, plan.fold.tokens), BatchDocuments(layout, packed=True)
        changes |= _packed_inputs(plan, plan.fold)
        changes |= mixer_call.prepare(model, {}, call.documents)
        _keep_neftune_scale(model, plan.fold.tokens / plan.shape[1], undo)
    if batch.accepts(model.__class__, "return_dict"):
        changes["return_dict"] = True
    changes |= attention.users_keywords(
        {x: arguments[x] for x in arguments.extra_keywords - without}
    )
    return call, *arguments.replace(changes, without=without)


def _packed_inputs(plan: CallPlan, fold: Fold) -> dict[str, Tensor]:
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
def _exit(call: ModelCall, state: State, plan: CallPlan, output: Any) -> Any:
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
