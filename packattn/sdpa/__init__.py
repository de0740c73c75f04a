"""Two ways to replace torch's `scaled_dot_product_attention` in a model."""

from packattn.sdpa.function import scaled_dot_product_attention
from packattn.sdpa.reroute import packed

__all__ = ["packed", "scaled_dot_product_attention"]
