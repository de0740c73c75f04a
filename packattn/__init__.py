"""Fused attention kernels for sequence-packed training."""

from packattn.api import attention, reference_attention
from packattn.layout import Layout

__all__ = ["Layout", "attention", "reference_attention"]
__version__ = "0.1.0"
