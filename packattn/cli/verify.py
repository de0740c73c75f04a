"""`packattn verify`: whether a transformers model keeps packed documents apart."""

from __future__ import annotations

import argparse
from typing import Any

import torch

import packattn.hf  # noqa: F401
from packattn import verify

_COLLATORS = ("positions", "offsets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the model hub, or a folder")
    add(
        "--attn-implementation",
        default="packattn",
        metavar="NAME",
        help="such as sdpa, to check a set-up without packattn (default: packattn)",
    )
    add(
        "--boundaries",
        choices=_COLLATORS,
        default="positions",
        help="give position_ids alone, or cu_seq_lens_q too (default: positions)",
    )
    add("--no-cache", action="store_true", help="pass use_cache=False, as TRL does")
    add(
        "--lengths", type=int, nargs="+", default=[13, 29, 17], metavar="N", help="of the documents"
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default: float32, which shows the smallest faults",
    )
    add("--device", help="default: cuda if there is one, else cpu")


def run(arguments: argparse.Namespace) -> int:
    import transformers

    try:
        device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {arguments.device} cannot be used: {error}") from None
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    kind = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", None)
    if kind is None or not kind.__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration")):
        kind = transformers.AutoModel  # other heads give no output for each token
    model = kind.from_pretrained(
        arguments.model, attn_implementation=arguments.attn_implementation, dtype=arguments.dtype
    ).to(device)

    options: dict[str, Any] = {"use_cache": False} if arguments.no_cache else {}
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=arguments.boundaries == "offsets"
    )
    report = verify(model, collate=collate, lengths=arguments.lengths, **options)
    print(f"{type(model).__name__} with {arguments.attn_implementation}, in {arguments.dtype}")
    print(report)
    return 0 if report.ok else 1
