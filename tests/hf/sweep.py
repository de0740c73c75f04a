"""Every text model class in transformers, built tiny: packed, it must match or be refused.
So must each image-text type, with images.

    python -m tests.hf.sweep [TYPE ...] [--write]

`--write` updates packattn/hf/checked.txt and the results at the end of docs/models.md.
"""

import argparse
import importlib
import inspect
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import transformers
from transformers import PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packattn import tables
from tests.hf import pictures, tiny
from tests.hf.judge import CRASHES, MATCHES, ROW_HEAD, UNBUILT, WRONG, judge

ROOT = Path(__file__).parents[2]
LISTING, PAGE = ROOT / "packattn/hf/checked.txt", ROOT / "docs/models.md"
FAULTS = WRONG, CRASHES
NOT_MODELS = re.compile(
    "^[^A-Z]|Process|Tokenizer|Extractor"
)  # importing these needs more packages
EXCEPTIONS = "Classes that do not match, of types that do"
WITH_IMAGES = "Image-text types, with images"


def classes_of(model_type):
    """The type's public models that take token ids."""
    try:
        config_class = CONFIG_MAPPING[model_type]
        package = importlib.import_module(config_class.__module__.rpartition(".")[0])
    except (ImportError, KeyError):  # it needs another library, or another transformers
        return []
    names = [name for name in dir(package) if not NOT_MODELS.search(name)]
    found = [getattr(package, name) for name in names if not name.endswith("PreTrainedModel")]
    found = [kind for kind in found if isinstance(kind, type) and issubclass(kind, PreTrainedModel)]
    found = [kind for kind in found if kind.config_class is config_class]
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:  # this may take the type's text config
        found.append(getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]))
    found = [kind for kind in dict.fromkeys(found) if issubclass(kind, PreTrainedModel)]
    return [kind for kind in found if "input_ids" in inspect.signature(kind.forward).parameters]


def judge_type(model_type, judge=judge):
    """The verdict on each of its classes, and the detail."""
    verdicts = {}
    for model_class in classes_of(model_type):
        try:
            config = tiny.whole_config(model_type)
            if not isinstance(config, model_class.config_class):
                config = config.get_text_config()
        except Exception as error:
            verdicts[model_class.__name__] = UNBUILT, repr(error)
            continue
        if hasattr(config, "is_decoder") and re.search(
            "CausalLM|LMHead|Decoder$", model_class.__name__
        ):
            config.is_decoder = True
        verdicts[model_class.__name__] = judge(model_class, config)
    return verdicts


def verdict_on_type(verdicts):
    """A fault in any class, or else a match in any, or else the commonest refusal.

    A refused head says nothing of the model below it.
    """
    counts = Counter(verdict for verdict, _ in verdicts.values())
    decisive = (verdict for verdict in (*FAULTS, MATCHES) if verdict in counts)
    commonest = min(counts, key=lambda x: (x == ROW_HEAD, x == UNBUILT, -counts[x], x))
    return next(decisive, commonest)


def results(by_type):
    """The end of the page: a count of each verdict, and then its model types."""
    types, classes = defaultdict(list), {}
    for model_type, verdicts in by_type.items():
        types[verdict_on_type(verdicts)].append(model_type)
        classes |= {name: verdict for name, (verdict, _) in verdicts.items()}
    counts = Counter(classes.values())
    order = sorted(counts, key=lambda verdict: (verdict == UNBUILT, verdict))
    rows = [[verdict, str(len(types[verdict])), str(counts[verdict])] for verdict in order]
    header = [f"With transformers {transformers.__version__}", "Model types", "Classes"]
    parts = [tables.markdown([header, *rows])]
    for verdict in filter(types.get, order):
        parts.append(f"### {verdict}\n\n```text\n{in_columns(types[verdict])}\n```")
    names = {name for model_type in types[MATCHES] for name in by_type[model_type]}
    rows = [[f"`{x}`", classes[x]] for x in sorted(names) if classes[x] not in (MATCHES, ROW_HEAD)]
    parts.append(f"### {EXCEPTIONS}\n\n{tables.markdown([['Class', 'Verdict'], *rows])}")
    return "\n\n".join(parts) + "\n"


def image_results(by_type):
    """A table of the image-text types, by their verdict with images."""
    types = defaultdict(list)
    for model_type, (verdict, _) in sorted(by_type.items()):
        types[verdict].append(model_type)
    order = sorted(types, key=lambda verdict: (verdict == pictures.NO_IMAGES, verdict))
    rows = [[verdict, str(len(types[verdict])), ", ".join(types[verdict])] for verdict in order]
    return f"\n### {WITH_IMAGES}\n\n{tables.markdown([['Verdict', 'Count', 'Types'], *rows])}\n"


def read_image_results():
    table = PAGE.read_text().partition(f"### {WITH_IMAGES}\n")[2]
    rows = re.findall(r"^\| (.*) \| \d+ \| (.*) \|$", table, re.M)
    return {name: verdict for verdict, names in rows for name in names.split(", ")}


def in_columns(names, columns=3):
    """In order down each column, as `ls` prints them."""
    height = -(-len(names) // columns)
    return tables.aligned([names[row::height] for row in range(height)], left=columns)


def read_page():
    """The model types under each verdict, as `results` wrote them."""
    lists = re.findall(r"^### ([^\n]*)\n\n```text\n(.*?)```", PAGE.read_text(), re.S | re.M)
    return defaultdict(list, {verdict: sorted(names.split()) for verdict, names in lists})


def write(by_type, with_images):
    matches = [name for name, verdicts in by_type.items() if verdict_on_type(verdicts) == MATCHES]
    comment = LISTING.read_text().splitlines()[0]
    LISTING.write_text("\n".join([comment, *matches, ""]))
    prose = PAGE.read_text().partition("| With transformers ")[0]
    PAGE.write_text(prose + results(by_type) + image_results(with_images))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.write and arguments.types:
        parser.error("--write needs the whole sweep")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    by_type, with_images = {}, {}
    for model_type in arguments.types or sorted(CONFIG_MAPPING_NAMES):
        for name, (verdict, detail) in (verdicts := judge_type(model_type)).items():
            print(model_type, name, verdict, " ".join(detail.split())[:250], sep="\t", flush=True)
        if verdicts:
            by_type[model_type] = verdicts
        if model_type in pictures.TYPES:
            verdict, detail = with_images[model_type] = pictures.judge_type(model_type)
            print(model_type, "images", verdict, " ".join(detail.split())[:250], sep="\t")
    counts = Counter(verdict for verdicts in by_type.values() for verdict, _ in verdicts.values())
    counts.update(verdict for verdict, _ in with_images.values())
    print(dict(counts))
    if arguments.write:
        write(by_type, with_images)
    return int(any(fault in counts for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
