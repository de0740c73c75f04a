"""One `Layout` from whatever a batch says about its documents.

Offsets or a layout are taken as they are, with no sync. Otherwise a document starts wherever the
position ids, `seq_idx` or the segment ids in the attention mask say that one does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.layout import Layout, build_layout, segments_of
from packattn.offsets import check_offsets, require
from packattn.parallel import SplitLayout

EXPLICIT = ("layout", "cu_seq_lens_q")


class Documents(NamedTuple):
    layout: Layout | SplitLayout
    packed: bool  # a row may hold several documents
    padded: bool = False
    # If padding lies inside a document, the layout covers only these tokens of the flat batch.
    kept: Tensor | None = None

    def position_ids(self, rows: int, length: int) -> Tensor:
        if isinstance(self.layout, SplitLayout):
            whole = self.layout.layout.position_ids(sum(self.layout.sizes))
            return self.layout.shard(whole)[None]
        if self.kept is None:
            return self.layout.position_ids(rows * length).view(rows, length)
        positions = self.layout.position_ids(len(self.kept))
        return positions.new_zeros(rows * length).index_copy(0, self.kept, positions).view(rows, -1)


def find_documents(
    arguments: Mapping[str, Any], rows: int, length: int, device: torch.device
) -> Documents:
    mask, seq_idx = (
        _per_token(arguments.get(name), name, rows, length, device)
        for name in ("attention_mask", "seq_idx")
    )
    if (layout := arguments.get("layout")) is not None:
        return _given(layout, mask, rows, length, device)
    if arguments.get("cu_seq_lens_q") is not None:
        layout = _from_offsets(arguments, seq_idx, rows, length, device)
        if mask is None:
            return Documents(layout, packed=True)
        tokens = torch.arange(rows * length, device=device, dtype=torch.int32)
        slots = torch.searchsorted(segments_of(layout).cu_seqlens, tokens, right=True).view(
            rows, length
        )
        return _from_tokens(mask, slots, None)._replace(packed=True)
    if arguments.get("cu_seq_lens_k") is not None:
        raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q")

    positions = _per_token(text_positions(arguments), "position_ids", rows, length, device)
    if mask is None and seq_idx is None and positions is None:
        return Documents(build_layout(torch.arange(rows + 1, device=device) * length), packed=False)
    if mask is None:
        mask = torch.ones(rows, length, dtype=torch.bool, device=device)
    return _from_tokens(mask, seq_idx, positions)


def text_positions(arguments: Mapping[str, Any]) -> Tensor | None:
    positions: Tensor | None = arguments.get("position_ids")
    if positions is None or positions.ndim < 3:
        return positions
    if len(positions) == 4:  # transformers' convention: text, then time, height and width
        return positions[0]
    raise ValueError(
        f"position_ids of shape {list(positions.shape)} have several axes, which do not show "
        "where documents start. Pass cu_seq_lens_q or layout as well"
    )


def _per_token(values: Any, name: str, rows: int, length: int, device: torch.device) -> Any:
    if values is None:
        return None
    if list(values.shape) not in ([rows, length], [1, length], [length]):
        raise ValueError(f"{name} must be [{rows}, {length}], got {list(values.shape)}")
    return values.to(device).expand(rows, length)


def _given(layout: Any, mask: Any, rows: int, length: int, device: torch.device) -> Documents:
    if isinstance(layout, SplitLayout):
        if (rows, length) != (1, layout.sizes[layout.rank]):
            raise ValueError(
                f"this rank's part of the pack is [1, {layout.sizes[layout.rank]}], but the model "
                f"was given [{rows}, {length}]"
            )
    elif not isinstance(layout, Layout):
        raise TypeError(f"layout must be a packattn.Layout, got {type(layout).__name__}")
    elif (shape := segments_of(layout).shape) and shape not in ((rows, length), (rows * length,)):
        raise ValueError(f"the layout is for {list(shape)}, not [{rows}, {length}]")
    if mask is not None:
        require(
            (mask == 1).flatten(),
            "with a layout, attention_mask must be all ones; put the padding in the layout",
        )
    return Documents(layout.to(device), packed=True)


def _from_offsets(
    arguments: Mapping[str, Any], seq_idx: Any, rows: int, length: int, device: torch.device
) -> Layout:
    queries, keys = arguments["cu_seq_lens_q"], arguments.get("cu_seq_lens_k")
    offsets = segments_of(Layout.from_cu_seqlens(queries)).cu_seqlens
    check_offsets(offsets, None, rows * length, length, "cu_seq_lens_q")
    require(
        offsets[-1:] == rows * length,
        f"cu_seq_lens_q must end at the batch's {rows} x {length} tokens, padding included",
    )
    if keys is not None and keys is not queries:
        keys = torch.as_tensor(keys, device=offsets.device)
        same = keys == offsets if keys.shape == offsets.shape else torch.tensor([False])
        require(same, "cu_seq_lens_k must equal cu_seq_lens_q")
    offsets, used = offsets.to(device), None
    if seq_idx is not None and rows * length:  # its -1 marks padding, which is then skipped
        used = offsets.diff() * (seq_idx.flatten()[offsets[:-1].clamp(max=rows * length - 1)] >= 0)
    return build_layout(offsets, used, torch.Size((rows, length)))


def _from_tokens(mask: Tensor, numbers: Tensor | None, positions: Tensor | None) -> Documents:
    """Each real token is compared with the real token before it, across any padding between."""
    require((mask >= 0).flatten(), "attention_mask must not be negative; 0 marks padding")
    real = mask != 0 if numbers is None else (mask != 0) & (numbers >= 0)
    index = torch.arange(mask.shape[1], device=mask.device)
    previous = F.pad(torch.where(real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    follows, before = real & (previous >= 0), previous.clamp(min=0)

    restarts = mask != mask.gather(1, before)
    if numbers is not None:
        restarts |= numbers != numbers.gather(1, before)
    if positions is not None:
        step = positions - positions.gather(1, before)
        restarts |= (step != 1) & (step != index - previous)  # padding may or may not be counted
    continues = follows & ~restarts
    facts = [follows & restarts, ~real, continues & (index - previous > 1)]
    packed, padded, holes = torch.stack([fact.any() for fact in facts]).tolist()

    ids = (real & ~continues).flatten().cumsum(0).view(real.shape) * real
    if not holes:
        return Documents(Layout.from_segment_ids(ids), packed, padded)
    kept = real.flatten().nonzero()[:, 0]
    return Documents(Layout.from_segment_ids(ids.flatten()[kept]), packed, padded, kept)
