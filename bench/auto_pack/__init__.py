"""Whole steps of stock models on padded batches, with and without `auto_pack`."""
