"""The attention function."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packattn import api, parallel
from packattn.hf import hooks
from packattn.hf.masks import PackedMask
from packattn.hf.refusals import refuse

# Models pass their own arguments down to every layer. These do not bear on attention, or the hooks
# have read them already. Any other is refused.
_HARMLESS = frozenset(
    {
        *("position_ids", "cache_position", "seq_idx", "token_type_ids", "mm_token_type_ids"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        *("cache", "past_key_values", "use_cache", "deterministic"),
        *("labels", "shift_labels", "targets_in_document", "num_items_in_batch", "logits_to_keep"),
        *("output_hidden_states", "output_router_logits", "return_dict"),
    }
)


def attend(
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
) -> tuple[Tensor, None]:
    """From `[rows, heads, length, dim]` to `[rows, length, heads, dim]`, with no host sync."""
    for name, given in others.items():
        if given is not None and name not in _HARMLESS:
            raise refuse(module, f"attention was given {name!r}, which packattn cannot honour")
    if output_attentions:
        raise refuse(module, 'attention weights are never formed; output_attentions needs "eager"')
    hooks.note_attention()
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
    }
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(attention_mask, PackedMask):
        _check_agreement(module, attention_mask, q, k, is_causal, sliding_window)
        return _attend_documents(q, k, v, attention_mask, options), None

    _check_rows_are_whole(module, attention_mask)
    if attention_mask is not None:
        return _attend_masked(
            query, key, value, attention_mask, scaling, softcap, s_aux, dropout
        ), None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    q = q.expand(len(k), -1, -1, -1)
    rows = torch.arange(len(q) + 1, device=q.device, dtype=torch.int32)
    keys = None if k.shape[1] == q.shape[1] else rows * k.shape[1]
    options |= {"cu_seqlens_k": keys, "causal": causal, "window": window}
    return api.run(q, k, v, rows * q.shape[1], **options)[0], None


def _attend_documents(
    q: Tensor, k: Tensor, v: Tensor, mask: PackedMask, options: dict[str, Any]
) -> Tensor:
    layout, kept = mask.documents.layout, mask.documents.kept
    window = None if mask.reach < 0 else (mask.reach, mask.reach)
    options = options | {"causal": mask.causal, "window": window}
    if isinstance(layout, parallel.SplitLayout):
        out: Tensor = parallel.attention(q[0], k[0], v[0], layout, **options)
        return out[None]
    if kept is None:
        return api.run(q, k, v, layout, **options)[0]
    kept = kept.to(q.device)
    rows = q.shape[:2]
    q, k, v = (x.flatten(0, 1)[kept] for x in (q, k, v))
    out = api.run(q, k, v, layout, **options)[0]
    whole = out.new_zeros(rows.numel(), *out.shape[1:]).index_copy(0, kept, out)
    return whole.view(*rows, *out.shape[1:])


def _check_agreement(
    module: nn.Module,
    mask: PackedMask,
    q: Tensor,
    k: Tensor,
    is_causal: bool | None,
    sliding_window: int | None,
) -> None:
    """The mask decides, as for "eager". Flash kernels go by the keywords, so those must agree."""
    if not tuple(q.shape[:2]) == tuple(k.shape[:2]) == mask.shape_of_batch:
        raise refuse(module, "it attends over other tokens than those the model was given")
    if is_causal is not None and is_causal != mask.causal:
        raise refuse(module, f"is_causal={is_causal} contradicts the model's own mask")
    if sliding_window and mask.reach < 0 and sliding_window < q.shape[1]:
        raise refuse(
            module, f"sliding_window={sliding_window} is missing from the model's own mask"
        )


def _check_rows_are_whole(module: nn.Module, mask: Tensor | None) -> None:
    """A layer that got no `PackedMask` knows nothing of documents, so there must be none."""
    forward = hooks.running.forward
    if forward is None:
        if torch._C._current_graph_task_id() < 0:  # a recomputation was checked the first time
            raise refuse(
                module,
                "the model's hooks did not run, so its boundaries are unknown. Call model(...), "
                "not model.forward(...) or a single layer",
            )
    elif forward.documents is not None and forward.covers(getattr(module, "config", None)):
        if mask is not None:
            raise refuse(forward.model, "it builds an attention mask of its own")
        if forward.documents.packed or forward.documents.padded:
            raise refuse(forward.model, "it does not hand its mask to attention")


def _attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """A few queries over a cache, under transformers' own mask. There is nothing to pack."""
    mask = mask[..., : key.shape[2]]
    if softcap is None and sinks is None:
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )
        return out.transpose(1, 2).contiguous()
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    lowest = torch.finfo(scores.dtype).min
    scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout)
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous()
