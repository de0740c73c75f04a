"""The attention function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from packattn import api, parallel, torch_private
from packattn.hf import model_call
from packattn.hf.masks import PackedMask
from packattn.hf.mixers import call as mixer_call
from packattn.hf.mixers import layers
from packattn.hf.refusals import UNSEEN_CALL, refuse

# The user's `deterministic` goes down to the layers under this name, apart from the model's own.
DETERMINISTIC = "packattn_deterministic"

# `auto_pack` sends this down beside the user's own keywords, and lists them. "sdpa" ignored them.
USERS_KEYWORDS = "packattn_users_keywords"

# Models pass their own keywords down to every layer. These either do not affect attention, or were
# read when the model was called. Any other is refused.
_HARMLESS = frozenset(
    {
        *("position_ids", "cache_position", "seq_idx", "token_type_ids", "mm_token_type_ids"),
        *("grid_thw", "image_sizes"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        *("cache", "past_key_values", "use_cache"),
        *("labels", "shift_labels", "targets_in_document", "num_items_in_batch", "logits_to_keep"),
        *("output_hidden_states", "output_router_logits", "return_dict"),
    }
)


def users_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword to add, so that attention ignores those of these that "sdpa" would."""
    names = {name for name, x in given.items() if x is not None} - _HARMLESS - {"position_bias"}
    return {USERS_KEYWORDS: tuple(sorted(names))} if names else {}


def with_options(*, backend: str, deterministic: bool) -> Callable[..., tuple[Tensor, None]]:
    """The function to register for one of packattn's `attn_implementation` names."""

    def attention_function(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        chosen = kwargs.pop(DETERMINISTIC, None)
        # A model's own False changes nothing: ModernBERT passes it when the user made no choice.
        demanded = bool(kwargs.pop("deterministic", False))
        choices = {"backend": backend, "deterministic": deterministic or demanded}
        if chosen is not None:
            choices["deterministic"] = chosen
        return _attend(choices, *args, **kwargs), None

    return attention_function


def _attend(
    choices: dict[str, Any],
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackedMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> Tensor:
    """From `[rows, heads, length, head_dim]` to `[rows, length, heads, head_dim]`. No host sync."""
    if output_attentions:
        raise refuse(module, 'attention weights are never formed; output_attentions needs "eager"')
    model_call.note_attention()
    users = others.pop(USERS_KEYWORDS, ())
    if not isinstance(attention_mask, PackedMask) and layers.attends_eagerly(module):
        others |= {"dropout": dropout, "scaling": scaling}
        return mixer_call.attend_eagerly(module, query, key, value, attention_mask, **others)
    for name, given in others.items():
        if given is not None and name not in _HARMLESS and name not in users:
            raise refuse(module, f"attention was given {name!r}, which packattn cannot honour")
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
    }
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(attention_mask, PackedMask):
        if not tuple(q.shape[:2]) == tuple(k.shape[:2]) == attention_mask.batch_shape:
            raise refuse(module, "it attends over other tokens than those the model was given")
        _check_keywords(module, attention_mask, is_causal, sliding_window)
        return _attend_documents(q, k, v, attention_mask, options | choices)

    _check_rows_are_whole(module, attention_mask)
    if attention_mask is not None:
        return _attend_masked(module, query, key, value, attention_mask, **options)
    options["causal"] = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options["window"] = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    return _attend_rows(q, k, v, options | choices)


def _attend_documents(
    q: Tensor, k: Tensor, v: Tensor, mask: PackedMask, options: dict[str, Any]
) -> Tensor:
    layout, real = mask.documents.layout, mask.documents.real_indices
    # A causal model's window bounds only the left side, in a bidirectional segment too.
    window = None if mask.window is None else (mask.window, -1 if mask.causal else mask.window)
    options = options | {"causal": mask.causal, "window": window}
    if mask.deterministic is not None:  # some models pass no keywords to their layers
        options["deterministic"] = mask.deterministic
    if isinstance(layout, parallel.SplitLayout):
        out: Tensor = parallel.attention(q[0], k[0], v[0], layout, **options)
        return out[None]
    if real is None:
        return api.run(q, k, v, layout, **options)[0]
    real, batch_shape = real.to(q.device), q.shape[:2]
    q, k, v = (x.flatten(0, 1)[real] for x in (q, k, v))
    out = api.run(q, k, v, layout, **options)[0]
    padded = out.new_zeros(batch_shape.numel(), *out.shape[1:]).index_copy(0, real, out)
    return padded.view(*batch_shape, *out.shape[1:])


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """With no mask, each row is one document."""
    q = q.expand(len(k), -1, -1, -1)
    rows = torch.arange(len(q) + 1, device=q.device, dtype=torch.int32)
    cu_seqlens_k = None if k.shape[1] == q.shape[1] else rows * k.shape[1]
    return api.run(q, k, v, rows * q.shape[1], cu_seqlens_k=cu_seqlens_k, **options)[0]


def _attend_masked(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Tensor:
    """Under a dense mask from transformers, as in decoding. Nothing is packed, so torch runs it."""
    mask = mask[..., : key.shape[2]]
    if softcap is None and sinks is None:
        out: Tensor
        out, _ = sdpa_attention_forward(
            module, query, key, value, mask, dropout=dropout_p, scaling=scale
        )
        return out
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    lowest = torch.finfo(scores.dtype).min
    scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    p = F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout_p)
    return (p.to(value.dtype) @ value).transpose(1, 2).contiguous()


def _check_keywords(
    module: nn.Module, mask: PackedMask, is_causal: bool | None, sliding_window: int | None
) -> None:
    """Eager attention follows the mask and flash-attn these keywords, so the two must agree."""
    if is_causal is not None and is_causal != mask.causal:
        raise refuse(module, f"is_causal={is_causal} contradicts the model's own mask")
    if sliding_window and mask.window is None and sliding_window < mask.batch_shape[1]:
        raise refuse(
            module, f"sliding_window={sliding_window} is missing from the model's own mask"
        )


def _check_rows_are_whole(module: nn.Module, mask: Tensor | None) -> None:
    """A layer that got no `PackedMask` cannot keep documents apart, so a row must hold just one."""
    call = model_call.current()
    if call is None:
        # A checkpointed layer was checked in its forward. A whole model that first runs in the
        # backward was not, and `make_mask` has refused it.
        if not torch_private.in_backward():
            raise refuse(module, UNSEEN_CALL)
    elif call.documents is not None and call.covers(getattr(module, "config", None)):
        if mask is not None:
            raise refuse(call.model, "it builds an attention mask of its own")
        if call.documents.packed or call.documents.padded:
            raise refuse(call.model, "it does not hand its mask to attention")
