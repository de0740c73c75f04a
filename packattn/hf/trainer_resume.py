"""Saves the sampler's place in each checkpoint, and refuses a resume that would lose it.

`Trainer` finds its place by counting steps. That is right only if the packs are the same as before.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from packattn.packing import PackedBatchSampler
from packattn.packing.examples import Example

STATE_VERSION = 1
_SAMPLED_ROWS = 256
_ROWS = "per_device_train_batch_size"
_OTHER_CAUSES = (
    "the data, the capacity or the batching has changed, or an earlier epoch was cut short or "
    "started again"
)


class PackedLoader(DataLoader[Any]):
    """`Trainer` tells the loader the epoch, and the sampler needs it to pack anew.

    Attributes:
        settings: What decides the documents of each step, under the names that users know.
        counts_padding: Whether the packs were planned with the rows' padding in their lengths.
        make_sampler: Gives the sampler for a batch size.
    """

    batch_sampler: PackedBatchSampler
    settings: dict[str, Any]
    counts_padding: bool
    make_sampler: Callable[..., PackedBatchSampler]

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


def tokens_digest(read: Callable[[int], Example], rows: int) -> str | None:
    """Of rows spread over the data set, since its lengths may not show a shuffle.

    None if reading them again gives other tokens, as under random augmentation.
    """
    indices = np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS)).round().astype(int).tolist()
    digests = set()
    for _ in range(2):
        digest = hashlib.sha256()
        for index in indices:
            digest.update(read(index).ids.tobytes())
        digests.add(digest.hexdigest()[:16])
    return digests.pop() if len(digests) == 1 else None


class PackedSamplerState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """`Trainer` writes `state()` into `trainer_state.json` under this class's name."""

    _loader: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loader, self._progress = kwargs["train_dataloader"], state
        state.stateful_callbacks[type(self).__name__] = {}  # an older checkpoint has no such key

    def state(self) -> dict[str, Any]:
        if not isinstance(self._loader, PackedLoader):
            return {}
        sampler = self._loader.batch_sampler
        # The sampler runs ahead of the optimiser, so the place comes from the trainer's epoch.
        done = min(max((self._progress.epoch or 0) - sampler.state_dict()["epoch"], 0), 1)
        return {
            "version": STATE_VERSION,
            "sampler": sampler.state_dict(steps=round(done * len(sampler))),
            "settings": self._loader.settings,
            "counts_padding": self._loader.counts_padding,
        }


class Checkpoint:
    """The place in the data at which a checkpoint was saved.

    Attributes:
        counts_padding: packattn 0.1.0 saved no state, and took a `datasets.Dataset`'s padding for
            tokens. A run that began so has to keep its packs.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._progress = TrainerState.load_from_json(Path(folder, TRAINER_STATE_NAME))
        self._saved = saved = self._progress.stateful_callbacks.get(PackedSamplerState.__name__)
        if saved and saved.get("version") != STATE_VERSION:
            raise ValueError(
                f"{folder} holds a sampler state of version {saved.get('version')!r}, and this "
                f"packattn reads version {STATE_VERSION}. Upgrade packattn"
            )
        self.counts_padding: bool = saved["counts_padding"] if saved else True

    def check(self, loader: PackedLoader) -> None:
        """Raises unless the batches that `Trainer` will skip are those already trained on."""
        progress, saved, now = self._progress, self._saved, loader.settings
        before = saved["settings"] if saved else {_ROWS: progress.train_batch_size}
        known = [key for key in now if before.get(key) is not None and now[key] is not None]
        changed = [key for key in known if before[key] != now[key]]

        sampler, accumulation = loader.batch_sampler, now["gradient_accumulation_steps"]
        epoch, steps = divmod(progress.global_step, max(math.ceil(len(sampler) / accumulation), 1))
        batches = steps * accumulation
        if batches and _ROWS in changed and now["world_size"] == 1:
            # One process takes the packs in the same order, however they are batched.
            sampler = loader.make_sampler(rows=before[_ROWS])
            batches = batches * now[_ROWS] / before[_ROWS]
        place = epoch + batches / max(len(sampler), 1)
        same = math.isclose(progress.epoch or 0, place, rel_tol=1e-12)
        if same and batches == 0:
            return  # between epochs, where any packs will do
        if same and saved:
            sampler.set_epoch(epoch)
            same = sampler.state_dict(steps=round(batches)) == saved["sampler"]
        if not same or "train_dataset" in changed:
            causes = "; ".join(f"{key} was {before[key]!r} and is {now[key]!r}" for key in changed)
            raise ValueError(
                f"resuming from {self._folder} would repeat some documents and skip others: "
                f"{causes or _OTHER_CAUSES}. Restore that, or set ignore_data_skip=True to start "
                "an epoch from its beginning"
            )
        if not saved:
            warnings.warn(
                f"{self._folder} holds no sampler state, so the resume could not be fully checked. "
                "Each document is seen once only if the data, the capacity, the seed and the "
                "number of processes are as they were",
                stacklevel=2,
            )
