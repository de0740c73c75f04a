"""Saves the sampler's place in each checkpoint, and refuses a resume that would lose it.

`Trainer` finds its place by counting steps, which is right only if the batches are as before. After
a change of ranks or batch size, and for a stream, the saved state gives the place instead.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from packattn.hf.trainer_stream import STATE_FILE, StreamLoader
from packattn.packing import PackedBatchSampler
from packattn.packing.examples import Example

STATE_VERSION = 1
_SAMPLED_ROWS = 256
_ROWS = "per_device_train_batch_size"
_BATCHING = {"world_size", _ROWS, "gradient_accumulation_steps"}
_OTHER_CAUSES = (
    "the data, the capacity or the batching has changed, or an earlier epoch was cut short or "
    "started again"
)


class Start(NamedTuple):
    """Where a resumed run goes on, when its step does not say."""

    step: int  # of the optimiser
    epoch: int
    done: float  # the share of that epoch
    batches: int | None  # left in it, if that is known

    def run_length(self, args: Any, steps_in_an_epoch: int) -> tuple[int, int]:
        """The epochs and the steps of the whole run, whose past steps were of another size."""
        assert self.batches is not None
        left = math.ceil(self.batches / args.gradient_accumulation_steps)
        if args.max_steps > 0:
            later = math.ceil(max(args.max_steps - self.step - left, 0) / steps_in_an_epoch)
            return self.epoch + 1 + later, args.max_steps
        epochs = args.num_train_epochs - self.epoch
        steps = math.ceil(left * (max(min(epochs, 1) - self.done, 0) / (1 - self.done)))
        steps += math.ceil(max(epochs - 1, 0) * steps_in_an_epoch)
        return math.ceil(args.num_train_epochs) if steps else self.epoch, self.step + steps

    def corrected(self, epochs: float) -> float:
        """`TrainerState.epoch`, which `Trainer` counts as if this were the epoch's start."""
        if not self.epoch < epochs <= self.epoch + 1:
            return epochs
        if self.batches is None:
            return epochs + self.done
        return self.epoch + 1 - (self.epoch + 1 - epochs) * (1 - self.done)


class PackedLoader(DataLoader[Any]):
    """`Trainer` tells the loader the epoch, and the sampler needs it to pack anew.

    Attributes:
        settings: What decides the documents of each step, under the names that users know.
        counts_padding: Whether the packs were planned with the rows' padding in their lengths.
        start: Where a resumed run went on. The callback finds it here, since `Trainer` may build
            callbacks anew.
        began: When the run first did, which is the time that its chat template sees.
        make_sampler: Gives the sampler for a batch size.
    """

    batch_sampler: PackedBatchSampler
    settings: dict[str, Any]
    counts_padding: bool
    start: Start | None = None
    began: datetime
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
        self._corrected = state.global_step
        state.stateful_callbacks[type(self).__name__] = {}  # an older checkpoint has no such key

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._correct_epoch()

    def _correct_epoch(self) -> None:
        """Once a step. A callback that comes before this one may save a checkpoint."""
        start = getattr(self._loader, "start", None)
        if start is not None and self._progress.global_step != self._corrected:
            self._progress.epoch = start.corrected(self._progress.epoch)
            self._corrected = self._progress.global_step

    def state(self) -> dict[str, Any]:
        self._correct_epoch()
        if not isinstance(self._loader, (PackedLoader, StreamLoader)):
            return {}
        about = {"version": STATE_VERSION, "began": self._loader.began.isoformat()}
        if isinstance(self._loader, StreamLoader):
            return about  # its place has a file of its own
        sampler = self._loader.batch_sampler
        # The sampler runs ahead of the optimiser, so the place comes from the trainer's epoch.
        done = min(max((self._progress.epoch or 0) - sampler.state_dict()["epoch"], 0), 1)
        return about | {
            "sampler": sampler.state_dict(steps=round(done * len(sampler))),
            "settings": self._loader.settings,
            "counts_padding": self._loader.counts_padding,
            "rebatched": self._loader.start is not None,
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
        self.counts_padding: bool = saved.get("counts_padding", False) if saved else True
        self.began = datetime.fromisoformat(saved["began"]) if "began" in (saved or ()) else None

    def resume(self, loader: Any) -> Start | None:
        """Raises unless each document will be seen once. None leaves the place to `Trainer`."""
        if not isinstance(loader, (PackedLoader, StreamLoader)):
            return None
        folder, saved, progress = Path(self._folder), self._saved, self._progress
        if (was_stream := (folder / STATE_FILE).exists()) != isinstance(loader, StreamLoader):
            cause = "was iterable" if was_stream else f"is iterable, and there is no {STATE_FILE}"
            raise self._refusal(f"train_dataset {cause}")
        if isinstance(loader, StreamLoader):
            try:
                epoch = loader.resume(folder)
            except ValueError as error:
                raise self._refusal(str(error)) from error
            start = Start(progress.global_step, epoch, max((progress.epoch or 0) - epoch, 0), None)
        elif saved and (saved.get("rebatched") or _BATCHING & self._changes(loader).keys()):
            start = self._rebatch(loader)
        else:
            self._check_steps(loader)
            return None
        loader.start = start
        return start

    def _rebatch(self, loader: PackedLoader) -> Start:
        progress, sampler = self._progress, loader.batch_sampler
        epoch, done = divmod(progress.epoch or 0, 1)
        if not done:  # between epochs, where any packs will do
            return Start(progress.global_step, int(epoch), 0, len(sampler))
        changes = {key: x for key, x in self._changes(loader).items() if key not in _BATCHING}
        state = {"rows": self._saved["settings"][_ROWS]} | self._saved["sampler"]
        try:
            sampler.load_state_dict(state)
        except ValueError:
            raise self._refusal("; ".join(changes.values())) from None
        if "train_dataset" in changes:
            raise self._refusal(changes["train_dataset"])
        step = state["step"]
        return Start(progress.global_step, state["epoch"], step / len(sampler), len(sampler) - step)

    def _changes(self, loader: PackedLoader) -> dict[str, str]:
        before = (
            self._saved["settings"] if self._saved else {_ROWS: self._progress.train_batch_size}
        )
        return {
            key: f"{key} was {before[key]!r} and is {now!r}"
            for key, now in loader.settings.items()
            if None not in (before.get(key), now) and before[key] != now
        }

    def _refusal(self, causes: str) -> ValueError:
        return ValueError(
            f"resuming from {self._folder} would repeat some documents and skip others: "
            f"{causes or _OTHER_CAUSES}. Restore that, or set ignore_data_skip=True to start an "
            "epoch from its beginning"
        )

    def _check_steps(self, loader: PackedLoader) -> None:
        """Raises unless the batches that `Trainer` will skip are those already trained on."""
        progress, saved, now = self._progress, self._saved, loader.settings
        changed = self._changes(loader)

        sampler, accumulation = loader.batch_sampler, now["gradient_accumulation_steps"]
        epoch, steps = divmod(progress.global_step, max(math.ceil(len(sampler) / accumulation), 1))
        batches = steps * accumulation
        if batches and _ROWS in changed and now["world_size"] == 1:
            # One process takes the packs in the same order, however they are batched.
            sampler = loader.make_sampler(rows=progress.train_batch_size)
            batches = batches * now[_ROWS] / progress.train_batch_size
        place = epoch + batches / max(len(sampler), 1)
        same = math.isclose(progress.epoch or 0, place, rel_tol=1e-12)
        if same and batches == 0:
            return  # between epochs, where any packs will do
        if same and saved:
            sampler.set_epoch(epoch)
            same = sampler.state_dict(steps=round(batches)).items() >= saved["sampler"].items()
        if not same or "train_dataset" in changed:
            raise self._refusal("; ".join(changed.values()))
        if not saved:
            warnings.warn(
                f"{self._folder} holds no sampler state, so the resume could not be fully checked. "
                "Each document is seen once only if the data, the capacity, the seed and the "
                "number of processes are as they were",
                stacklevel=2,
            )
