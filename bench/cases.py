"""The packs and shapes that run on a stand-in GPU."""

from __future__ import annotations

import re

import torch

from packattn.bench import packs
from packattn.bench.case import Case
from packattn.bench.models import DEFAULT_MODELS, MODELS

SHAPES = tuple("{}/{}x{}".format(*MODELS[name]) for name in DEFAULT_MODELS)


def make_case(workload: str, tokens: int, shape: str) -> Case:
    if not (match := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)x([1-9]\d*)", shape)):
        raise ValueError(f"a shape is heads, KV heads and head dim, as in 32/8x128; got {shape!r}")
    heads, kv_heads, head_dim = map(int, match.groups())
    _, lengths, parents = packs.named(workload, tokens)
    return Case(
        workload, lengths, parents=parents, heads=heads, kv_heads=kv_heads, head_dim=head_dim,
        dtype=torch.bfloat16, device=torch.device("cpu"),
    )  # fmt: skip
