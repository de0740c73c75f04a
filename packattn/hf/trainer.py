"""transformers' `Trainer`, with packattn's sampler, collator and loss.

The `trainer_*.py` files beside this one hold its parts, and `__init__.py` lists them.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from accelerate.utils import broadcast_object_list
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint, seed_worker

from packattn.hf import trainer_text, transformers_private
from packattn.hf.trainer_arguments import check_trainer, unwrap, warn_of_unknown
from packattn.hf.trainer_data import ExampleReader
from packattn.hf.trainer_eval import join_rows, split_rows
from packattn.hf.trainer_loss import ModelLoss, OptimizerStep, has_stock_forward, is_real
from packattn.hf.trainer_noise import DocumentNoise
from packattn.hf.trainer_resume import (
    Checkpoint,
    PackedLoader,
    PackedSamplerState,
    Start,
    tokens_digest,
)
from packattn.hf.trainer_stream import StreamLoader
from packattn.packing import PackedBatchSampler, StepLoss
from packattn.packing.columns import check_ignored
from packattn.packing.loss import Average
from packattn.packing.pieces import check_choice, check_integer
from packattn.packing.text.encoder import TrainOn


class PackedTrainer(Trainer):  # type: ignore[misc]
    """Trains a causal language model on packs. It takes `Trainer`'s arguments, and these.

    `per_device_train_batch_size` counts packs, which are joined into one row with no padding.
    `per_device_eval_batch_size` counts examples, which are joined likewise, and `compute_metrics`
    still sees a row for each. Rows of text or chats are tokenised with `processing_class`.

    Args:
        capacity: The most tokens in a pack.
        average: The training loss is the mean by "token" or by "document", over each whole step.
        overlong: "error", "drop" or "truncate", for training documents over the capacity.
        ignore_columns: Columns to leave out unread, even if the model would use them.
        train_on: In text and chats, the targets are every token but a prompt's ("auto"), or only
            the turns of the "assistant".
        buffer_size: How many examples of an iterable data set each worker packs at a time.
    """

    def __init__(
        self,
        *args: Any,
        capacity: int,
        average: Average = "token",
        overlong: Literal["error", "drop", "truncate"] = "error",
        ignore_columns: Iterable[str] = (),
        train_on: TrainOn = "auto",
        buffer_size: int = 4096,
        **kwargs: Any,
    ) -> None:
        check_choice(train_on, "train_on", get_args(TrainOn))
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
        self._train_on, self._buffer_size = train_on, check_integer(buffer_size, "buffer_size")
        self._now = datetime.now()  # for a chat template with a date; a resumed run keeps its own
        self._stream: StreamLoader | None = None
        self._start: Start | None = None  # where a resumed run goes on, if its step does not say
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
        kept = reader.carried | reader.refused | trainer_text.COLUMNS
        transformers_private.keep_dataset_columns(self, sorted(kept))
        self.add_callback(PackedSamplerState)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        folder: Any = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        self._checkpoint = Checkpoint(folder) if folder and not self.args.ignore_data_skip else None
        if self._checkpoint is not None and self._checkpoint.began is not None:
            self._now = self._checkpoint.began
        elif self.args.world_size > 1:  # ranks may start on either side of midnight
            self._now = broadcast_object_list([self._now])[0]
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._checkpoint = self._stream = None

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Not prepared by accelerate, which would shard again what the sampler has sharded."""
        dataset, args, reader = self.train_dataset, self.args, self._reader()
        if dataset is None:
            raise ValueError("PackedTrainer needs a train_dataset")
        if self.data_collator is not self._eval_collator:
            warnings.warn("PackedTrainer uses data_collator for evaluation only", stacklevel=2)
        options: dict[str, Any] = {
            "capacity": self._capacity,
            "world_size": args.world_size,
            "seed": int(args.seed if args.data_seed is None else args.data_seed),
            "overlong": self._overlong,
        }
        loading = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }
        rows = transformers_private.train_batch_size(self)
        overlong: Any = "truncate" if self._overlong == "truncate" else "error"
        collate = partial(reader.collate_packed, capacity=self._capacity, overlong=overlong)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            if args.auto_find_batch_size and isinstance(dataset, Iterator):
                raise ValueError(
                    "auto_find_batch_size starts train_dataset again, which an iterator cannot do"
                )
            options |= {"rank": args.process_index, "buffer_size": self._buffer_size}
            return StreamLoader(dataset, reader, rows, collate, options, **loading)

        counts_padding = self._checkpoint is not None and self._checkpoint.counts_padding
        lengths = reader.lengths(dataset, counts_padding, args.length_column_name)
        make_sampler = partial(PackedBatchSampler, lengths, rank=args.process_index, **options)
        sampler = make_sampler(rows=rows)
        if sampler.packs.lost_tokens:
            warnings.warn(
                f"overlong={self._overlong!r} loses {sampler.packs.lost_tokens:,} tokens of "
                f"{sampler.packs.overlong_documents:,} documents",
                stacklevel=2,
            )
        if args.world_size > 1:
            stand_in = reader.shortest_with_images(dataset, lengths, self._capacity)
            collate = partial(collate, stand_in=stand_in)
        seed = partial(seed_worker, num_workers=loading["num_workers"], rank=args.process_index)
        loader = PackedLoader(
            dataset, batch_sampler=sampler, collate_fn=collate, worker_init_fn=seed, **loading
        )
        loader.make_sampler, loader.counts_padding = make_sampler, counts_padding
        loader.settings = options | {
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "train_dataset": tokens_digest(partial(reader.read, dataset), len(dataset)),
        }
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if self._needs_a_list(data):
            return self.get_test_dataloader(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        data = list(test_dataset) if self._needs_a_list(test_dataset) else test_dataset
        return super().get_test_dataloader(data)

    def set_initial_training_values(self, args: Any, dataloader: DataLoader[Any]) -> Any:
        """Runs as training begins, after `model_init`, Liger or a search has made its changes."""
        check_trainer(self)
        # First, since a resume changes the loader's length until the next epoch.
        values = super().set_initial_training_values(args, dataloader)
        if isinstance(dataloader, (PackedLoader, StreamLoader)):
            dataloader.began = self._now
        self._stream = dataloader if isinstance(dataloader, StreamLoader) else None
        self._start = None if self._checkpoint is None else self._checkpoint.resume(dataloader)
        if self.neftune_noise_alpha is not None:
            self._noise = DocumentNoise(self.neftune_noise_alpha)
            embeddings = unwrap(self.model).get_input_embeddings()
            transformers_private.replace_neftune_hook(self, embeddings, self._noise.add)
        self._documents, self._model_loss = 0, None
        if self._start is None or self._stream is not None:
            return values
        epochs, steps = self._start.run_length(args, steps_in_an_epoch=values[1])
        return (epochs, *values[1:-1], steps)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if self._stream is not None:
            self._stream.mark(self.state.global_step)
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if self._stream is not None:
            self._check_ranks_agree(self._stream.checksum if batches else -1, device)
            if not batches:
                self.control.should_epoch_stop = True
                return [], None
            # transformers 5.17 does not take a stream's last step unless that is whole.
            batches[:0] = [self._stream.filler() for _ in range(num_batches - len(batches))]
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

    def prediction_step(
        self, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        real = inputs.get("attention_mask") if self._evaluates_packed() else None
        if real is None or real.ndim != 2 or "labels" not in inputs or not real.any():
            return super().prediction_step(model, inputs, *args, **kwargs)
        loss, outputs, labels = super().prediction_step(model, join_rows(inputs), *args, **kwargs)
        labels = None if labels is None else inputs["labels"].to(labels.device)
        return loss, split_rows(outputs, real.bool()), labels

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        is_checkpoint = _internal_call and self.args.should_save
        if self._stream is not None and output_dir is not None and is_checkpoint:
            self._stream.save(Path(output_dir), self.state.global_step)

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> Any:
        return super().floating_point_ops(_real_tokens(inputs))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # `Trainer` takes each pack for a sample.
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._documents / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)

    def _needs_a_list(self, data: Any) -> bool:
        """accelerate slices a stream's batches by rows, and for several ranks needs one shape."""
        return isinstance(data, IterableDataset) and (
            self.args.world_size > 1 or "pixel_values" in self._reader().carried
        )

    def _evaluates_packed(self) -> bool:
        """Not if the user's own code makes the batch or reads it, since that expects rows."""
        methods = ("compute_loss", "get_eval_dataloader", "get_test_dataloader")
        adapters = getattr(self.model, "peft_config", {}).values()
        return (
            self.data_collator is self._eval_collator
            and all(getattr(type(self), x) is getattr(PackedTrainer, x) for x in methods)
            and has_stock_forward(unwrap(self.model))
            and not any(adapter.is_prompt_learning for adapter in adapters)
        )

    def _check_ranks_agree(self, checksum: int, device: torch.device) -> None:
        if self.args.world_size > 1:
            checksums = self.accelerator.gather(torch.tensor([checksum], device=device))
            if len(checksums.unique()) > 1:
                raise ValueError(
                    "the ranks read different examples from train_dataset, so most would be lost. "
                    "PackedTrainer shards it: give every rank the whole of it, with the same seed"
                )

    def _reader(self) -> ExampleReader:
        remove_unused = self.args.remove_unused_columns
        text = trainer_text.TextReader(
            self.processing_class, self._train_on, self._ignored, self._now
        )
        model = unwrap(self.model)
        return ExampleReader(model, self.label_names, self._ignored, remove_unused, text)


def _tokens_and_documents(batch: Mapping[str, Any]) -> tuple[int, int]:
    documents = batch["seq_idx"].max() + 1 if "seq_idx" in batch else len(batch["input_ids"])
    return int(is_real(batch).sum()), int(documents)


def _real_tokens(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """With no mask, `Trainer` would count a filler batch, and take end tokens for padding."""
    if "seq_idx" not in batch:
        return batch
    ids = batch["input_ids"][is_real(batch)]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


transformers_private.let_trainer_choose_start(PackedTrainer)
transformers_private.count_input_tokens_as(PackedTrainer, _real_tokens)
