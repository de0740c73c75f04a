"""The batch sampler: assigns packs to ranks and steps, and resumes on any number of ranks."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import Sampler

from packattn.packing.balance import match_by_cost
from packattn.packing.packer import Algorithm, Packer
from packattn.packing.packs import Packs
from packattn.packing.pieces import Integers, Lengths, check_integer

STATE_VERSIONS = (1, 2)  # 2 adds `earlier`, and is written only for an epoch that needs it


class _Stage(NamedTuple):
    """A part of an epoch that ran on one number of ranks."""

    world_size: int
    rows: int
    until: int  # the step of the epoch at which it stopped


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
    _earlier: Sequence[_Stage]  # of this epoch, before it resumed on these ranks
    _first_step: int  # of `_schedule`, which holds the packs that those stages left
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
        return self._first_step + len(self._schedule)

    def __iter__(self) -> Iterator[list[int]]:
        if self._earlier and not self._resume:  # the resumed epoch again, from its start
            self._deal(self._epoch)
        # Loaders make iterators that they never use, so only the first `next` clears `_resume`.
        self._step = self._resume
        return self._batches()

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Where the epoch stands. It is the same on every rank.

        A plain `DataLoader` with workers draws batches ahead of the training loop. With one, pass
        the `steps` of this epoch that the loop has taken, with any from before a resume.
        torchdata's loader needs no such help.
        """
        if steps is not None:
            steps = check_integer(steps, "steps", self._first_step, len(self))
        state = {
            "version": 1,
            "epoch": self._epoch,
            "step": self._step if steps is None else steps,
            "world_size": self._world_size,
            "rows": self._rows,
            "digest": self._digest,
        }
        if self._earlier:
            state |= {"version": 2, "earlier": [stage._asdict() for stage in self._earlier]}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, or raise if the packs would differ.

        With another `world_size` or `rows`, the packs that are left are dealt to the new ranks.
        `len()` is then the steps already taken plus those to come, until the next epoch.
        """
        if state.get("version") not in STATE_VERSIONS:
            raise ValueError(
                f"this sampler reads states of versions 1 to {STATE_VERSIONS[-1]}, "
                f"got version {state.get('version')!r}"
            )
        present, epoch = self._epoch, check_integer(state["epoch"], "the state's epoch", least=0)
        packs = self.packs if epoch == present else self._packer.deal(self._seed, epoch)
        stages = [_Stage(**stage) for stage in state.get("earlier", ())]
        stages.append(_Stage(state["world_size"], state.get("rows", self._rows), state["step"]))
        schedule, first_step = self._schedule_after(stages[:-1], stages[-1][:2], packs, epoch)
        if state["digest"] != _digest_of(packs, schedule, stages[-1].rows):
            raise ValueError(
                "the state was saved for other packs, so resuming would repeat some documents and "
                "skip others. The lengths, an option, or the version of packattn, NumPy or HiGHS "
                "has changed. Start the next epoch with set_epoch instead"
            )
        last_step = first_step + len(schedule)
        step = check_integer(state["step"], "the state's step", first_step, last_step)
        if step == last_step and present > epoch:
            self._deal(present)  # torchdata loads late, after the loop has moved on
            return
        if stages[-1][:2] == (self._world_size, self._rows) or step == 0:
            stages.pop()
        self._deal(epoch, stages, packs)
        self._step = self._resume = step

    def _batches(self) -> Iterator[list[int]]:
        start, self._resume = self._resume, 0
        packs = self.packs
        for step, batch in enumerate(self._schedule[start - self._first_step :, self._rank], start):
            self._step = step + 1
            yield [index for pack in batch.tolist() if pack < len(packs) for index in packs[pack]]

    def _deal(self, epoch: int, earlier: Sequence[_Stage] = (), packs: Packs | None = None) -> None:
        self._epoch, self._step, self._resume, self._earlier = epoch, 0, 0, earlier
        self.packs = self._packer.deal(self._seed, epoch) if packs is None else packs
        shape = self._world_size, self._rows
        self._schedule, self._first_step = self._schedule_after(earlier, shape, self.packs, epoch)
        self._digest = _digest_of(self.packs, self._schedule, self._rows)

    def _schedule_after(
        self, earlier: Sequence[_Stage], shape: tuple[int, int], packs: Packs, epoch: int
    ) -> tuple[Integers, int]:
        """The packs that `earlier` left, as `[steps, world_size, rows]`, and their first step."""
        costs = packs._sums(power=2)

        def deal(left: Integers, world_size: int, rows: int) -> Any:
            spare = np.arange(-len(left) % (world_size * rows)) + len(packs)  # these are empty
            batches = np.concatenate([left, spare]).reshape(-1, rows)
            if world_size == 1 or self._in_order:
                return batches.reshape(-1, world_size, rows)
            batch_costs = np.pad(costs[left], (0, len(spare))).reshape(-1, rows).sum(1, dtype=float)
            return batches[match_by_cost(batch_costs, world_size, (self._seed, epoch, 1))]

        left, first_step = np.arange(len(packs)), 0
        for world_size, rows, until in earlier:
            untaken = deal(left, world_size, rows)[until - first_step :]
            left, first_step = np.sort(untaken[untaken < len(packs)]), until
        return deal(left, *shape), first_step


def _digest_of(packs: Packs, schedule: Integers, rows: int) -> str:
    digest = hashlib.sha256(str(rows).encode())
    for part in (packs._members, packs._offsets, packs._order, schedule[:, :, 0] // rows):
        digest.update(part.tobytes())
    for column in (packs._pieces.lengths, packs._pieces.documents):
        digest.update(b"" if column is None else column.tobytes())
    return digest.hexdigest()[:16]
