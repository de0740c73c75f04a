"""A loss that does not depend on how documents were divided among packs, batches and ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from packattn import tree as trees
from packattn.layout import Layout, segments_of
from packattn.offsets import check_offsets
from packattn.packing import shifted
from packattn.packing.documents import pool
from packattn.packing.examples import IGNORE
from packattn.packing.pieces import check_choice

Average: TypeAlias = Literal["token", "document"]
Batch: TypeAlias = Mapping[str, Any]


def token_losses(
    logits: Tensor, labels: Tensor, *, shift: bool = True, layout: Layout | None = None
) -> Tensor:
    """The cross entropy of each label, in at least float32, and 0 where the label is -100.

    With `shift`, the logits at one token predict the label of the next. The result always lines up
    with `labels`.

    A tree needs `layout`, so that each segment's first label is predicted by its parent's last
    token. Only the targets of `layout.target_indices()` then have a loss: not padding, a document's
    first token, or one that its source sees in a bidirectional segment. A layout on a GPU syncs.
    """
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits must be {[*labels.shape, 'classes']} to match the labels, "
            f"got {list(logits.shape)}"
        )
    labels = labels.to(logits.device)
    if not shift:
        if layout is not None:
            raise ValueError("layout says which token predicts each label, so it needs shift=True")
        return _cross_entropy(logits, labels)
    if layout is None:
        return shifted.mark(_next_token_losses(logits, labels))

    labels = _only_targets(labels, layout)
    sources, targets = layout.target_indices()
    apart = sources != targets - 1  # the first token of each child but a segment's first
    sources, targets = (index[apart].to(logits.device) for index in (sources, targets))
    logits, flat = logits.flatten(0, -2), labels.flatten()
    losses = _next_token_losses(logits, flat.index_fill(0, targets, IGNORE))
    if len(targets):
        losses = losses.index_copy(0, targets, _cross_entropy(logits[sources], flat[targets]))
    return losses.view(labels.shape)


def _next_token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Moving the labels, not the logits, saves a copy of the logits."""
    return _cross_entropy(logits, F.pad(labels[..., 1:], (0, 1), value=IGNORE)).roll(1, -1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(wide, labels.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(labels.shape)


def _only_targets(labels: Tensor, layout: Layout) -> Tensor:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
    segments, tokens = segments_of(layout), labels.numel()
    check_offsets(segments.cu_seqlens, segments.seqused, tokens, tokens, "cu_seqlens")
    is_target = segments.find_targets(tokens).view(labels.shape)
    return labels.masked_fill(~is_target.to(labels.device), IGNORE)


class StepLoss:
    """The loss of one optimiser step, taken one batch at a time.

    Call `backward` on each batch's loss as it is, with no division by the number of batches. The
    gradient is then that of all the step's documents, on all ranks, in one unpacked batch. A step
    with no target has a loss of 0.

    Args:
        batches: All of this rank's batches for the step, from `Collator` or `split_batch`.
            One with shared prefixes or a tree holds its `Layout` as "layout".
        average: "token" weighs every target alike. "document" takes each document's mean, and then
            the mean over the documents that have a target. In a tree, those are its paths.
        shift: False for labels that the logits at the same token predict.
        group: The ranks whose gradients are averaged, as DDP and FSDP do. The default is all of
            them, if `torch.distributed` is initialised. Each has to build its `StepLoss`, which
            takes one all-reduce. Losses are scaled up by their number, so log the ranks' mean.

    Attributes:
        count: The targets, or the documents that have one, in the step on all ranks.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        *,
        average: Average = "token",
        shift: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        check_choice(average, "average", ("token", "document"))
        if not isinstance(batches, Sequence) or not batches:
            raise TypeError("batches must be a list of the step's batches, with at least one")
        self._average, self._shift = average, shift
        self.count = torch.stack([self._shares(batch).sum() for batch in batches]).sum()
        self._ranks = 1
        if dist.is_available() and dist.is_initialized():
            if self.count.device.type == "cpu" and "cpu:" not in dist.get_backend_config(group):
                self.count = self.count.to(torch.accelerator.current_accelerator())
            dist.all_reduce(self.count, group=group)
            self._ranks = dist.get_world_size(group)
        self.count = self.count.round()

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        """This batch's part of the step's cross entropy.

        `logits` is `[rows, length, classes]`, or `[documents, classes]` for labels of documents.
        """
        labels, shift = self._labels(batch)
        layout = _tree_layout(batch) if shift else None
        losses = token_losses(logits, labels, shift=shift, layout=layout)
        return (losses * self.weights(batch).to(losses)).sum()

    def weights(self, batch: Batch) -> Tensor:
        """The weight of each label, for a loss of your own: `(losses * weights).sum()`."""
        shares = self._shares(batch)
        return shares * self._ranks / self.count.to(shares.device).clamp(min=1)

    def _shares(self, batch: Batch) -> Tensor:
        """Weights that add up to 1 for each thing that is averaged over."""
        labels, shift = self._labels(batch)
        precise = torch.float32 if labels.device.type == "mps" else torch.float64
        targets = labels != IGNORE
        if _of_documents(batch):
            return (targets.flatten(1).any(1) if labels.ndim > 1 else targets).to(precise)
        layout = _tree_layout(batch)
        if shift and layout is not None:
            targets = _only_targets(labels, layout) != IGNORE
        elif shift:
            targets[..., 0] = False
        if self._average == "token":
            return targets.to(precise)
        counts: Tensor | None = batch.get("targets_in_document")  # which may span ranks
        if counts is None:
            if "seq_idx" not in batch and layout is not None:
                if "shift_labels" in batch:
                    raise ValueError(
                        "shift_labels give a token one label, where a fork of a tree has one for "
                        "each child. For average='document', give labels"
                    )
                return _shares_along_paths(targets.to(precise), layout)
            if "seq_idx" not in batch:
                raise ValueError("average='document' needs seq_idx, which Collator gives")
            counts = targets_in_document(targets, batch["seq_idx"])
        return targets.to(precise) / counts.clamp(min=1)

    def _labels(self, batch: Batch) -> tuple[Tensor, bool]:
        """The labels, and whether they are still to be shifted."""
        if "shift_labels" not in batch:
            return batch["labels"], self._shift and not _of_documents(batch)
        if not self._shift:
            raise ValueError("shift=False cannot be honoured for a batch that has shift_labels")
        return batch["shift_labels"], False


def targets_in_document(targets: Tensor, seq_idx: Tensor) -> Tensor:
    """For each token, how many targets its document has."""
    # Renumbered by runs, so that numbers may restart in each row and skip empty documents.
    starts = F.pad(seq_idx.diff() != 0, (1, 0), value=True)
    document = starts.flatten().cumsum(0) - 1
    counts = torch.zeros_like(document).index_add(0, document, targets.flatten().long())
    return counts[document].view(targets.shape)


def _shares_along_paths(targets: Tensor, layout: Layout) -> Tensor:
    """A target weighs what its copies would, with each root-to-leaf path a document."""
    layout, flat = layout.to(targets.device), targets.flatten()
    segments = segments_of(layout)
    assert segments.tree is not None
    counts = pool(flat, layout, "sum", along_paths=True)
    shares = trees.sum_subtrees(segments.tree, trees.is_leaf(segments.tree) / counts.clamp(min=1))
    segment = segments.locate_tokens(len(flat))[0]
    return targets * F.pad(shares, (0, 1))[segment].view(targets.shape)


def _tree_layout(batch: Batch) -> Layout | None:
    layout = batch.get("layout")
    is_tree = isinstance(layout, Layout) and segments_of(layout).tree is not None
    return layout if is_tree else None


def _of_documents(batch: Batch) -> bool:
    if "labels" not in batch or "input_ids" not in batch:
        return False
    return bool(batch["labels"].shape != batch["input_ids"].shape)
