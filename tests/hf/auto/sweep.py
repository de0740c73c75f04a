"""Every class of the checked model types, built tiny: `auto_pack` must match it padded, or refuse.

python -m tests.hf.auto.sweep [TYPE ...]
"""

import argparse
import copy
import inspect
import re
import sys
import warnings
from collections import Counter

import torch
import transformers

from packattn.hf import auto_pack
from tests.hf import judge, sweep, tiny
from tests.hf.auto import batches

LEFT_PADDED = "Left padded"
SIDES = "right", "left", "inside"


def judge_class(model_class, config):
    """The verdict, and its detail."""
    try:
        if judge.is_too_large(model_class, config):
            return judge.UNBUILT, "too large"
        has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "sdpa" if model_class._supports_sdpa and not has_softcap else "eager"
        stock = tiny.build_class(model_class, config, attention)
        model = copy.deepcopy(stock)  # RecurrentGemma keeps a run's state on its layers
        cases = [(batch, run(stock, batch)) for batch in batches_for(stock)]
    except Exception as error:
        return judge.UNBUILT, repr(error)
    try:
        stats = auto_pack(model).stats
        for side, (batch, expected) in zip(SIDES, cases, strict=True):
            actual = run(model, batch)
            for name, value in expected.items():
                if not torch.equal(actual[name], value):
                    judge.compare(actual[name], value, f"{name}, padded {side}")
    except judge.Mismatch as error:
        return judge.WRONG, str(error)
    except Exception as error:
        return judge.classify(error)
    if stats.computed == stats.given:
        return LEFT_PADDED, "; ".join(stats.left_padded)
    return judge.MATCHES, f"{stats.computed} of {stats.given}; {'; '.join(stats.left_padded)}"


def batches_for(model):
    config = model.config.get_text_config()
    names = inspect.signature(model.forward).parameters
    for side in SIDES:
        batch = batches.padded(side=side) | {"output_hidden_states": True}
        if hasattr(config, "output_router_logits"):
            batch["output_router_logits"] = True
        if "labels" in names and re.search("LM|Generation", type(model).__name__):
            batch["labels"] = batches.labels(batch).index_fill(1, torch.tensor(0), -100)
        if "MultipleChoice" in type(model).__name__:
            batch |= {key: batch[key].view(2, 2, -1) for key in ("input_ids", "attention_mask")}
        yield batch


def run(model, batch):
    """Each output at the real tokens, and the gradient of a sum of them all."""
    real = batch["attention_mask"].flatten(0, -2) != 0
    found = {}
    for name, value in model(**batch).items():
        for number, x in enumerate(value if isinstance(value, tuple) else [value]):
            if torch.is_tensor(x) and x.is_floating_point():
                found[f"{name}[{number}]"] = at_real_tokens(x, real)
    finite = [x[x > torch.finfo(x.dtype).min] for x in found.values() if x.requires_grad]
    loss = sum((x * torch.arange(len(x)).cos()).sum() / len(x) ** 0.5 for x in finite)
    return found | {"the gradients": judge.gradient(model, loss)}


def at_real_tokens(x, real):
    if x.shape[:2] == real.shape:
        return x[real]
    if x.shape[1:3] == real.shape:
        return x[:, real]
    return x[real.flatten()] if x.shape[:1] == (real.numel(),) else x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = Counter()
    for model_type in parser.parse_args().types or sweep.read_page()[judge.MATCHES]:
        for name, (verdict, detail) in sweep.judge_type(model_type, judge_class).items():
            print(model_type, name, verdict, " ".join(detail.split())[:250], sep="\t", flush=True)
            counts[verdict] += 1
    print(dict(counts))
    return int(any(fault in counts for fault in sweep.FAULTS))


if __name__ == "__main__":
    sys.exit(main())
