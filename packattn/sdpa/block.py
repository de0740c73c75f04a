"""The record of one `packed` block: the attention that it rerouted, and any that bypassed it."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from packattn.layout import Layout, segments_of


class Bypass(NamedTuple):
    """Attention that was not rerouted."""

    what: str  # what it was, and what to do about it
    # bool [rows, length]: whether each token attends to the one before it. Attention that knows
    # nothing of the documents does so at every boundary, whatever its window.
    sees_previous: Tensor
    # bool []: whether it may be no attention at all, as a softmax over classes or experts is not.
    is_doubtful: Tensor | None = None


class Block:
    def __init__(self, layout: Layout, backend: str) -> None:
        self.layout, self.backend = layout, backend
        shape = segments_of(layout).shape
        self.tokens = None if shape is None else math.prod(shape)
        self.row_lengths: set[int] = set()  # of the rerouted calls
        self.bypasses: list[Bypass] = []
        self.regions: WeakSet[object] = WeakSet()  # checkpoints that will recompute within it
        self.thread = threading.current_thread()
        self._moved: dict[torch.device, Layout] = {}
        # Names the block in a compiled graph. An integer would be compiled in as a constant.
        self.handle = torch.tensor(number := next(_handles), device="cpu")
        _by_handle[number] = self

    @staticmethod
    def find(handle: Tensor) -> Block | None:
        return _by_handle.get(int(handle))

    def layout_on(self, device: torch.device) -> Layout:
        if device not in self._moved:
            self._moved[device] = self.layout.to(device)
        return self._moved[device]

    def note_rerouted(self, rows: int, length: int) -> None:
        if self.tokens not in (None, rows * length):
            raise ValueError(
                f"this packattn.packed block is for {self.tokens} tokens, but an attention call "
                f"in it has {rows * length}. Run other inputs, such as an image encoder's, "
                "outside it"
            )
        self.tokens = rows * length
        self.row_lengths.add(length)

    def check(self) -> None:
        """Raises unless the documents were kept apart. It syncs only if there was a bypass."""
        if not self.row_lengths:
            instead = f" It ran {self.bypasses[0].what}." if self.bypasses else ""
            raise RuntimeError(
                "nothing in this packattn.packed block called "
                "torch.nn.functional.scaled_dot_product_attention, so its documents were not kept "
                "apart. Make the model call it, in this thread, or call packattn.attention."
                + instead
            )
        for bypass in self.bypasses:
            rows, length = bypass.sees_previous.shape
            has_all_tokens = rows * length == self.tokens
            if not (has_all_tokens or length in self.row_lengths):
                continue  # attention over other tokens, such as an image encoder's
            if not self._crosses_a_boundary(bypass.sees_previous):
                continue
            # Four images of 64 patches look the same as four windows of a row of 256.
            has_our_rows = rows == 1 or length in self.row_lengths
            if has_our_rows and not (bypass.is_doubtful and (has_all_tokens or rows == 1)):
                raise RuntimeError(
                    f"documents were mixed in this packattn.packed block, by {bypass.what}"
                )
            warnings.warn(
                f"documents may have been mixed in this packattn.packed block, by {bypass.what}. "
                "Its size fits the pack's, perhaps by chance. packattn.verify can tell",
                stacklevel=2,
            )

    def _crosses_a_boundary(self, sees_previous: Tensor) -> bool:
        rows, length = sees_previous.shape
        if not (self.tokens and rows):
            return False
        layout = self.layout_on(sees_previous.device)
        real = segments_of(layout).locate_tokens(self.tokens)[2].view(-1, length)
        starts = (layout.position_ids(self.tokens).view(-1, length).diff() != 1) & real[:, 1:]
        # The heads may be folded into the rows, or the call may have had only some of the rows.
        groups = len(starts) if rows % len(starts) == 0 else 1
        return bool((sees_previous.reshape(groups, -1, length).any(1)[:, 1:] & starts).any())


_handles = itertools.count()
_by_handle: WeakValueDictionary[int, Block] = WeakValueDictionary()
open_blocks: list[Block] = []  # of all threads, the innermost last


def note_bypass(bypass: Bypass) -> None:
    """A thread with no block may be working for any that is open, as DataParallel's threads do."""
    blocks = list(open_blocks)
    if own := [block for block in blocks if block.thread is threading.current_thread()]:
        own[-1].bypasses.append(bypass)
        return
    what = (
        "attention in another thread, which the block does not reach. Enter packattn.packed in "
        "that thread too, or keep its work out of the block"
    )
    for block in blocks:
        block.bypasses.append(bypass._replace(what=what))
