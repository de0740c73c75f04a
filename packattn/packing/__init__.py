"""From a data set to a loss: choosing packs, batching them, and weighting their targets."""

from packattn.packing.collator import Collator
from packattn.packing.documents import pool
from packattn.packing.loss import StepLoss, token_losses
from packattn.packing.packer import pack
from packattn.packing.packs import Packs
from packattn.packing.sampler import PackedBatchSampler
from packattn.packing.stream import PackedStream

__all__ = [
    "Collator",
    "PackedBatchSampler",
    "PackedStream",
    "Packs",
    "StepLoss",
    "pack",
    "pool",
    "token_losses",
]
