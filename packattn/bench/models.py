"""The attention shapes of public models. Their windows, softcaps and sinks are left out."""

from __future__ import annotations

from typing import NamedTuple


class ModelShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


MODELS = {
    "gemma-2-9b": ModelShape(16, 8, 256),
    "gemma-3-4b": ModelShape(8, 4, 256),
    "gpt-oss-20b": ModelShape(64, 8, 64),
    "gpt2": ModelShape(12, 12, 64),
    "llama-2-7b": ModelShape(32, 32, 128),
    "llama-3.1-8b": ModelShape(32, 8, 128),
    "llama-3.1-70b": ModelShape(64, 8, 128),
    "llama-3.2-1b": ModelShape(32, 8, 64),
    "llama-3.2-3b": ModelShape(24, 8, 128),
    "mistral-7b": ModelShape(32, 8, 128),
    "phi-3-mini": ModelShape(32, 32, 96),
    "qwen2.5-0.5b": ModelShape(14, 2, 64),
    "qwen2.5-1.5b": ModelShape(12, 2, 128),
    "qwen2.5-3b": ModelShape(16, 2, 128),
    "qwen2.5-7b": ModelShape(28, 4, 128),
    "qwen3-0.6b": ModelShape(16, 8, 128),
    "qwen3-8b": ModelShape(32, 8, 128),
    "smollm2-135m": ModelShape(9, 3, 64),
    "smollm2-360m": ModelShape(15, 5, 64),
}

# Two large and two small, with GQA groups of 4, 7, 7 and 3.
DEFAULT_MODELS = ("llama-3.1-8b", "qwen2.5-7b", "qwen2.5-0.5b", "smollm2-135m")
