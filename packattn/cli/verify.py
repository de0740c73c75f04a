"""`packattn verify`: whether a transformers model keeps packed documents apart."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import packattn.hf  # noqa: F401
from packattn import devices, verify
from packattn.model_check.examples import MOST_READ, choose, split
from packattn.packing import Collator
from packattn.packing.files.rows import Reading, Row
from packattn.packing.files.sources import read_rows
from packattn.packing.text.encoder import Encoder
from packattn.packing.text.forms import FIRST_COLUMNS, choose_form, refuse_media

_BOUNDARIES = ("positions", "offsets")
# These give an output for each token. Under any other head, the base model is checked.
_LANGUAGE_MODEL_HEADS = ("LM", "LMHeadModel", "ConditionalGeneration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the model hub, or a folder")
    add(
        "--examples",
        type=Path,
        metavar="DATA",
        help="ids or text, in a form that `packattn pack` reads (default: random ids)",
    )
    add("--split", metavar="NAME", help="of a folder or a Hub data set (default: train)")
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
    add("--capacity", type=int, metavar="N", help="pad to rows of this many tokens, with Collator")
    add("--no-cache", action="store_true", help="pass use_cache=False, as TRL does")
    add(
        "--lengths",
        type=int,
        nargs="+",
        default=[13, 29, 17],
        metavar="N",
        help="of the random documents",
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
    examples = None if arguments.examples is None else _read_examples(arguments)
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    architecture = (config.architectures or [""])[0] or ""
    model_class = transformers.AutoModel
    if architecture.endswith(_LANGUAGE_MODEL_HEADS):
        model_class = getattr(transformers, architecture, model_class)
    model = model_class.from_pretrained(
        arguments.model, attn_implementation=arguments.attn_implementation, dtype=arguments.dtype
    ).to(device)

    options: dict[str, Any] = {"use_cache": False} if arguments.no_cache else {}
    if hasattr(config.get_text_config(), "output_router_logits"):
        options["output_router_logits"] = True
    collate = _collator(arguments, examples)
    report = verify(model, examples=examples, collate=collate, lengths=arguments.lengths, **options)
    print(f"{type(model).__name__} with {arguments.attn_implementation}, in {arguments.dtype}")
    print(report)
    return 0 if report.ok else 1


def _collator(arguments: argparse.Namespace, examples: list[dict[str, Any]] | None) -> Any:
    """None is `verify`'s own. Unlike transformers', that and `Collator` drop no column unseen."""
    import transformers

    if arguments.capacity is not None:
        documents = split(dict(enumerate(examples or ())), ())
        rows, used = 1, 0
        for length in [len(document.ids) for document in documents] or arguments.lengths:
            fits = used + length <= arguments.capacity
            rows, used = (rows, used + length) if fits else (rows + 1, length)
        return Collator(arguments.capacity, rows=rows)
    if arguments.boundaries == "positions":
        return None
    if examples is not None:
        return Collator()
    return transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)


def _read_examples(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    reading = Reading({"input_ids", *FIRST_COLUMNS})
    rows = list(
        itertools.islice(read_rows(arguments.examples, reading, arguments.split), MOST_READ)
    )
    if not rows or "input_ids" in rows[0].values:
        examples = [{name: _parse(x) for name, x in row.values.items()} for row in rows]
    else:
        examples = _tokenise(rows, arguments.model)
    return list(choose(examples).values())


def _tokenise(rows: list[Row], model: str) -> list[dict[str, Any]]:
    import transformers

    first = rows[0]
    if (form := choose_form(first.values, where=first.where)) is None:
        raise ValueError(
            f"{first.where}: expected input_ids, or one of {', '.join(FIRST_COLUMNS)}; found "
            f"{', '.join(first.values)[:200]}"
        )
    for row in rows:
        refuse_media(row.values, row.where)
    encoder, examples = Encoder(transformers.AutoTokenizer.from_pretrained(model)), []
    for row in rows:
        ids, labels, is_chat = encoder(row.values, form, row.where)
        others = {name: x for name, x in row.values.items() if name not in form.columns(is_chat)}
        masks = {"completion_mask": (labels == ids).astype(int).tolist()} if form.prompt else {}
        examples.append(others | {"input_ids": ids.tolist()} | masks)
    return examples


def _parse(value: Any) -> Any:
    """In CSV, numbers and lists of them are text, such as `[1, 2]` or `1 2`."""
    if isinstance(value, str):
        for text in (value, f"[{','.join(value.strip(' []').replace(',', ' ').split())}]"):
            with contextlib.suppress(json.JSONDecodeError):
                return json.loads(text) if value.strip() else None
    return value
