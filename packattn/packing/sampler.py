"""The batch sampler: assigns packs to ranks and steps, and resumes in mid-epoch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from torch.utils.data import Sampler

from packattn.packing.packer import Algorithm, Packer
from packattn.packing.packs import Packs
from packattn.packing.pieces import Lengths, check_integer

STATE_VERSION = 1

# Batches are matched by cost only among this many steps. Sorting a whole epoch would fill each
# step with documents of one length.
_WINDOW = 64


class PackedBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields the documents of one pack at each step.

    Over all ranks, each document appears once an epoch. Every rank takes `len(sampler)` steps: one
    that runs short gets `[]`, which `Collator` turns into a batch of zero weight. Packs of like
    attention cost share a step. Ranks never communicate, so give each the same lengths and seed.

    Args:
        lengths, capacity, algorithm, max_documents: As for `pack`.
        rank, world_size: This process's place among those that share the data.
        seed: With the epoch, decides the shuffle.
        rows: How many packs make one batch. Their documents come one pack after another.
        overlong: "error", "drop" or "truncate". For "truncate", tell the `Collator` too.

    Attributes:
        packs: The present epoch's packs, of all ranks, with their efficiency and losses.
    """

    packs: Packs
    _epoch: int
    _step: int  # batches yielded in this epoch
    _resume: int  # where the next iteration starts
    _digest: str  # of everything that decides the epoch's batches

    def __init__(
        self,
        lengths: Lengths,
        capacity: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        rows: int = 1,
        algorithm: Algorithm = "best",
        max_documents: int | None = None,
        overlong: Literal["error", "drop", "truncate"] = "error",
    ) -> None:
        self._world_size = check_integer(world_size, "world_size")
        self._rank = check_integer(rank, "rank", least=0, most=self._world_size - 1)
        self._seed = check_integer(seed, "seed", least=0)
        self._rows = check_integer(rows, "rows")
        if str(overlong) == "split":
            raise ValueError(
                "an index cannot name part of a document, so a sampler cannot split. Split first, "
                "with `packattn pack --overlong split --out DIR`, or use PackedStream"
            )
        self._in_order = algorithm == "sequential"
        self._packer = Packer(lengths, capacity, algorithm, max_documents, overlong)
        self._deal(epoch=0)

    def set_epoch(self, epoch: int) -> None:
        """Shuffle for this epoch. If it is already the present one, a loaded position is kept."""
        if check_integer(epoch, "epoch", least=0) != self._epoch:
            self._deal(int(epoch))

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[list[int]]:
        # Loaders make iterators that they never use, so only the first `next` clears `_resume`.
        self._step = self._resume
        return self._batches()

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Where the epoch stands. It is the same on every rank.

        A plain `DataLoader` with workers draws batches ahead of the training loop. With one, pass
        the `steps` of this epoch that the loop has taken. torchdata's loader needs no such help.
        """
        step = self._step if steps is None else check_integer(steps, "steps", 0, len(self))
        return {
            "version": STATE_VERSION,
            "epoch": self._epoch,
            "step": step,
            "world_size": self._world_size,
            "digest": self._digest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, or raise if the packs would differ."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"this sampler reads states of version {STATE_VERSION}, "
                f"got version {state.get('version')!r}"
            )
        if state["world_size"] != self._world_size:
            raise ValueError(
                f"the state was saved with world_size={state['world_size']}, and cannot resume "
                f"with {self._world_size}. Start the next epoch with set_epoch instead"
            )
        present = self._epoch
        self.set_epoch(state["epoch"])
        if state["digest"] != self._digest:
            self.set_epoch(present)
            raise ValueError(
                "the state was saved for other packs, so resuming would repeat some documents and "
                "skip others. The lengths, an option, or the version of packattn, NumPy or HiGHS "
                "has changed. Start the next epoch with set_epoch instead"
            )
        self._step = self._resume = check_integer(state["step"], "the state's step", 0, len(self))
        if self._step == len(self) and present > self._epoch:
            self.set_epoch(present)  # torchdata loads late, after the loop has moved on

    def _batches(self) -> Iterator[list[int]]:
        start, self._resume = self._resume, 0
        packs, rows = self.packs, self._rows
        for step, batch in enumerate(self._schedule[start:, self._rank], start):
            self._step = step + 1
            yield [index for pack in packs[batch * rows : (batch + 1) * rows] for index in pack]

    def _deal(self, epoch: int) -> None:
        self._epoch, self._step, self._resume = epoch, 0, 0
        self.packs = packs = self._packer.deal(self._seed, epoch)
        steps = -(-len(packs) // (self._rows * self._world_size))
        costs = np.zeros(steps * self._world_size * self._rows)
        costs[: len(packs)] = packs._sums(power=2)
        costs = costs.reshape(-1, self._rows).sum(axis=1)

        # Batch `b` is the packs from `b * rows` on, so those past the last pack are empty.
        self._schedule = np.arange(len(costs)).reshape(steps, self._world_size)
        if self._world_size > 1 and not self._in_order:
            window = np.arange(len(costs)) // (_WINDOW * self._world_size)
            matched = np.lexsort((costs, window)).reshape(steps, self._world_size)
            generator = np.random.default_rng((self._seed, epoch, 1))
            self._schedule = generator.permuted(generator.permutation(matched), axis=1)

        digest = hashlib.sha256(str(self._rows).encode())
        for part in (packs._members, packs._offsets, packs._order, self._schedule):
            digest.update(part.tobytes())
        for column in (packs._pieces.lengths, packs._pieces.documents):
            digest.update(b"" if column is None else column.tobytes())
        self._digest = digest.hexdigest()[:16]
