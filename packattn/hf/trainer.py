"""transformers' `Trainer`, with packattn's sampler, collator and loss."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from packattn.hf import transformers_private
from packattn.hf.implementations import NAME, uses_packattn
from packattn.packing import Collator, PackedBatchSampler, StepLoss
from packattn.packing.examples import IGNORE, TOKEN_COLUMNS, Example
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
    """

    def __init__(
        self,
        *args: Any,
        capacity: int,
        average: Average = "token",
        overlong: Literal["error", "drop", "truncate"] = "error",
        **kwargs: Any,
    ) -> None:
        check_choice(average, "average", ("token", "document"))
        check_choice(overlong, "overlong", ("error", "drop", "truncate"))
        if kwargs.get("data_collator") is not None or args[2:3] not in ((), (None,)):
            raise ValueError("PackedTrainer has its own collator, so it takes no data_collator")
        super().__init__(*args, **kwargs)
        self._capacity = check_integer(capacity, "capacity")
        self._average, self._overlong = average, overlong
        self._step_loss: StepLoss | None = None
        self.data_collator = _collate_padded
        self.model_accepts_loss_kwargs = True  # which tells `Trainer` not to rescale the loss
        # `remove_unused_columns` would drop the loss masks and the boundaries.
        transformers_private.keep_dataset_columns(self, [*TOKEN_COLUMNS, "seq_lengths"])
        self._check_arguments()

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Not prepared by accelerate, which would shard again what the sampler has sharded."""
        dataset, args = self.train_dataset, self.args
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError("PackedTrainer needs a train_dataset with a length and indices")
        sampler = PackedBatchSampler(
            _lengths(dataset),
            self._capacity,
            rank=args.process_index,
            world_size=args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rows=transformers_private.train_batch_size(self),
            overlong=self._overlong,
        )
        if sampler.packs.lost_tokens:
            warnings.warn(
                f"overlong={self._overlong!r} loses {sampler.packs.lost_tokens:,} tokens of "
                f"{sampler.packs.overlong_documents:,} documents",
                stacklevel=2,
            )
        overlong: Any = "truncate" if self._overlong == "truncate" else "error"
        workers = args.dataloader_num_workers
        return _EpochDataLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=Collator(self._capacity, overlong=overlong, targets="next_token"),
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches = list(itertools.islice(epoch_iterator, num_batches))
        self._step_loss = StepLoss(batches, average=self._average)
        return batches, self._step_loss.count

    def compute_loss(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not model.training or self._step_loss is None:
            return super().compute_loss(model, inputs, return_outputs)
        arguments = {key: value for key, value in inputs.items() if key != "labels"}
        outputs = model(**arguments, use_cache=False)
        loss = self._step_loss(outputs["logits"], inputs)
        if (aux_loss := outputs.get("aux_loss")) is not None:  # an MoE's load-balancing loss
            weight = self.model.config.get_text_config().router_aux_loss_coef
            loss = loss + weight * aux_loss / self.current_gradient_accumulation_steps
        return (loss, outputs) if return_outputs else loss

    def _check_arguments(self) -> None:
        args, config = self.args, self.model.config.get_text_config()
        if not uses_packattn(config):
            raise ValueError(
                f'PackedTrainer needs attn_implementation="{NAME}"; '
                f'"{transformers_private.attn_implementation_of(config)}" may let documents mix'
            )
        if not self.model.can_generate():
            raise ValueError("PackedTrainer trains causal language models only")
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        conflicts = {
            "compute_loss_func": self.compute_loss_func is not None,
            "label_smoothing_factor": args.label_smoothing_factor != 0,
            "dataloader_drop_last": args.dataloader_drop_last,
            "train_sampling_strategy": args.train_sampling_strategy != "random",
            "DataParallel (launch with torchrun)": args.n_gpu > 1,
            "tensor or context parallelism": self.get_tp_size() > 1
            or (parallelism is not None and parallelism.non_data_parallel_size > 1),
        }
        if found := [name for name, conflict in conflicts.items() if conflict]:
            raise ValueError(f"PackedTrainer cannot honour {', '.join(found)}")


class _EpochDataLoader(DataLoader[Any]):
    """`Trainer` tells the loader the epoch, and the sampler needs it to pack anew."""

    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, PackedBatchSampler)
        self.batch_sampler.set_epoch(epoch)


def _lengths(dataset: Any) -> Any:
    if hasattr(dataset, "with_format") and dataset.format["type"] != "custom":
        import pyarrow.compute

        if "input_ids" in dataset.column_names:  # Arrow knows the lengths without reading tokens
            tables = dataset.select_columns("input_ids").with_format("arrow").iter(65_536)
            parts = [pyarrow.compute.list_value_length(table[0]).to_numpy() for table in tables]
            return np.concatenate(parts) if parts else []
    return [len(Example(dataset[i], f"example {i}").ids) for i in range(len(dataset))]


def _collate_padded(examples: list[Any]) -> dict[str, Any]:
    """For evaluation: one example in each row."""
    collate = Collator(targets="next_token")
    rows = [collate([example]) for example in examples]
    padding = {"input_ids": 0, "labels": IGNORE, "position_ids": 0, "seq_idx": -1}
    batch = {
        key: pad_sequence([row[key][0] for row in rows], batch_first=True, padding_value=value)
        for key, value in padding.items()
    }
    batch["attention_mask"] = (batch.pop("seq_idx") >= 0).long()
    return batch
