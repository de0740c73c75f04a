"""Fused attention kernels for sequence-packed training."""

__version__ = "0.1.0"
