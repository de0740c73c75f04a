"""`packattn verify`: whether a transformers model keeps packed documents apart."""

from __future__ import annotations

import argparse
from typing import Any

import packattn.hf  # noqa: F401
from packattn import devices, verify

_BOUNDARIES = ("positions", "offsets")
# These give an output for each token. Under any other head, the base model is checked.
_LANGUAGE_MODEL_HEADS = ("LM", "LMHeadModel", "ConditionalGeneration")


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
        choices=_BOUNDARIES,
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
    devices.add_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    import transformers

    device = devices.resolve(arguments.device)
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    architecture = (config.architectures or [""])[0] or ""
    model_class = transformers.AutoModel
    if architecture.endswith(_LANGUAGE_MODEL_HEADS):
        model_class = getattr(transformers, architecture, model_class)
    model = model_class.from_pretrained(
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
