"""What the batch and the model leave out of the checks."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from packattn.model_check import state
from packattn.model_check.probe import ModelProbe, ModelResult
from packattn.model_check.report import Finding
from packattn.model_check.sample import Sample
from packattn.model_check.tolerances import FLOAT32
from packattn.packing.columns import READ_COLUMNS
from packattn.packing.examples import IGNORE, LOSS_MASKS

_LENGTH_SETTINGS = (
    "sliding_window",
    "attention_chunk_size",
    "local_attention",
    "original_max_position_embeddings",
)


def columns(sample: Sample) -> Finding:
    """Found by name, since a gate that starts at zero would hide a lost image from `alone`."""
    batch, lost = sample.batch, set()
    labels = batch.columns.get("labels")
    for document, place in zip(sample.documents, batch.places, strict=True):
        inputs = {name for name, x in document.per_token.items() if x.any()} | set(document.others)
        lost |= inputs - batch.columns.keys() - {"labels", "position_ids"}
        own = document.per_token.get("labels")
        if own is None or labels is None or labels.shape != batch.segment_ids.shape:
            continue
        # Counts are compared, because a collator may shift its labels.
        if (labels[place][1:] != IGNORE).sum() > (own != IGNORE).sum():
            lost |= sample.rows[document.example].keys() & {"labels", *LOSS_MASKS}
    cause = f"collate drops or ignores {', '.join(sorted(lost))}. Use one that carries every column"
    return Finding("columns", len(lost), 0, cause=cause if lost else None)


def gaps(
    probe: ModelProbe, sample: Sample, result: ModelResult, findings: list[Finding]
) -> Iterator[str]:
    interface, tolerances = probe.interface, probe.tolerances
    for finding in findings:
        if (
            finding.name in ("neighbour", "future", "training")
            and finding.tolerance > tolerances.same_shape
        ):
            yield (
                f"a leak under {tolerances.output:.1%} that carries no gradient: this mixture of "
                "experts rounds differently when other tokens change"
            )
    if tolerances > FLOAT32:
        yield f"differences from running alone of under {tolerances.output:.0%}. Use float32"
    if sample.is_random:
        yield "your data: these were random tokens, with no images or other columns. Pass examples"
    given = {name for row in sample.rows.values() for name in row}
    if unused := given - (READ_COLUMNS - {"label"}) - interface.inputs:
        yield f"columns that the model does not take: {', '.join(sorted(map(str, unused)))}"
    if result.skipped:
        yield f"outputs with no entry for each token or document: {', '.join(result.skipped)}"

    longest = max(sample.lengths)
    config = interface.config.get_text_config() if interface.is_transformers else interface.config
    settings = getattr(config, "__dict__", {})
    settings = settings | (settings.get("rope_parameters") or {})
    limits = [
        k for k in _LENGTH_SETTINGS if isinstance(settings.get(k), int) and settings[k] >= longest
    ]
    past = "".join(f", so none past {name}={settings[name]}" for name in limits[:1])
    past += "".join(f" or {name}={settings[name]}" for name in limits[1:])
    yield f"documents of over {longest} tokens{past}"
    if sample.batch.segment_ids.all():
        yield "padding: the batch had none. Pass the collator that you train with"

    if zero := _first_zero_weight(probe):
        yield f"what is hidden by weights that are all 0, such as {zero}. Run again once trained"
    if probe.under_packed:
        yield "your own call of packattn.packed: verify entered it, with the batch's layout"
    if interface.is_transformers and not probe.uses_eager:
        yield "faults of the attention itself: documents ran alone with it too, not with eager"
    yield "dropout, generation, and your trainer: its sampler, loss weighting, resuming and ranks"


def _first_zero_weight(probe: ModelProbe) -> str | None:
    """Biases are added, and a norm that starts at 0 adds 1 to its weight, so neither is a gate."""
    for name, x in () if state.is_sharded(probe.model) else probe.model.named_parameters():
        may_gate = "bias" not in name and "norm" not in name and not nn.parameter.is_lazy(x)
        if may_gate and not x.is_meta and x.dtype.itemsize > 1 and x.numel() and not x.any():
            return name
    return None
