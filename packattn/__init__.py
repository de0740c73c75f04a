"""Fused attention kernels for sequence-packed training."""

from packattn.api import attention, reference_attention
from packattn.layout import Layout
from packattn.model_check import verify
from packattn.sdpa import packed, scaled_dot_product_attention

__all__ = [
    "Layout",
    "attention",
    "packed",
    "reference_attention",
    "scaled_dot_product_attention",
    "verify",
]
__version__ = "0.1.0"
