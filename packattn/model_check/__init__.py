"""`verify`: whether a model keeps packed documents apart, whatever its attention is.

examples.py       chooses examples, reads their documents, and joins those
sample.py         the documents under test, and each batch that is made of them
batch.py          finds a document in a batch, and in any tensor
interface.py      what the model takes and returns
probe.py          one run of the model, forward or backward
state.py          modes, seeds and buffers, set for a run and put back
output_checks.py  neighbour, future, alone and training
loss_checks.py    backward, gradient, targets, padding, loss and loss_gradient
coverage.py       dropped columns, and what was not tested
trace.py          the module in which a difference starts
tolerances.py     the error measures, and their limits
report.py         the result
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from packattn.model_check import coverage, state
from packattn.model_check.interface import ModelInterface, is_causal
from packattn.model_check.loss_checks import LossChecks
from packattn.model_check.output_checks import OutputChecks
from packattn.model_check.probe import ModelProbe
from packattn.model_check.report import Finding, ModelCheckReport, NotTested
from packattn.model_check.sample import Collate, Sample

__all__ = ["Finding", "ModelCheckReport", "verify"]


def verify(
    model: nn.Module,
    *,
    examples: Iterable[Any] | None = None,
    collate: Collate | None = None,
    lengths: Sequence[int] = (13, 29, 17),
    causal: bool | None = None,
    packed: bool | None = None,
    **arguments: Any,
) -> ModelCheckReport:
    """Run documents packed, and compare outputs, losses and gradients with those unpacked.

    The report also says what was not tested. The model's weights, gradients, buffers, caches, mode
    and hooks, and the random generators, are left as found.

    Args:
        model: Embeds token ids, and returns an output for each token or each document. It takes a
            batch by keyword, as in transformers, or is plain, as in `forward(idx, targets=None)`.
        examples: Your tokenised examples, with all their columns. Up to 8 are run as one batch.
            Of more, it takes the shortest, the longest and one with each column, of the first 1000.
        collate: Your collator, from a list of examples to a batch. The default gives one row with
            `position_ids`, as transformers' flattening collator does, and keeps every column.
        lengths: Of the random documents that are run if there are no `examples`.
        causal: Whether later tokens must be hidden. The default is to ask the model.
        packed: Whether to run the model in `packattn.packed`. The default is to do so for a plain
            model that calls SDPA.
        arguments: Passed to the model with each packed batch, such as `use_cache=False`.
    """
    if len(lengths) < 2 or min(lengths) < 2:
        raise ValueError(f"lengths must hold at least 2 documents of 2 tokens, got {lengths}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # or its reducer would wait for gradients that never come
    default_device = torch.get_default_device()
    with state.seeded(0, set()), torch.inference_mode(False), state.by_default("cpu"):
        interface = ModelInterface(model)
        sample = Sample(interface, examples, lengths, collate)
        probe = ModelProbe(model, interface, arguments, default_device)
        probe.calibrate(sample.alone(sample.longest), packed)
        return _run_checks(probe, sample, is_causal(model) if causal is None else causal)


def _run_checks(probe: ModelProbe, sample: Sample, causal: bool) -> ModelCheckReport:
    findings: list[Finding] = []
    untested: list[str] = []

    def attempt(what: str, check: Callable[[], Finding | None]) -> None:
        """A model may have no backward, or no memory for one. Training will not hide that."""
        try:
            if (finding := check()) is not None:
                findings.append(finding)
        except NotTested as gap:
            untested.append(str(gap))
        except Exception as error:
            message = str(error).strip().partition("\n")[0]
            untested.append(f"{what}: that run raised {type(error).__name__}: {message}")

    outputs = OutputChecks(probe, sample)
    findings.append(outputs.neighbour())
    if causal and outputs.result.outputs.keys() - outputs.result.pooled:
        findings.append(outputs.future())
    else:
        untested.append("later tokens: the model is not causal, or has no output for each token")
    columns = [] if sample.is_random else [coverage.columns(sample)]
    findings += [outputs.alone(explain=all(x.ok for x in (findings[0], *columns))), *columns]
    if all(finding.ok for finding in findings):
        attempt("training mode", outputs.training)

    if not all(finding.ok for finding in findings):
        untested.append("losses and gradients, until the failures above are mended")
    elif state.is_sharded(probe.model):
        untested.append("losses and gradients of a sharded model. Run verify before sharding it")
    else:
        training = findings[-1].name == "training" and outputs.is_steady
        losses = LossChecks(probe, sample, outputs.result.classes, training)
        attempt("gradients", losses.backward)
        attempt("gradients", losses.gradient)
        if causal:
            attempt("targets", losses.targets)
        attempt("padding", losses.padding)
        attempt("losses", losses.loss)
        if all(finding.ok for finding in findings):
            attempt("the losses' gradients", losses.loss_gradient)
        untested += losses.notes
        if not losses.training:
            untested.append("losses and gradients in training mode, which is random or did not run")
    untested += coverage.gaps(probe, sample, outputs.result, findings)
    return ModelCheckReport(tuple(findings), tuple(dict.fromkeys(untested)))
