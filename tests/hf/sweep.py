"""Every causal-LM type in transformers, built tiny: packed, it must match or be refused.

    python -m tests.hf.sweep [TYPE ...] [--write]

`--write` updates packattn/hf/checked.txt and the results at the end of docs/transformers.md.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from packattn import tables
from packattn.hf import UnsupportedError
from packattn.packing import Collator
from tests.hf import tiny

ROOT = Path(__file__).parents[2]
LISTING, PAGE = ROOT / "packattn/hf/checked.txt", ROOT / "docs/transformers.md"
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "modernbert"})
MATCHES, WRONG, UNBUILT = "Matches", "SILENTLY WRONG", "Not checked: does not build tiny"
REASONS = {
    "recurrent or convolution|not plain attention": "recurrent, convolution or sparse layers",
    "never calls|mask itself|mask of its own|hand its mask": "its own attention or mask",
    "takes no position_ids|place in the row": "positions cannot restart",
    "cross-attention|other tokens": "attends over other tokens",
    "was given '": "an attention keyword",
    "": "another reason",
}
MOST_PARAMETERS = 40_000_000


def batches(documents):
    """Each way to give the documents, and where their tokens then are."""
    examples = [{"input_ids": ids.tolist()} for ids in documents]
    flat = transformers.DataCollatorWithFlattening()(examples)
    del flat["labels"]
    everywhere = torch.ones_like(flat["input_ids"], dtype=torch.bool)
    yield flat, everywhere
    yield flat | {"use_cache": False, "attention_mask": everywhere.long()}, everywhere
    rows = Collator(32, rows=2)(examples)
    del rows["labels"]
    yield rows, rows["seq_idx"] >= 0
    ids = torch.stack([F.pad(ids, (0, 20 - len(ids))) for ids in documents])
    yield {"input_ids": ids, "attention_mask": (ids != 0).long()}, ids != 0


@torch.no_grad()
def judge(model_type):
    """The verdict, and its detail."""
    documents = tiny.documents()
    try:
        kind = "CausalLM" if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else "MaskedLM"
        config = tiny.config(model_type)
        if kind == "CausalLM" and model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            config.is_decoder = True
        with torch.device("meta"):
            if tiny.build(config, "eager", kind).num_parameters() > MOST_PARAMETERS:
                return UNBUILT, "too large"
        expected = tiny.alone(tiny.build(config, "eager", kind), documents, use_cache=False)
    except Exception as error:
        return UNBUILT, repr(error)

    failure = None
    for batch, real in batches(documents):
        try:
            logits = tiny.build(config, "packattn", kind)(**batch).logits[real]
        except UnsupportedError as error:
            reason = next(name for text, name in REASONS.items() if re.search(text, str(error)))
            failure = failure or (f"Refused: {reason}", str(error))
        except Exception as error:
            failure = failure or ("Raises in its own code", repr(error))
        else:
            error = (logits - expected).norm() / (expected - expected.mean()).norm()
            if not error < 1e-4:
                return WRONG, f"relative error {error:.1e}, given {', '.join(batch)}"
    return failure or (MATCHES, "")


def results(verdicts, version):
    """The end of the page: a count of each verdict, and then its model types."""
    order = sorted(verdicts, key=lambda verdict: (verdict == UNBUILT, verdict))
    counts = [[verdict, str(len(verdicts[verdict]))] for verdict in order]
    parts = [tables.markdown([[f"With transformers {version}", "Model types"], *counts])]
    parts += [
        f"### {verdict}\n\n```text\n{in_columns(verdicts[verdict])}\n```" for verdict in order
    ]
    return "\n\n".join(parts) + "\n"


def in_columns(names, columns=4):
    """In order down each column, as `ls` prints them."""
    height = -(-len(names) // columns)
    return tables.aligned([names[row::height] for row in range(height)], left=columns)


def read_page():
    """The model types under each verdict, as `results` wrote them."""
    lists = re.findall(r"^### ([^\n]*)\n\n```text\n(.*?)```", PAGE.read_text(), re.S | re.M)
    return defaultdict(list, {verdict: sorted(names.split()) for verdict, names in lists})


def version_on_page():
    return re.search(r"\| With transformers (\S+)", PAGE.read_text())[1]


def write(verdicts):
    comment = LISTING.read_text().splitlines()[0]
    LISTING.write_text("\n".join([comment, *verdicts[MATCHES], ""]))
    prose = PAGE.read_text().partition("| With transformers ")[0]
    PAGE.write_text(prose + results(verdicts, transformers.__version__))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.write and arguments.types != TYPES:
        parser.error("--write needs the whole sweep")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = defaultdict(list)
    for model_type in arguments.types:
        verdict, detail = judge(model_type)
        verdicts[verdict].append(model_type)
        print(f"{model_type:<28}{verdict}  {' '.join(detail.split())[:200]}", flush=True)
    print({verdict: len(types) for verdict, types in verdicts.items()})
    if arguments.write:
        write(verdicts)
    return int(WRONG in verdicts)


if __name__ == "__main__":
    sys.exit(main())
