"""Checks of what the model returns for each document."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import NamedTuple

from packattn.model_check import state
from packattn.model_check.probe import ModelProbe, ModelResult, random_objective
from packattn.model_check.report import Finding, NotTested
from packattn.model_check.sample import Sample
from packattn.model_check.tolerances import relative_error
from packattn.model_check.trace import WatchedDocument, first_to_differ

_MOST_WATCHED = 8  # documents, each of which costs a run of the whole batch


class _Comparison(NamedTuple):
    error: float
    first: WatchedDocument
    second: WatchedDocument


class OutputChecks:
    def __init__(self, probe: ModelProbe, sample: Sample) -> None:
        self._probe, self._sample = probe, sample
        self._lengths = sample.lengths
        self._watched = range(0, len(self._lengths), -(-len(self._lengths) // _MOST_WATCHED))
        self.result = probe.run(sample.batch)
        if not self.result.outputs:
            raise ValueError(
                "verify needs an output for each token or each document; give it the base model"
            )

    def neighbour(self) -> Finding:
        return self._among_others("neighbour", self.result)

    def training(self) -> Finding:
        if self._probe.is_moe and not self.is_steady:
            raise NotTested("training mode, in which this mixture of experts draws random numbers")
        return self._among_others("training", self._training_result)

    def future(self) -> Finding:
        comparisons = []
        for index in [i for i in self._watched if self._lengths[i] > 1] or [self._sample.longest]:
            half = self._lengths[index] // 2
            altered = WatchedDocument(self._sample.altered({index: half}), index, half)
            comparisons.append(self._compare(self.result, index, altered))
        return self._judge_isolation("future", comparisons)

    def alone(self, *, explain: bool) -> Finding:
        sample, tolerance = self._sample, self._probe.tolerances.output
        comparisons = [
            self._compare(self.result, index, WatchedDocument(sample.alone(index), 0))
            for index in range(len(self._lengths))
        ]
        error, first, second = max(comparisons, key=lambda each: each.error)
        if error <= tolerance:
            return Finding("alone", error, tolerance)
        module = first_to_differ(self._probe, first, second, tolerance, training=False)
        cause = self._why_not_as_alone(first.number, second) if explain else None
        return Finding("alone", error, tolerance, module, cause)

    @functools.cached_property
    def is_steady(self) -> bool:
        """Whether training mode gives the same outputs whatever the seed."""
        again = self._probe.run(self._sample.batch, training=True, seed=1)
        errors = (_error(self._training_result, i, again, i) for i in range(len(self._lengths)))
        return max(errors) <= self._probe.tolerances.same_shape

    @functools.cached_property
    def _training_result(self) -> ModelResult:
        return self._probe.run(self._sample.batch, training=True)

    def _among_others(self, name: str, result: ModelResult) -> Finding:
        comparisons = []
        for index in self._watched:
            batch = self._sample.altered({i: 0 for i in range(len(self._lengths)) if i != index})
            other = WatchedDocument(batch, index)
            comparisons.append(self._compare(result, index, other, name == "training"))
        return self._judge_isolation(name, comparisons)

    def _compare(
        self, result: ModelResult, index: int, other: WatchedDocument, training: bool = False
    ) -> _Comparison:
        found = self._probe.run(other.batch, training=training)
        error = _error(result, index, found, other.number, other.tokens)
        return _Comparison(error, WatchedDocument(self._sample.batch, index, other.tokens), other)

    def _judge_isolation(self, name: str, comparisons: list[_Comparison]) -> Finding:
        """An expert's GEMM changes shape with the other tokens, and may then round differently.

        So where rounding could explain an MoE's error, the gradient decides whether it is a leak.
        """
        probe, training = self._probe, name == "training"
        tight, loose = probe.tolerances.same_shape, probe.tolerances.output
        error, first, second = max(comparisons, key=lambda each: each.error)
        if error <= tight:
            return Finding(name, error, tight)
        if probe.is_moe and error <= loose:
            suspects = [each.first for each in comparisons if each.error > tight]
            if not any(self._gradient_leaks(each, training) for each in suspects):
                return Finding(name, error, loose)
        module = first_to_differ(probe, first, second, tight, training)
        return Finding(name, error, tight, module, None if name == "future" else self._why(module))

    def _gradient_leaks(self, watched: WatchedDocument, training: bool) -> bool:
        batch, index, tokens = watched
        if state.is_sharded(self._probe.model):
            return False
        with contextlib.suppress(RuntimeError):  # no backward, or no memory for it
            objective = functools.partial(random_objective, index=index, seed=0, tokens=tokens)
            reached = self._probe.reaches(batch, objective, None, training)
            reached[batch.places[index]][:tokens] = False
            return bool(reached.any())
        return False

    def _why(self, name: str | None) -> str | None:
        """The cause of a leak between documents that starts in this module."""
        probe = self._probe
        if name is None:
            return None
        if probe.calls_sdpa and not probe.under_packed:
            return "SDPA knows no boundaries. If you train in packattn.packed, pass packed=True"
        module = dict(probe.model.named_modules()).get(name, probe.model)
        words = [name.rpartition(".")[2], *(type(part).__name__ for part in module.modules())]
        if probe.under_packed or not re.search("att(n|ention)", " ".join(words).lower()):
            kind = type(module).__name__
            return f"{kind} mixes tokens outside attention. Make it stop at each document's end"
        if probe.interface.is_plain:
            return "To run in packattn.packed, call F.scaled_dot_product_attention with no mask"
        return None

    def _why_not_as_alone(self, index: int, alone: WatchedDocument) -> str:
        """For a document that other tokens do not reach. Its place or the batch's shape is left."""
        probe, sample = self._probe, self._sample
        example = sample.documents[index].example
        siblings = [i for i, each in enumerate(sample.documents) if each.example == example]
        expected = probe.run(alone.batch)

        def matches(examples: list[int]) -> bool:
            batch = sample.collated({i: sample.rows[i] for i in examples})
            error = _error(probe.run(batch), siblings.index(index), expected, 0)
            return error <= probe.tolerances.output

        if not matches([example]) and index == siblings[0]:
            return (
                "It differs even in a batch of its own. The batch gives it other positions or "
                "inputs than the model uses alone, or the attention differs from eager"
            )
        with contextlib.suppress(ValueError):  # in this order, they may not fit the collator's rows
            if index != siblings[0] or matches(
                [example, *(i for i in sample.rows if i != example)]
            ):
                return "Positions do not restart at each document. Make the model use position_ids"
        return (
            "A document depends on the others' lengths, as with LongRoPE and dynamic RoPE past the "
            "original context. Give long documents a batch of their own"
        )


def _error(a: ModelResult, i: int, b: ModelResult, j: int, tokens: int | None = None) -> float:
    """Between document `i` of one result and `j` of the other. A pooled output sees all tokens."""
    names = (a.outputs.keys() & b.outputs.keys()) - (set() if tokens is None else a.pooled)
    if not names:
        raise ValueError("verify needs the model to return the same outputs for every batch")
    part = ... if tokens is None else slice(tokens)
    return max(relative_error(a.outputs[k][i][part], b.outputs[k][j][part]) for k in names)
