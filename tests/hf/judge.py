"""One model class, built tiny: its outputs and one training step, against each document alone."""

import functools
import inspect
import re
import traceback
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import packattn
from packattn.hf import UnsupportedError
from packattn.packing import Collator
from tests.hf import tiny

MATCHES, WRONG, CRASHES = "Matches", "SILENTLY WRONG", "CRASHES IN PACKATTN"
RAISES = "Raises in its own code"
UNBUILT = "Not checked: does not run tiny on text alone"
ROW_HEAD = "Refused: one result for a row"
REASONS = {
    "convolution|not plain attention": "sparse attention, or a convolution that is not causal",
    "never calls|mask itself|mask of its own|hand its mask|lays a mask|table of": (
        "its own attention or mask"
    ),
    "(takes no|ignores) position_ids|place in the row|several axes": "positions cannot restart",
    "cross-attention|other tokens|adds or removes": "attends over other tokens",
    "result for each token|result for a row|input must be|last column": "one result for a row",
    "": "another reason",
}
MOST_PARAMETERS = 40_000_000
TOLERANCE = 1e-4

DOCUMENTS = tiny.documents()
PADDED = pad_sequence(DOCUMENTS, batch_first=True)
ROWS = Collator(32, rows=2)(DOCUMENTS)


class Mismatch(Exception):
    pass


def judge(model_class, config):
    """The verdict, and its detail."""
    try:
        if is_too_large(model_class, config):
            return UNBUILT, "too large"
    except Exception as error:
        return UNBUILT, repr(error)
    oracle, failures = Oracle(model_class, config), []
    try:
        model = tiny.build_class(model_class, config, "packattn")
    except Exception as error:
        return classify(error) if oracle.runs() else (UNBUILT, repr(error))

    for check, *batch in [*((check_outputs, *batch) for batch in batches()), (check_step,)]:
        try:
            check(model, oracle, *batch)
        except Mismatch as error:
            return WRONG, str(error)
        except Exception as error:
            failures.append(classify(error))
    if not failures:
        return MATCHES, ""
    verdict, detail = next((x for x in failures if x[0] == CRASHES), failures[0])
    return (UNBUILT, detail) if verdict == RAISES and not oracle.runs() else (verdict, detail)


def is_too_large(model_class, config):
    with torch.device("meta"):
        return tiny.build_class(model_class, config, "eager").num_parameters() > MOST_PARAMETERS


def classify(error):
    """By its type, or else by whose code raised it."""
    if isinstance(error, UnsupportedError):
        reason = next(name for text, name in REASONS.items() if re.search(text, str(error)))
        return f"Refused: {reason}", str(error)
    if isinstance(error, TypeError) and "required positional argument" in str(error):
        return RAISES, repr(error)  # Python raises this in the caller's frame
    owners = {Path(packattn.__file__).parent: CRASHES, Path(transformers.__file__).parent: RAISES}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        for folder, verdict in owners.items():
            if Path(frame.filename).is_relative_to(folder):
                return verdict, f"{error!r} in {frame.name}"
    raise error


def batches():
    """Each way to give the documents, and where their tokens then are."""
    flat = transformers.DataCollatorWithFlattening()([{"input_ids": x.tolist()} for x in DOCUMENTS])
    del flat["labels"]
    everywhere = torch.ones_like(flat["input_ids"], dtype=torch.bool)
    yield flat, everywhere
    yield flat | {"attention_mask": everywhere.long()}, everywhere
    layout = packattn.Layout.from_lengths(map(len, DOCUMENTS))
    yield {"input_ids": flat["input_ids"], "layout": layout}, everywhere
    yield {"input_ids": PADDED, "attention_mask": (PADDED != 0).long()}, PADDED != 0


class Oracle:
    """The model under "eager". It is built only if packattn did not refuse."""

    def __init__(self, model_class, config):
        self._recipe = model_class, config, "eager"

    @functools.cached_property
    def model(self):
        return tiny.build_class(*self._recipe)

    @functools.cached_property
    def outputs(self):
        with torch.no_grad():
            return [tensors(self.run(ids[None])) for ids in DOCUMENTS]

    def run(self, ids, **arguments):
        return self.model(input_ids=ids, attention_mask=(ids != 0).long(), **arguments)

    def runs(self):
        try:
            return bool(self.outputs)
        except Exception:
            return False


def tensors(output):
    found = output.items() if isinstance(output, dict) else enumerate(output)
    return {key: x for key, x in found if torch.is_tensor(x) and x.is_floating_point()}


@torch.no_grad()
def check_outputs(model, oracle, batch, real):
    output = model(**batch)
    try:
        compare_outputs(output, oracle, real, f"given {', '.join(batch)}")
    except Mismatch:
        if batch["input_ids"] is not PADDED:
            raise
        # Some heads read a row's last column, whatever the attention. That must not change.
        for key, expected in tensors(oracle.run(PADDED)).items():
            where = real if expected.shape[:2] == real.shape else ...
            compare(output[key][where], expected[where], f"{key}, padded")


def compare_outputs(output, oracle, real, when):
    """Each tensor must have an entry for each token, or else one for each document."""
    if not (found := tensors(output)):
        raise Mismatch(f"no tensor to compare, {when}")
    for key, value in found.items():
        if value.ndim == 0:
            continue
        alone = [outputs[key] for outputs in oracle.outputs]
        if value.shape[:2] == real.shape:
            compare(value[real], torch.cat([x[0] for x in alone]), f"{key}, {when}")
        else:
            compare(value, torch.cat(alone), f"{key}, {when}")


def compare(actual, expected, what):
    if actual.shape != expected.shape:
        raise Mismatch(f"shape {list(actual.shape)} for {list(expected.shape)} in {what}")
    finite = expected > torch.finfo(expected.dtype).min  # some models rule tokens out
    actual, expected = actual[finite], expected[finite]
    spread = (expected - expected.mean()).norm() if expected.numel() > 1 else expected.norm()
    if not (error := (actual - expected).norm()) <= TOLERANCE * spread:
        raise Mismatch(f"relative error {error / spread:.1e} in {what}")


def check_step(model, oracle):
    """The loss, any auxiliary loss and the gradients, on two packed rows with padding."""
    real = ROWS["seq_idx"] >= 0
    batch = {key: value for key, value in ROWS.items() if key != "labels"}
    has_router = hasattr(model.config.get_text_config(), "output_router_logits")
    options = {"output_router_logits": True} if has_router else {}
    with torch.no_grad():
        compare_outputs(model(**batch), oracle, real, "given rows")
        oracle.model.train()
        first, second = (next(iter(tensors(oracle.run(PADDED)).values())) for _ in range(2))
    training = torch.equal(first, second)  # PhiMoE routes at random in training
    oracle.model.train(training)
    output = model.train(training)(**batch, **labels_for(model, batch["input_ids"]), **options)

    loss, expected = objective(output, real), objective_alone(oracle)
    if getattr(output, "aux_loss", None) is not None:
        labels = labels_for(model, PADDED)
        padded, without = oracle.run(PADDED, **labels, **options), oracle.run(PADDED, **labels)
        compare(torch.as_tensor(output.aux_loss), torch.as_tensor(padded.aux_loss), "aux_loss")
        expected = expected + (padded.loss - without.loss).double()
        loss, expected = loss + output.aux_loss, expected + padded.aux_loss
    compare(loss.double(), expected.double(), "the loss")
    compare(gradient(model, loss), gradient(oracle.model, expected), "the gradients")


def labels_for(model, ids):
    """Each token is its own label, a document's first included."""
    if "labels" not in inspect.signature(model.forward).parameters:
        return {}
    classes = 2 if re.search("TokenClass|PreTraining", type(model).__name__) else tiny.VOCABULARY
    return {"labels": (ids % classes).masked_fill(ids == 0, -100)}


def objective(output, real):
    """The model's loss, or for a backbone a mean over its tokens."""
    if getattr(output, "loss", None) is not None:
        return output.loss
    values = next(iter(tensors(output).values()))[real]
    return (values + torch.arange(values.shape[-1]).cos()).square().mean()


def objective_alone(oracle):
    """The mean over all targets. A loss that shifts has none in the document of one token."""
    losses = []
    for ids in DOCUMENTS:
        output = oracle.run(ids[None], **labels_for(oracle.model, ids[None]))
        losses.append(objective(output, ids[None] != 0))
    shifts = any(loss.isnan() for loss in losses)
    counts = [len(ids) - shifts for ids in DOCUMENTS]
    return sum(loss * n for loss, n in zip(losses, counts, strict=True) if n) / sum(counts)


def gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([part.flatten() for part in found])
