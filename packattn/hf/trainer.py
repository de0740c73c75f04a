"""transformers' `Trainer`, with packattn's sampler, collator and loss.

trainer_arguments.py  which of `Trainer`'s arguments are honoured, and which refused
trainer_data.py       the columns and lengths of a data set
trainer_images.py     what images add to those
trainer_loss.py       a batch's loss, with the model's auxiliary terms
trainer_liger.py      weights for Liger's fused loss
trainer_noise.py      NEFTune's noise, by document
trainer_resume.py     the sampler's state in checkpoints
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint, seed_worker

from packattn.hf import transformers_private
from packattn.hf.trainer_arguments import check_trainer, unwrap, warn_of_unknown
from packattn.hf.trainer_data import ExampleReader
from packattn.hf.trainer_loss import ModelLoss, OptimizerStep, is_real
from packattn.hf.trainer_noise import DocumentNoise
from packattn.hf.trainer_resume import Checkpoint, PackedLoader, PackedSamplerState, tokens_digest
from packattn.packing import PackedBatchSampler, StepLoss
from packattn.packing.columns import check_ignored
from packattn.packing.loss import Average
from packattn.packing.pieces import check_choice, check_integer


class PackedTrainer(Trainer):  # type: ignore[misc]
    """Trains a causal language model on packs. It takes `Trainer`'s arguments, and these.

    `per_device_train_batch_size` counts packs, which are joined into one row with no padding.
    Evaluation is not packed, so `compute_metrics` sees a row for each example, as with `Trainer`.

    Args:
        capacity: The most tokens in a pack.
        average: The training loss is the mean by "token" or by "document", over each whole step.
        overlong: "error", "drop" or "truncate", for training documents over the capacity.
        ignore_columns: Columns to leave out unread, even if the model would use them.
    """

    def __init__(
        self,
        *args: Any,
        capacity: int,
        average: Average = "token",
        overlong: Literal["error", "drop", "truncate"] = "error",
        ignore_columns: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        check_choice(average, "average", ("token", "document"))
        check_choice(overlong, "overlong", ("error", "drop", "truncate"))
        if kwargs.get("data_collator") is not None or args[2:3] not in ((), (None,)):
            raise ValueError("PackedTrainer has its own collator, so it takes no data_collator")
        super().__init__(*args, **kwargs)
        warn_of_unknown(kwargs)
        check_trainer(self)
        self._capacity = check_integer(capacity, "capacity")
        self._average, self._overlong = average, overlong
        self._ignored = check_ignored(ignore_columns)
        self._step: OptimizerStep | None = None
        self._model_loss: ModelLoss | None = None
        self._checkpoint: Checkpoint | None = None
        self._documents = 0  # trained on since `train` began, on all ranks
        self._noise: DocumentNoise | None = None
        self._model_takes_count = self.model_accepts_loss_kwargs  # type: ignore[has-type]
        self.model_accepts_loss_kwargs = True  # which tells `Trainer` not to rescale the loss
        reader = self._reader()
        self.data_collator = self._eval_collator = reader.collate_padded
        # `remove_unused_columns` would drop loss masks, boundaries and what is to be refused.
        transformers_private.keep_dataset_columns(self, sorted(reader.carried | reader.refused))
        self.add_callback(PackedSamplerState)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        folder: Any = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        self._checkpoint = Checkpoint(folder) if folder and not self.args.ignore_data_skip else None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._checkpoint = None

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Not prepared by accelerate, which would shard again what the sampler has sharded."""
        dataset, args, reader = self.train_dataset, self.args, self._reader()
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError("PackedTrainer needs a train_dataset with a length and indices")
        if self.data_collator is not self._eval_collator:
            warnings.warn("PackedTrainer uses data_collator for evaluation only", stacklevel=2)
        options: dict[str, Any] = {
            "capacity": self._capacity,
            "world_size": args.world_size,
            "seed": int(args.seed if args.data_seed is None else args.data_seed),
            "overlong": self._overlong,
        }
        counts_padding = self._checkpoint is not None and self._checkpoint.counts_padding
        lengths = reader.lengths(dataset, counts_padding, args.length_column_name)
        rows = transformers_private.train_batch_size(self)
        make_sampler = partial(PackedBatchSampler, lengths, rank=args.process_index, **options)
        sampler = make_sampler(rows=rows)
        if sampler.packs.lost_tokens:
            warnings.warn(
                f"overlong={self._overlong!r} loses {sampler.packs.lost_tokens:,} tokens of "
                f"{sampler.packs.overlong_documents:,} documents",
                stacklevel=2,
            )
        overlong: Any = "truncate" if self._overlong == "truncate" else "error"
        collate = partial(reader.collate_packed, capacity=self._capacity, overlong=overlong)
        if args.world_size > 1:
            stand_in = reader.shortest_with_images(dataset, lengths, self._capacity)
            collate = partial(collate, stand_in=stand_in)
        workers = args.dataloader_num_workers
        loader = PackedLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
        )
        loader.make_sampler, loader.counts_padding = make_sampler, counts_padding
        loader.settings = options | {
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "train_dataset": tokens_digest(partial(reader.read, dataset), len(dataset)),
        }
        return loader

    def set_initial_training_values(self, args: Any, dataloader: DataLoader[Any]) -> Any:
        """Runs as training begins, after `model_init`, Liger or a search has made its changes."""
        check_trainer(self)
        if self._checkpoint is not None and isinstance(dataloader, PackedLoader):
            self._checkpoint.check(dataloader)
        if self.neftune_noise_alpha is not None:
            self._noise = DocumentNoise(self.neftune_noise_alpha)
            embeddings = unwrap(self.model).get_input_embeddings()
            transformers_private.replace_neftune_hook(self, embeddings, self._noise.add)
        self._documents, self._model_loss = 0, None
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches = list(itertools.islice(epoch_iterator, num_batches))
        loss = StepLoss(batches, average=self._average)
        counts = torch.tensor([_tokens_and_documents(batch) for batch in batches]).sum(0)
        tokens, documents = self.accelerator.reduce(counts.to(device), "sum").tolist()
        self._step = OptimizerStep(loss, tokens, self.args.world_size)
        self._documents += documents
        return batches, loss.count

    def compute_loss(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not model.training or self._step is None:
            count = num_items_in_batch if self._model_takes_count else None
            return super().compute_loss(model, inputs, return_outputs, count)
        if self._model_loss is None:
            self._model_loss = ModelLoss(
                unwrap(self.model), self.args, self._average, self._model_takes_count
            )
        if self._noise is not None:
            self._noise.set_batch(inputs)
        loss, outputs = self._model_loss(model, inputs, self._step)
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> Any:
        return super().floating_point_ops(_real_tokens(inputs))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # `Trainer` takes each pack for a sample.
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._documents / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)

    def _reader(self) -> ExampleReader:
        remove_unused = self.args.remove_unused_columns
        return ExampleReader(unwrap(self.model), self.label_names, self._ignored, remove_unused)


def _tokens_and_documents(batch: Mapping[str, Any]) -> tuple[int, int]:
    documents = batch["seq_idx"].max() + 1 if "seq_idx" in batch else len(batch["input_ids"])
    return int(is_real(batch).sum()), int(documents)


def _real_tokens(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """With no mask, `Trainer` would count a filler batch, and take end tokens for padding."""
    if "seq_idx" not in batch:
        return batch
    ids = batch["input_ids"][is_real(batch)]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


transformers_private.count_input_tokens_as(PackedTrainer, _real_tokens)
